"""`python -m launch.compile` fills the kernel cache."""

from typing import Annotated

import typer

from launch.arguments.checks import expect_choice
from launch.problem.gpu import B200, B300, H100, Gpu
from launch.problem.tactic import Tactic
from launch.profiling import cli, kernels
from launch.profiling.models import Model
from launch.runtime import cache, compiler
from launch.tuning import tables
from launch.tuning.space import default_tiles, unproven_tiles

__all__: list[str] = []
_GPUS = {"sm90": H100, "sm100": B200, "sm103": B300}
_RANKS_HELP = "Also the sum over this many ranks, bare or with a residual and a weighted norm."
_ADDS_HELP = "Also the kernels of deterministic=False."
_ALL_TO_ALL_HELP = "Also both modes of an all-to-all over the ranks of --ep."


def tactics_for(model: Model, gpu: Gpu) -> list[Tactic]:
    """Returns all that the cost model or the profiler can pick, or a table names, on this architecture."""
    tiles = default_tiles(gpu, model.shape) + unproven_tiles(gpu, model.shape)
    tactics = [Tactic(gemm1=tile, gemm2=tile) for tile in tiles]
    shapes = model.shape, model.shape._replace(shared_expert=False)  # a block may use either's table
    for key, buckets in tables.read_all().items():
        if key.shape in shapes and key.gpu.arch == gpu.arch:
            tactics += [entry.tactic for entry, _ in buckets.values()]
    return list(dict.fromkeys(tactics))


@cli.with_model_options
def main(
    model: Model,
    arch: Annotated[str, typer.Option(help="sm90, sm100 or sm103.")] = "sm90",
    presorted: Annotated[bool, typer.Option("--presorted", help="Also the GEMMs for sorted input.")] = False,
    ranks: Annotated[int | None, typer.Option(help=_RANKS_HELP, min=1)] = None,
    norm_quant: Annotated[str | None, typer.Option(help="With --ranks, the norm's quantised format.")] = None,
    nondeterministic: Annotated[bool, typer.Option("--nondeterministic", help=_ADDS_HELP)] = False,
    all_to_all: Annotated[bool, typer.Option("--all-to-all", help=_ALL_TO_ALL_HELP)] = False,
) -> None:
    """Fill the kernel cache for an MoE layer, at every token count. No GPU is needed."""
    name = arch.lower().replace("_", "").removesuffix("a")
    expect_choice("--arch", name, _GPUS)
    if norm_quant and not ranks:
        raise ValueError("--norm-quant needs --ranks")
    if presorted and model.block:
        raise ValueError("--presorted is for the GEMMs that are called alone, and not for --block")
    gpu = _GPUS[name]
    extras = kernels.Extras(presorted, nondeterministic, ranks, norm_quant, all_to_all)
    specs = kernels.for_serving(model, tactics_for(model, gpu), extras, gpu)
    with cli.progress_bars() as progress:
        compiler.binaries(specs, gpu.arch, lambda done, total: progress("Compiling", done, total))
    if any(compiler.cached(spec, gpu.arch) is None for spec in specs):
        raise OSError(f"the kernels could not be saved in {cache.describe()}")
    print(f"{len(specs)} {name} kernels for {cli.describe(model)} are in {cache.folder()}")


if __name__ == "__main__":
    cli.run(main, "compile")
