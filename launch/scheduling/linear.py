"""Decides how x is multiplied by a router's weights, and by a shared expert's gate."""

from collections.abc import Sequence

from cute_kernels.specs.base import VECTOR, ceil_div
from cute_kernels.specs.linear import LinearTile
from cute_kernels.specs.tile import Tile
from launch.problem.gpu import Gpu
from launch.problem.layer import LayerProblem
from launch.scheduling.schedule import GemmSchedule, LinearSchedule
from launch.scheduling.tiles import HALF_OPERANDS, resolve_tile

_FEW_TOKEN_TILES = (LinearTile(2, 2), LinearTile(4, 4), LinearTile(8, 8))
_GATE_TILES = (*_FEW_TOKEN_TILES, LinearTile(8, 16))
_MIXED_TILES = (*_FEW_TOKEN_TILES, LinearTile(16, 16), LinearTile(16, 32))  # the GEMM takes only one type
_GEMM_TILES = (
    Tile(tokens=32, channels=64, depth=128),
    Tile(tokens=64, channels=128, schedule="cooperative"),
    Tile(tokens=128, channels=256, schedule="cooperative"),
)


def _is_one_wave(gpu: Gpu, problem: LayerProblem, rows: int, tile_rows: int, tile_tokens: int) -> bool:
    return ceil_div(rows, tile_rows) * ceil_div(problem.tokens, tile_tokens) <= gpu.sms


def _smallest(gpu: Gpu, problem: LayerProblem, rows: int, tiles: Sequence[LinearTile]) -> LinearTile | None:
    """Returns the smallest tile that gives no SM more than one, or None if there is none."""
    fewest = VECTOR if problem.constraints.batch_invariant else 0  # smaller ones add in other orders
    return next((t for t in tiles if t.rows >= fewest and _is_one_wave(gpu, problem, rows, *t)), None)


def _gemm(gpu: Gpu, problem: LayerProblem, rows: int) -> GemmSchedule:
    fitting = (tile for tile in _GEMM_TILES if _is_one_wave(gpu, problem, rows, tile.channels, tile.tokens))
    return GemmSchedule(resolve_tile(gpu, next(fitting, _GEMM_TILES[-1]), HALF_OPERANDS), raster_tiles=1)


def select_linear(gpu: Gpu, problem: LayerProblem, decodes: bool) -> LinearSchedule:
    linear, gate = problem.linear, problem.shared_gate
    gate_alone = (_smallest(gpu, problem, 1, _GATE_TILES) or _GATE_TILES[-1]) if gate else None
    if linear is None:
        return LinearSchedule(None, gate_alone, decodes and gate is not None)
    experts, is_gate_alike = linear.weight.shape[0], gate is not None and gate.dtype == linear.weight.dtype
    rows = experts + 1 if is_gate_alike else experts
    if linear.weight.dtype != problem.x.dtype:
        tile = _smallest(gpu, problem, rows, _MIXED_TILES) or _MIXED_TILES[-1]
    elif (few := _smallest(gpu, problem, rows, _FEW_TOKEN_TILES)) and not problem.constraints.batch_invariant:
        tile = few
    else:  # all of the GEMM's tiles add in the same order
        return LinearSchedule(_gemm(gpu, problem, experts), gate_alone)
    return LinearSchedule(tile, None if is_gate_alike else gate_alone, decodes)
