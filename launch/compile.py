"""`python -m launch.compile`."""

from typing import Annotated

import typer

from cute_kernels.specs.base import ARCHITECTURES
from cute_kernels.specs.decode import StreamSpec
from cute_kernels.specs.gemm import GemmSpec
from launch import cli
from launch.planning.operand import expect_choice
from launch.planning.tactic import Tactic
from launch.profiling import kernels
from launch.runtime import cache, compiler
from launch.tuning import tables
from launch.tuning.models import Model
from launch.tuning.space import tiles_for

__all__: list[str] = []
_RANKS_HELP = "Also the sum over this many ranks, bare or with a residual and a weighted norm."
_ADDS_HELP = "Also the kernels of deterministic=False."


def _tactics(model: Model) -> list[Tactic]:
    """Every tile that the cost model can pick on any GPU, and all that a table names for this layer."""
    shape = model.shape
    measured = [buckets.values() for key, buckets in tables.read_all().items() if key.shape == shape]
    return [Tactic(gemm1=tile, gemm2=tile) for tile in tiles_for(shape)] + [
        e.tactic for m in measured for e, _ in m
    ]


@cli.with_model_options
def main(
    model: Model,
    arch: Annotated[str, typer.Option(help="sm90 or sm100.")] = "sm90",
    presorted: Annotated[bool, typer.Option("--presorted", help="Also the GEMMs for sorted input.")] = False,
    ranks: Annotated[int | None, typer.Option(help=_RANKS_HELP, min=1)] = None,
    norm_quant: Annotated[str | None, typer.Option(help="With --ranks, the norm's quantised format.")] = None,
    nondeterministic: Annotated[bool, typer.Option("--nondeterministic", help=_ADDS_HELP)] = False,
) -> None:
    """Fill the kernel cache for an MoE layer, at every token count. No GPU is needed."""
    targets = {target.replace("_", "").removesuffix("a"): target for target in ARCHITECTURES}
    name = arch.lower().replace("_", "").removesuffix("a")
    expect_choice("--arch", name, targets)
    if norm_quant and not ranks:
        raise ValueError("--norm-quant needs --ranks")
    needed = set(kernels.for_serving(model, _tactics(model), presorted, normed=bool(ranks)))
    if nondeterministic:
        needed.update(kernels.for_adding(model, _tactics(model)))
    if ranks:
        needed.update(kernels.for_allreduce(model, ranks, norm_quant))
    runs_layers = targets[name] in GemmSpec.architectures
    specs = [spec for spec in needed if runs_layers or not isinstance(spec, GemmSpec | StreamSpec)]
    with cli.progress_bars() as progress:
        compiler.binaries(specs, targets[name], lambda done, total: progress("Compiling", done, total))
    if any(cache.read(spec, targets[name]) is None for spec in specs):
        raise OSError(f"the kernels could not be saved in {cache.folder()}")
    print(f"{len(specs)} {name} kernels for {cli.describe(model)} are in {cache.folder()}")
    if len(specs) < len(needed):
        print(f"The grouped GEMMs and the decode kernels are not among them: they do not run on {name}.")


if __name__ == "__main__":
    cli.run(main, "compile")
