"""`python -m launch.bench` times a layer as calls would run it."""

import json
import warnings
from pathlib import Path
from typing import Annotated

import torch
import typer

from launch.profiling import all_to_all, allreduce, benchmark, cli, contention, plot, timer
from launch.profiling.models import Model
from launch.runtime import driver

__all__: list[str] = []
_PLOT = Path("bench.svg")
_ADDS_HELP = "Time the layer with deterministic=False."
_ALL_TO_ALL_HELP = "Under torchrun: split the experts over the ranks, each of which has --tokens of its own."


def _bench_allreduce(model: Model, counts: list[int], as_json: bool) -> None:
    with allreduce.torchrun_group() as rank:
        setting = {"gpu": driver.current_gpu().name, "world": torch.distributed.get_world_size()}
        timings = allreduce.bench(model.hidden, model.dtype, counts)
    if rank != 0:
        return
    rows = [(t.tokens, t.strategy, t.us, t.others_us.get("separate")) for t in timings]
    if as_json:
        results = [dict(zip(["tokens", "strategy", "us", "separate_us"], row, strict=True)) for row in rows]
        print(
            json.dumps(setting | {"hidden": model.hidden, "dtype": model.dtype, "results": results}, indent=2)
        )
    else:
        print(
            f"Allreduce, residual and norm at H {model.hidden}, over {setting['world']} of {setting['gpu']}"
        )
        cli.print_table(["tokens", "strategy", "µs", "all_reduce and separate steps, µs"], rows)


def _bench_all_to_all(model: Model, counts: list[int], as_json: bool) -> None:
    with allreduce.torchrun_group("--all-to-all") as rank:
        gpu, backend = driver.current_gpu().name, torch.distributed.get_backend()
        model = all_to_all.over_ranks(model, torch.distributed.get_world_size())
        timings = all_to_all.bench(model, counts)
    if rank != 0:
        return
    if as_json:
        setting = {"gpu": gpu, "world": model.ep, "backend": backend, "layer": model.shape._asdict()}
        print(json.dumps(setting | {"results": [timing._asdict() for timing in timings]}, indent=2))
    else:
        print(f"{cli.describe(model)}, over {model.ep} of {gpu}, by {backend}")
        in_graphs = ["fixed, in a graph, µs", "all-gather, in a graph, µs"]
        cli.print_table(["tokens of each rank", "exact, µs", "fixed, µs", *in_graphs], timings)


def _print_table(rows: list[benchmark.Measurement], ceilings: timer.Ceilings) -> None:
    cli.print_table(
        ["tokens", "µs", "floor µs", "/ floor", "_grouped_mm µs", "host µs", "tactic", "from"],
        [
            (
                r.tokens,
                r.us,
                r.floor_us,
                r.us / r.floor_us,
                r.grouped_mm_us,
                r.host_us,
                r.tactic,
                "table" if r.profiled else "cost model",
            )
            for r in rows
        ],
    )
    print(f"Measured for the floor: {ceilings.read_tbps:.2f} TB/s, {ceilings.matmul_tflops:.0f} TFLOP/s.")


def _curves(rows: list[benchmark.Measurement]) -> plot.Curves:
    curves = {"cute-moe": {r.tokens: r.us / r.floor_us for r in rows}}
    baseline = {r.tokens: r.grouped_mm_us / r.floor_us for r in rows if r.grouped_mm_us}
    return curves | ({"torch._grouped_mm": baseline} if baseline else {})


@cli.with_model_options
def main(
    model: Model,
    tokens: Annotated[str, typer.Option(help="Token counts.")] = "1,8,64,512,4096,16384",
    uniform: Annotated[bool, typer.Option("--uniform", help="Load all experts equally.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")] = False,
    of_allreduce: cli.Allreduce = False,
    of_all_to_all: Annotated[bool, typer.Option("--all-to-all", help=_ALL_TO_ALL_HELP)] = False,
    nondeterministic: Annotated[bool, typer.Option("--nondeterministic", help=_ADDS_HELP)] = False,
    plotted: Annotated[bool, typer.Option("--plot", help=f"Draw time over floor in {_PLOT}.")] = False,
    plot_file: Annotated[Path | None, typer.Option(help="Draw it in this .svg, .png or .pdf.")] = None,
) -> None:
    """Time an MoE layer on cold weights, beside its floor and torch._grouped_mm."""
    counts = cli.parse_counts("--tokens", tokens)
    plot_file = plot_file or (_PLOT if plotted else None)
    if of_allreduce and (plot_file or nondeterministic):
        raise ValueError("--plot and --nondeterministic are for a layer, and not for --allreduce")
    if of_all_to_all and (of_allreduce or plot_file or nondeterministic):
        raise ValueError("--allreduce, --plot and --nondeterministic are not for --all-to-all")
    if of_all_to_all:
        _bench_all_to_all(model, counts, as_json)
        return
    if plot_file:
        plot.expect_drawable(plot_file)
    if of_allreduce:
        _bench_allreduce(model, counts, as_json)
        return
    if not torch.cuda.is_available():
        raise RuntimeError("there is no GPU to time on")
    gpu, rows = driver.current_gpu(), []
    with cli.progress_bars() as progress:
        progress("Timing", 0, len(counts))
        ceilings = timer.measure_ceilings(model.dtype, model.shape.operands.input.is_quantized)
        for count in counts:
            rows.append(benchmark.measure(model, count, not uniform, ceilings, not nondeterministic))
            progress("Timing", len(rows), len(counts))
    if disturbance := contention.disturbance(contention.bandwidth_share()):
        warnings.warn(disturbance, stacklevel=1)

    routing = "uniform" if uniform else "skewed"
    setting_text = f"{routing} routing, {'deterministic=False, ' if nondeterministic else ''}on {gpu.name}"
    if as_json:
        setting = {
            "gpu": gpu.name,
            "torch": torch.__version__,
            "layer": model.shape._asdict(),
            "routing": routing,
            "deterministic": not nondeterministic,
        }
        print(
            json.dumps(setting | ceilings._asdict() | {"results": [row._asdict() for row in rows]}, indent=2)
        )
    else:
        print(f"{cli.describe(model)}, {setting_text}")
        _print_table(rows, ceilings)
    if plot_file:
        plot.draw({cli.describe(model): _curves(rows)}, plot_file, setting_text)
        cli.errors.print(f"The plot is in {plot_file}")


if __name__ == "__main__":
    cli.run(main, "bench")
