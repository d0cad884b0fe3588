"""The scales of 8-bit operands.

Block scales change with every slice of K, so they travel through the pipeline beside it: a word for
each token, then one for every eight weight rows. Other scales are applied by the epilogue.
"""

from collections.abc import Sequence

from cutlass import Float32, Int32, Int64, cute

from cute_kernels.gemm.context import Context
from cute_kernels.gemm.product import (
    Work,
    load_weight_scale,
    scale_block,
    token_scale_address,
    weight_scale_index,
    weight_scale_value,
)
from cute_kernels.primitives import memory
from cute_kernels.primitives.pipeline import Position
from cute_kernels.primitives.scalar import bits_float, divide
from cute_kernels.specs.base import VECTOR
from cute_kernels.specs.tile import WARPGROUP


def block_of(c: Context, step: Int32, index: Int32 | int) -> Int32:
    """Of a slice, counted from a stage's first."""
    block, first = step * c.spec.slices + index, isinstance(index, int) and index == 0
    return block if first else scale_block(c, block)


def weight_scale_source(c: Context, work: Work) -> Int32 | None:
    """Lane i looks after the tile's i-th eight rows."""
    if not c.spec.block_scaled:
        return None
    octet, half = divide(cute.arch.lane_idx(), 2 if c.spec.gated else 1)
    return weight_scale_index(c, work, octet * VECTOR, half)


def send_weight_scales(c: Context, source: Int32, at: Position, step: Int32) -> None:
    """Every lane of the warp arrives. No `cp.async` is as small as a ue8m0 scale, so those are loaded."""
    p = c.p
    for i in range(c.spec.slices):
        index = source + block_of(c, step, i) * p.scale_block_stride
        target = c.scales_slice(at.stage, i) + 4 * (c.spec.tile.tokens + cute.arch.lane_idx())
        if c.spec.ue8m0:
            memory.shared_array(target, Float32)[0] = weight_scale_value(c, load_weight_scale(c, index))
        else:
            memory.stage_word(target, p.weight_scales + 4 * Int64(index))
    arrive = cute.arch.mbarrier_arrive if c.spec.ue8m0 else cute.arch.cp_async_mbarrier_arrive_noinc
    arrive(c.ring.full(at))


def place_of(c: Context, row: Int32) -> Int32:
    """Of a token's scale in shared memory. Those that one thread multiplies go side by side."""
    if c.spec.tokenwise:
        return (row & ~15) | ((row & 7) << 1) | ((row & 8) >> 3)
    return (row & ~14) | ((row & 6) << 1) | ((row & 8) >> 2)


def sorted_sources(c: Context, work: Work) -> list[Int64]:
    starts = range(0, c.spec.tile.tokens, 32) if c.spec.block_scaled else []
    return [token_scale_address(c, work.row(start + cute.arch.lane_idx())) for start in starts]


def send_sorted_scales(c: Context, sources: list[Int64], at: Position, step: Int32) -> None:
    """Every lane of the warp arrives."""
    lane = cute.arch.lane_idx()
    for i in range(c.spec.slices):
        offset = 4 * Int64(block_of(c, step, i)) * c.p.x_scale_block_stride
        for n, source in enumerate(sources):
            target, room = c.scales_slice(at.stage, i) + 4 * place_of(c, lane), c.spec.tile.tokens - 32 * n
            memory.stage_word(target + 4 * 32 * n, source + offset, room >= 32 or lane < room)
    cute.arch.cp_async_mbarrier_arrive_noinc(c.ring.full(at))


def _octet_pair(c: Context, start: Int32, octet: Int32 | int) -> list[Float32]:
    """The scales of 16 weight rows. Unless gated, they are in one block."""
    first, second = memory.load_shared_pair(start + 4 * (c.spec.tile.tokens + octet))
    return [first, second if c.spec.gated else first]


def channelwise_factors(
    c: Context, stage: Int32, index: int, group: Int32, mmas: Sequence[int], tokens: range
) -> list[list[Float32]]:
    """What one slice's partial sums are multiplied by, for these tokens in each of a warpgroup's `mmas`."""
    start, thread = c.scales_slice(stage, index), cute.arch.thread_idx()[0]
    mine = start + 16 * (thread & 3)
    words = [word for token in tokens[::16] for word in memory.load_shared_vector(mine + 4 * token)]
    pairs = list(zip(map(bits_float, words[::2]), map(bits_float, words[1::2]), strict=True))

    def products(mma: int) -> list[Float32]:
        rows = _octet_pair(c, start, 8 * c.spec.mmas * group + 2 * c.strip((thread >> 5) & 3, mma))
        return [row * token for pair in pairs for row in rows for token in pair]

    # Unless gated, all of a warpgroup's rows are in one block.
    return [products(mma) for mma in mmas] if c.spec.gated else [products(mmas[0])] * len(mmas)


def tokenwise_factors(c: Context, stage: Int32, index: int, channels: range) -> list[Float32]:
    """The same for the warpgroup's 64 tokens, and these channels."""
    start, thread = c.scales_slice(stage, index), cute.arch.thread_idx()[0] - WARPGROUP
    tokens = memory.load_shared_pair(start + 8 * (thread >> 2))
    span = min(c.spec.scale_span, len(channels))
    products = [
        [row * token for row in _octet_pair(c, start, first // VECTOR) for token in tokens for _ in range(2)]
        for first in channels[::span]
    ]
    return [factor for group in products for factor in group * (span // (2 * VECTOR))]
