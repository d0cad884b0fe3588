"""Estimates a grouped GEMM's time, to rank tiles without running them.

A GEMM takes about the longer of two times: that of its bytes through device memory, and that of
the busiest SM's tiles. Only the order matters. Hopper's constants were fitted to layers timed on an H200,
and Blackwell's are the same but for its faster memory.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from cute_kernels.specs.base import ceil_div, round_up
from cute_kernels.specs.decode import TILE_ROWS, longest_row
from cute_kernels.specs.gemm.spec import GemmSpec
from cute_kernels.specs.matmul import Activation
from cute_kernels.specs.tile import MMA_ROWS, Tile
from launch.problem.gpu import Gpu
from launch.problem.shape import LayerShape
from launch.scheduling.tiled import spans_scale_blocks
from launch.scheduling.tiles import resolve_tile
from launch.tuning.load import popularity

_LOAD_CLASSES = 16
# How much longer the decode kernels take than the tiled GEMMs to stream weights, by the bits of a weight.
_DECODE_SLOWDOWN = {16: 1.02, 8: 1.08, 4: 1.25}
_DECODE_LEAD = 28e6  # bytes that could be streamed in the time that the decode kernels save


class Constants(NamedTuple):
    """The model's constants, with times in cycles of an SM. They are fitted, and no data sheet's."""

    memory_rate: float = 3600.0  # bytes a cycle, for the whole GPU
    feed_rate: float = 100.0  # bytes a cycle into one SM
    gather_cost: float = 3.3  # of a gathered byte, relative to one loaded by TMA
    latency: float = 45.0  # of a load
    step_overhead: float = 4.3  # of a stage, for one warpgroup
    tile_overhead: float = 210.0
    epilogue_rate: float = 9.1  # accumulators a cycle, for one warpgroup
    sharpness: float = 2.8  # of the switch between two limits; infinity would be `max`
    tail: float = 0.44  # of a tile, lost at the end
    promotion: float = 1.5  # for each token, to add up 64 channels of partial accumulators
    tokenwise_step: float = 33.0  # of a stage, for one warpgroup
    tokenwise_rate: float = 31.0  # its epilogue's
    single_warp: float = 1.5  # how much longer `mma.sync` takes with no other warp to hide its latency
    conversion: float = 20.0  # of the weights of one WGMMA, in registers
    conversion_alone: float = 80.0  # the same, with no other warpgroup to hide its latency
    conversion_overhead: float = 120.0  # of a stage, for each warpgroup that converts it


_BLACKWELL = Constants(memory_rate=6000.0)
CONSTANTS = {"sm_90a": Constants(), "sm_100a": _BLACKWELL, "sm_103a": _BLACKWELL}


def _expert_loads(shape: LayerShape, tokens: int) -> Iterator[tuple[int, float]]:
    """Yields the rows of an expert that is hit, and how many local experts are expected to have as many."""
    classes = min(_LOAD_CLASSES, shape.experts)
    for relative in popularity(classes):
        chance = min(1.0, relative * shape.top_k / shape.experts)
        hit = 1 - (1 - chance) ** tokens
        mean, spread = tokens * chance / hit, hit * math.sqrt(tokens * chance * (1 - chance))
        for rows in (mean - spread, mean + spread):
            yield max(1, round(rows)), hit * shape.local_experts / classes / 2
    if shape.shared_expert:
        yield max(1, tokens * shape.local_experts // shape.experts), 1.0


def _stage_cycles(spec: GemmSpec, width: float, c: Constants) -> tuple[float, float]:
    """Returns a stage's cycles in the tensor cores, and those of the work that one warpgroup does in turn."""
    tile = spec.tile
    count = tile.channels / MMA_ROWS * tile.depth / 16
    promotion = c.promotion * width * spec.mmas * spec.slices if spec.promotes else 0.0
    if (
        spec.mainloop.in_tensor_memory
    ):  # twice Hopper's rate, and one read of the tokens serves twice the channels
        return count * max(width / 4, 16 + width / 8), promotion
    if spec.tile.mainloop == "mma":  # each warp reads all tokens, and widened weights make more MMAs
        widening = 16 // spec.weights.bits if spec.input.element != "int8" else 1
        mma = count * (16 + width / spec.mmas + width / 4) * widening
        return mma, c.single_warp * mma / tile.warpgroups_per_tile + promotion
    if spec.converts_weights:
        count *= spec.input_ratio
        converting = count * (c.conversion + width / 4) + tile.warpgroups_per_tile * c.conversion_overhead
        alone = count * c.conversion_alone / tile.warpgroups_per_tile
        return max(count * width / 2, converting), alone + promotion
    mma = count * max(width / 2, 16 + width / 4)
    if spec.orientation.tokens_are_m:
        return mma, c.tokenwise_step
    return mma, mma / tile.warpgroups_per_tile / (1 if spec.promotes else 2) + promotion


def estimate(gpu: Gpu, loads: list[tuple[int, float]], channels: int, depth: int, spec: GemmSpec) -> float:
    """Returns the cycles of a GEMM whose experts have `channels` rows of `depth` 16-bit words."""
    tile, c = spec.tile, CONSTANTS[gpu.arch]

    def slower(*times: float) -> float:
        return sum(time**c.sharpness for time in times) ** (1 / c.sharpness)

    steps, column_blocks = ceil_div(depth, tile.depth), ceil_div(channels, tile.channels)
    overlaps = tile.schedule == "pingpong" or (spec.mainloop.in_tensor_memory and not spec.promotes)
    tiles = shared_time = own_time = traffic = 0.0
    for rows, experts in loads:
        token_tiles = ceil_div(rows, tile.tokens)
        width = round_up(rows, spec.orientation.token_step) / token_tiles
        mma, serial = _stage_cycles(spec, width, c)
        token_cost = spec.input_ratio * (c.gather_cost if spec.gather else 1)
        fed = 2 * tile.depth * (tile.channels + rows / token_tiles * token_cost)
        step = slower(mma, fed / c.feed_rate)
        mainloop = steps * slower(step, c.latency / (spec.smem.stages - 1), c.step_overhead + serial)
        epilogue = c.tile_overhead + width * tile.channels / tile.warpgroups_per_tile / (
            c.tokenwise_rate if spec.orientation.tokens_are_m else c.epilogue_rate
        )
        count = experts * token_tiles * column_blocks
        tiles += count
        shared_time += count * steps * step  # what two blocks on one SM cannot overlap
        own_time += count * (slower(mainloop, epilogue) if overlaps else mainloop + epilogue)
        traffic += 2 * experts * (channels * depth + rows * (depth * spec.input_ratio + channels))

    # Blocks that can share an SM do, even while other SMs have none: those were busy at the launch.
    share = tiles / (gpu.sms * tile.blocks_per_sm)
    waves = slower(1.0, share + c.tail * min(1.0, share) ** c.sharpness)
    # Warpgroups that convert are bound by latency, and so delay each other before the SM is saturated.
    limit = slower if spec.converts_weights else max
    busiest = waves * limit(own_time, shared_time * tile.blocks_per_sm) / tiles
    time = slower(busiest, traffic / c.memory_rate)
    if spec.gather and spec.input.by_block and not spans_scale_blocks(tile, spec.gated):  # h's own launch
        time += 2 * channels * sum(rows * experts for rows, experts in loads) / c.memory_rate
    return time


def prefers_decode(shape: LayerShape, tokens: int) -> bool:
    """Returns whether the decode kernels' earlier start outweighs reading crowded experts again."""
    if not shape.can_decode(tokens):
        return False
    tile_rows, loads = (
        min(TILE_ROWS, longest_row(shape.operands.weights) // shape.row_bytes),
        list(_expert_loads(shape, tokens)),
    )
    hit = sum(experts for _, experts in loads)
    reads = sum(experts * ceil_div(rows, tile_rows) for rows, experts in loads)
    lost = _DECODE_SLOWDOWN[shape.operands.weights.bits] * reads - hit
    return tokens == 1 or lost * shape.expert_bytes < _DECODE_LEAD


@functools.lru_cache(maxsize=1024)
def rank_tiles(
    gpu: Gpu, shape: LayerShape, tokens: int, tiles: tuple[Tile, ...]
) -> tuple[list[Tile], list[Tile]]:
    """Returns the tiles, fastest first, for GEMM1 and for GEMM2."""
    loads, mean = list(_expert_loads(shape, tokens)), tokens * shape.top_k / shape.experts

    def misfit(tile: Tile) -> bool:
        """Returns whether a tile is so narrow or so wide for the load that the estimate does not hold."""
        widest = max(16, 3 * mean) if shape.operands.weights.bits == 4 else max(32, 12 * mean)
        return not min(80, mean / 1.5) <= tile.tokens <= widest

    def rank(channels: int, depth: int, gather: bool) -> list[Tile]:
        operands = shape.operands
        depth = depth * operands.weights.bits // 16
        activation = Activation(shape.activation, "first" if shape.gated else None, False) if gather else None
        base = functools.partial(
            GemmSpec, **operands._asdict(), out_dtype="bfloat16", gather=gather, activation=activation
        )
        specs = {tile: base(tile=resolve_tile(gpu, tile, operands), expert_capacity=256) for tile in tiles}
        return sorted(
            tiles, key=lambda tile: (misfit(tile), estimate(gpu, loads, channels, depth, specs[tile]))
        )

    return rank(shape.w13_rows, shape.hidden, True), rank(shape.hidden, shape.intermediate, False)
