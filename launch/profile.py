"""`python -m launch.profile` measures a layer's best tactics, and `profile` does the same from Python."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from launch.profiling import allreduce, cli, models, profiler
from launch.profiling.models import Model
from launch.profiling.profiler import Profile
from launch.tuning import tables
from launch.tuning.space import BUCKETS

__all__ = ["profile"]


def profile(
    model: str | Path | None = None,
    *,
    buckets: Iterable[int] = BUCKETS,
    out: str | Path | None = None,
    **options: Any,
) -> Profile:
    """Measures and saves the best tactic of each bucket. Calls in this process use them at once.

    The arguments are the command's: `options` are `experts`, `top_k`, `hidden`, `intermediate`,
    `activation`, `gated`, `bias`, `tp`, `ep`, `dtype`, `quant`, `input_quant`, `group_size`,
    `zero_points`, `static`, `ue8m0`, `smooth`, `block` and `shared_intermediate`. With no GPU nothing is
    timed or saved.
    """
    location = None if out is None else Path(out).expanduser()
    return profiler.run(models.resolve(model, **options), buckets, location, lambda *_: None)


def _show(report: Profile, out: Path | None) -> None:
    tactics = [
        (r.tokens, "yes" if r.tactic.decode else "", str(r.tactic.gemm1), str(r.tactic.gemm2))
        for r in report.results
    ]
    headings = ["tokens", "decode", "GEMM1", "GEMM2"]
    if report.table is None:
        cli.print_table(headings, tactics)
        print("There is no GPU here, so nothing was timed and no table was written.")
        print("The candidates are compiled. These are the tactics that an H100 would use.")
        return
    figures = [(r.us, r.tflops, r.tbps, r.floor_us, r.over_floor) for r in report.results]
    rows = [(*left, *right) for left, right in zip(tactics, figures, strict=True)]
    cli.print_table([*headings, "µs", "TFLOP/s", "TB/s", "floor µs", "/ floor"], rows)
    print(f"Measured on {report.gpu}.")
    _show_where([report.table, *report.copies], out)


def _show_where(paths: Sequence[Path], out: Path | None) -> None:
    print(f"Saved in {paths[0].resolve()}")
    for copy in paths[1:]:
        print(f"Also saved in {copy}, where calls find it from any folder")
    if out is not None and out.resolve() not in [place.resolve() for place in tables.locations()]:
        print(f"To use it, set {tables.VARIABLE}={out.resolve()}")


def _profile_allreduce(model: Model, buckets: Sequence[int], out: Path | None) -> None:
    with allreduce.torchrun_group() as rank, cli.progress_bars(shown=rank == 0) as progress:
        timings, paths = allreduce.profile(model.hidden, model.dtype, buckets, out, progress)
    if rank == 0:
        others = [", ".join(f"{name} {us:.1f}" for name, us in t.others_us.items()) for t in timings]
        rows = [(*timing[:3], text) for timing, text in zip(timings, others, strict=True)]
        cli.print_table(["tokens", "strategy", "µs", "the others"], rows)
        _show_where(paths, out)


_BUCKETS_HELP = "Token counts, such as 1,8,96. By default the powers of two up to 16384."
_OUT_HELP = "A folder or .json file for the table. By default a user folder, and profiles/ in a checkout."


@cli.with_model_options
def main(
    model: Model,
    buckets: Annotated[str | None, typer.Option(help=_BUCKETS_HELP, show_default=False)] = None,
    out: Annotated[Path | None, typer.Option(help=_OUT_HELP, show_default=False)] = None,
    of_allreduce: cli.Allreduce = False,
) -> None:
    """Measure the fastest tactic of an MoE layer for each token bucket, and save the table."""
    counts = BUCKETS if buckets is None else cli.parse_counts("--buckets", buckets)
    if of_allreduce:
        _profile_allreduce(model, counts, out)
        return
    print(f"Profiling {cli.describe(model)}", flush=True)
    with cli.progress_bars() as progress:
        report = profiler.run(model, counts, out, progress)
    _show(report, out)


if __name__ == "__main__":
    cli.run(main, "profile")
