"""Gives a tile its mainloop, and refuses one that cannot run."""

import functools
from dataclasses import replace

from cute_kernels.specs.formats import ActivationFormat, WeightFormat
from cute_kernels.specs.gemm.spec import GemmSpec
from cute_kernels.specs.gemm.traits import ARCHITECTURES
from cute_kernels.specs.routing import MAX_EXPERTS
from cute_kernels.specs.tile import Tile
from launch.problem.gpu import Gpu
from launch.problem.shape import OperandFormats

HALF_OPERANDS = OperandFormats(WeightFormat("bfloat16"), ActivationFormat("bfloat16"))  # fp16 runs alike


def default_mainloop(gpu: Gpu) -> str:
    """Returns what "auto" means."""
    return ARCHITECTURES[gpu.arch][0]


def _with_mainloop(gpu: Gpu, tile: Tile) -> Tile:
    return replace(tile, mainloop=default_mainloop(gpu)) if tile.mainloop == "auto" else tile


def refusal(gpu: Gpu, tile: Tile, operands: OperandFormats) -> str | None:
    """Returns why the tile cannot run, even beside the largest epilogue, or None if it can."""
    largest = GemmSpec(
        **operands._asdict(),
        out_dtype="bfloat16",
        tile=_with_mainloop(gpu, tile),
        expert_capacity=MAX_EXPERTS,
        weighting="after_bias",
        scatter=True,
    )
    return largest.refusal(gpu.arch)


@functools.lru_cache(maxsize=4096)
def resolve_tile(gpu: Gpu, tile: Tile, operands: OperandFormats) -> Tile:
    """Returns the tile with its mainloop named, or raises if it cannot run."""
    if reason := refusal(gpu, tile, operands):
        raise ValueError(f"Tile {tile} cannot run on {gpu.name}: {reason}")
    return _with_mainloop(gpu, tile)
