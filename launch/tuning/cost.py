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
from cute_kernels.specs.decode import GROUP_ROWS, LONGEST_ROW
from cute_kernels.specs.gemm import GemmSpec
from cute_kernels.specs.product import Activation
from cute_kernels.specs.tile import MMA_ROWS, Tile
from launch.planning.decode import can_decode
from launch.planning.tactic import Gpu, LayerShape
from launch.tuning.load import popularity

_LOAD_CLASSES = 16
_DECODE_LEAD = 28e6  # bytes that could be streamed in the time that the decode kernels save


class Constants(NamedTuple):
    """Times are in cycles of an SM. These are effective values, and no data sheet's."""

    memory_rate: float = 3600.0  # bytes a cycle, for the whole GPU
    feed_rate: float = 100.0  # bytes a cycle into one SM
    gather_cost: float = 3.3  # of a gathered byte, relative to one loaded by TMA
    latency: float = 45.0  # of a load
    step_overhead: float = 4.3  # of a stage, for one warpgroup
    tile_overhead: float = 210.0
    epilogue_rate: float = 9.1  # sums a cycle, for one warpgroup
    sharpness: float = 2.8  # of the switch between two limits; infinity would be `max`
    tail: float = 0.44  # of a tile, lost at the end
    promotion: float = 1.5  # for each token, to add up 64 channels of FP8's partial sums
    tokenwise_step: float = 33.0  # of a stage, for one warpgroup
    tokenwise_rate: float = 31.0  # its epilogue's
    lone_warp: float = 1.5  # how much longer `mma.sync` takes with no other warp to hide its latency


_BLACKWELL = Constants(memory_rate=6000.0)
CONSTANTS = {"sm_90a": Constants(), "sm_100a": _BLACKWELL, "sm_103a": _BLACKWELL}


def _expert_loads(shape: LayerShape, tokens: int) -> Iterator[tuple[int, float]]:
    """Rows of an expert that is hit, and how many local experts are expected to have that many."""
    classes = min(_LOAD_CLASSES, shape.experts)
    for relative in popularity(classes):
        chance = min(1.0, relative * shape.top_k / shape.experts)
        hit = 1 - (1 - chance) ** tokens
        mean, spread = tokens * chance / hit, hit * math.sqrt(tokens * chance * (1 - chance))
        for rows in (mean - spread, mean + spread):
            yield max(1, round(rows)), hit * shape.local_experts / classes / 2


def _stage_cycles(spec: GemmSpec, width: float, c: Constants) -> tuple[float, float]:
    """Of the tensor cores or their reads of shared memory, and of what one warpgroup does in turn."""
    count = spec.tile.channels / MMA_ROWS * spec.tile.depth / 16
    promotion = c.promotion * width * spec.mmas * spec.slices * spec.promotes
    if spec.in_tensor_memory:  # twice Hopper's rate, and one read of the tokens serves twice the channels
        return count * max(width / 4, 16 + width / 8), promotion
    if spec.tile.mainloop == "mma":  # every warp reads all the tokens, and FP8 is widened first
        mma = count * (16 + width / spec.mmas + width / 4) * (2 if spec.operand_dtype == "e4m3" else 1)
        return mma, c.lone_warp * mma / spec.sharers + promotion
    mma = count * max(width / 2, 16 + width / 4)
    return mma, c.tokenwise_step if spec.tokenwise else mma / spec.sharers / (2 - spec.promotes) + promotion


def estimate(gpu: Gpu, loads: list[tuple[int, float]], channels: int, depth: int, spec: GemmSpec) -> float:
    """Cycles of a GEMM whose experts have `channels` rows of `depth` 16-bit words."""
    tile, c = spec.tile, CONSTANTS[gpu.arch]

    def slower(*times: float) -> float:
        return sum(time**c.sharpness for time in times) ** (1 / c.sharpness)

    steps, column_blocks = ceil_div(depth, tile.depth), ceil_div(channels, tile.channels)
    overlaps = tile.schedule == "pingpong" or (spec.in_tensor_memory and not spec.promotes)
    tiles = shared_time = own_time = traffic = 0.0
    for rows, experts in loads:
        token_tiles = ceil_div(rows, tile.tokens)
        width = round_up(rows, spec.token_step) / token_tiles
        mma, serial = _stage_cycles(spec, width, c)
        fed = 2 * tile.depth * (tile.channels + rows / token_tiles * (c.gather_cost if spec.gather else 1))
        step = slower(mma, fed / c.feed_rate)
        mainloop = steps * slower(step, c.latency / (spec.stages - 1), c.step_overhead + serial)
        epilogue = c.tile_overhead + width * tile.channels / spec.sharers / (
            c.tokenwise_rate if spec.tokenwise else c.epilogue_rate
        )
        count = experts * token_tiles * column_blocks
        tiles += count
        shared_time += count * steps * step  # what two blocks on one SM cannot overlap
        own_time += count * (slower(mainloop, epilogue) if overlaps else mainloop + epilogue)
        traffic += 2 * experts * (channels * depth + rows * (depth + channels))

    # Blocks that can share an SM do, even while other SMs have none: those were busy at the launch.
    share = tiles / (gpu.sms * tile.blocks_per_sm)
    waves = slower(1.0, share + c.tail * min(1.0, share) ** c.sharpness)
    busiest = waves * max(own_time, shared_time * tile.blocks_per_sm) / tiles
    time = slower(busiest, traffic / c.memory_rate)
    if spec.gather and spec.block_scaled and not spec.spans_blocks:  # h is quantised apart
        time += 2 * channels * sum(rows * experts for rows, experts in loads) / c.memory_rate
    return time


def prefers_decode(shape: LayerShape, tokens: int) -> bool:
    """The decode kernels start sooner, but stream a little slower, and read a crowded expert again."""
    if not can_decode(shape, tokens):
        return False
    group_rows, loads = min(GROUP_ROWS, LONGEST_ROW // shape.row_bytes), list(_expert_loads(shape, tokens))
    hit = sum(experts for _, experts in loads)
    reads = sum(experts * ceil_div(rows, group_rows) for rows, experts in loads)
    lost = (1.08 if shape.format else 1.02) * reads - hit
    return tokens == 1 or lost * shape.expert_bytes < _DECODE_LEAD


@functools.lru_cache(maxsize=1024)
def rank_tiles(
    gpu: Gpu, shape: LayerShape, tokens: int, tiles: tuple[Tile, ...]
) -> tuple[list[Tile], list[Tile]]:
    """The tiles, fastest first, for GEMM1 and for GEMM2."""
    loads, mean = list(_expert_loads(shape, tokens)), tokens * shape.top_k / shape.experts

    def misfit(tile: Tile) -> bool:
        """Far too narrow or too wide for the load. The estimate was not fitted there."""
        return not min(80, mean / 1.5) <= tile.tokens <= max(32, 12 * mean)

    def rank(channels: int, depth: int, gather: bool) -> list[Tile]:
        quant, depth = (shape.format.quant(), depth // 2) if shape.format else (None, depth)
        activation = Activation(shape.activation, "first" if shape.gated else None, False) if gather else None
        base = functools.partial(GemmSpec, gather=gather, activation=activation, quant=quant)
        specs = {tile: base(tile=gpu.resolve(tile), dtype="bfloat16", expert_capacity=256) for tile in tiles}
        return sorted(
            tiles, key=lambda tile: (misfit(tile), estimate(gpu, loads, channels, depth, specs[tile]))
        )

    return rank(shape.w13_rows, shape.hidden, True), rank(shape.hidden, shape.intermediate, False)
