"""`python -m benchmarks.counters`: what limits each grouped GEMM, from Nsight Compute."""

import csv
import itertools
import subprocess
import sys
import tempfile
from collections import defaultdict
from typing import Annotated

import torch
import typer

from benchmarks.peers.contenders.ours import prepare
from benchmarks.peers.workload import FORMATS, make_batches, make_weights
from launch.arguments.checks import expect_choice
from launch.profiling.cli import parse_counts

METRICS = {
    "gpu__time_duration.sum": "ns",
    "dram__bytes.sum": "bytes",
    "sm__cycles_elapsed.max": "cycles",
    "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed": "tensor",
    "smsp__issue_active.avg.pct_of_peak_sustained_elapsed": "issue",
}
Kernel = dict[str, float]


def launch_cases(layers: list[tuple[str, str]], counts: list[int]) -> None:
    for form, shape in layers:
        sizes = FORMATS[form].shapes[shape]
        weights = make_weights(sizes, form)
        for tokens in counts:
            call = prepare(make_batches(sizes, tokens)[0], weights)
            call()
            with torch.cuda.profiler.profile():
                call()
                torch.ones(1, device="cuda")  # its kernel ends the case
                torch.cuda.synchronize()


def profiled_cases() -> list[list[tuple[str, Kernel]]]:
    options = "--clock-control none --cache-control none --profile-from-start off --csv --print-units base"
    with tempfile.NamedTemporaryFile("r") as log:
        command = ["ncu", *options.split(), "--metrics", ",".join(METRICS), "--log-file", log.name]
        program = [sys.executable, "-m", "benchmarks.counters", *sys.argv[1:], "--launch"]
        subprocess.run([*command, *program], check=True)
        kernels = defaultdict[tuple[str, str], Kernel](dict)
        for row in csv.DictReader(line for line in log if line.startswith('"')):
            value = float(row["Metric Value"].replace(",", ""))
            kernels[row["ID"], row["Kernel Name"]][METRICS[row["Metric Name"]]] = value
    runs = itertools.groupby(kernels.items(), lambda item: item[0][1].startswith("kernel_cutlass"))
    return [[(name, kernel) for (_, name), kernel in run] for ours, run in runs if ours]


def describe(launches: list[Kernel]) -> str:
    ns, moved, cycles = (sum(kernel[name] for kernel in launches) for name in ["ns", "bytes", "cycles"])
    tensor, issue = (sum(k[name] * k["cycles"] for k in launches) / cycles for name in ["tensor", "issue"])
    return f"{ns / 1e3:.0f} | {moved / ns / 1e3:.2f} | {tensor:.0f}% | {issue:.0f}% | {cycles / ns:.2f}"


def main(
    formats: str = "bf16,fp8",
    tokens: Annotated[str, typer.Option(help="Counts that the grouped GEMMs serve.")] = "512,4096,16384",
    launch: Annotated[bool, typer.Option(hidden=True, help="Be the program that ncu watches.")] = False,
) -> None:
    for form in formats.split(","):
        expect_choice("--formats", form, FORMATS)
    layers = [(form, shape) for form in formats.split(",") for shape in FORMATS[form].shapes]
    counts = parse_counts("--tokens", tokens)
    if launch:
        launch_cases(layers, counts)
        return
    gemms = " | ".join(f"GEMM{n}, µs | TB/s | Tensor cores | Issue slots | GHz" for n in (1, 2))
    print(f"| Layer | Tokens | {gemms} | The rest, µs |\n{'|---' * 13}|")
    for ((form, shape), count), case in zip(itertools.product(layers, counts), profiled_cases(), strict=True):
        first, *seconds = [kernel for name, kernel in case if "grouped_gemm" in name]
        rest = sum(kernel["ns"] for name, kernel in case if "grouped_gemm" not in name) / 1e3
        print(f"| {shape}, {form} | {count} | {describe([first])} | {describe(seconds)} | {rest:.0f} |")


if __name__ == "__main__":
    typer.run(main)
