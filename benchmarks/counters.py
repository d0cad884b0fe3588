"""`python -m benchmarks.counters`: what limits each GEMM of the long cases, from Nsight Compute."""

import csv
import itertools
import subprocess
import sys
import tempfile
from collections import defaultdict

import torch

from benchmarks.peers.contenders.ours import prepare
from benchmarks.peers.workload import SHAPES, make_batches, make_weights

LAYERS, TOKENS = list(itertools.product(["bf16", "fp8"], SHAPES)), [512, 4096, 16384]
METRICS = {
    "gpu__time_duration.sum": "ns",
    "dram__bytes.sum": "bytes",
    "sm__cycles_elapsed.max": "cycles",
    "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed": "tensor",
}
Kernel = dict[str, float]


def launch_cases() -> None:
    for form, shape in LAYERS:
        weights = make_weights(SHAPES[shape], form)
        for tokens in TOKENS:
            call = prepare(make_batches(SHAPES[shape], tokens)[0], weights)
            call()
            with torch.cuda.profiler.profile():
                call()
                torch.ones(1, device="cuda")  # its kernel ends the case
                torch.cuda.synchronize()


def profiled_cases() -> list[list[tuple[str, Kernel]]]:
    options = "--clock-control none --cache-control none --profile-from-start off --csv --print-units base"
    with tempfile.NamedTemporaryFile("r") as log:
        command = ["ncu", *options.split(), "--metrics", ",".join(METRICS), "--log-file", log.name]
        subprocess.run([*command, sys.executable, "-m", "benchmarks.counters", "launch"], check=True)
        kernels = defaultdict[tuple[str, str], Kernel](dict)
        for row in csv.DictReader(line for line in log if line.startswith('"')):
            value = float(row["Metric Value"].replace(",", ""))
            kernels[row["ID"], row["Kernel Name"]][METRICS[row["Metric Name"]]] = value
    runs = itertools.groupby(kernels.items(), lambda item: item[0][1].startswith("kernel_cutlass"))
    return [[(name, kernel) for (_, name), kernel in run] for ours, run in runs if ours]


def describe(launches: list[Kernel]) -> str:
    ns, moved, cycles = (sum(kernel[name] for kernel in launches) for name in ["ns", "bytes", "cycles"])
    tensor = sum(kernel["tensor"] * kernel["cycles"] for kernel in launches) / cycles
    return f"{ns / 1e3:.0f} | {moved / ns / 1e3:.2f} | {tensor:.0f}% | {cycles / ns:.2f}"


def main() -> None:
    gemms = " | ".join(f"GEMM{n}, µs | TB/s | Tensor cores | GHz" for n in (1, 2))
    print(f"| Layer | Tokens | {gemms} | The rest, µs |\n{'|---' * 11}|")
    for ((form, shape), tokens), case in zip(
        itertools.product(LAYERS, TOKENS), profiled_cases(), strict=True
    ):
        first, *seconds = [kernel for name, kernel in case if "grouped_gemm" in name]
        rest = sum(kernel["ns"] for name, kernel in case if "grouped_gemm" not in name) / 1e3
        print(f"| {shape}, {form} | {tokens} | {describe([first])} | {describe(seconds)} | {rest:.0f} |")


if __name__ == "__main__":
    launch_cases() if sys.argv[1:] else main()
