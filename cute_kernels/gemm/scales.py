"""The scales of 8-bit operands.

Block scales change with every slice of K, so they travel through the pipeline beside it: a word for
each token, then an entry for every eight weight rows. Other scales are applied by the epilogue.
"""

import cutlass
from cutlass import Float32, Int32, Int64, cute

from cute_kernels.gemm.context import Context
from cute_kernels.gemm.scheduler import Work
from cute_kernels.primitives import memory
from cute_kernels.primitives.scalar import bits_float, divide, divide_up, select
from cute_kernels.specs.base import VECTOR
from cute_kernels.specs.gemm import SCALE_ENTRY_BYTES, SLICE
from cute_kernels.specs.quantize import BLOCK


def weight_scale_index(c: Context, work: Work, column: Int32, half: Int32 | int) -> Int64:
    """Of a column of the tile, in the first slice. `half` picks a row of a gated pair."""
    p = c.p
    row = cutlass.min(work.first_column + column, p.columns - 1) * p.scale_column_step
    if c.spec.gated:
        row += half * p.scale_pair_step
    if c.spec.block_scaled:
        row = divide(row, BLOCK)[0]
    return Int64(work.expert) * p.scale_expert_stride + Int64(row) * p.scale_row_stride


def token_scale_address(c: Context, work: Work, row: Int32) -> Int64:
    """Rows past the tile's end repeat its last."""
    row = work.first_row + cutlass.min(row, work.rows - 1)
    token = memory.global_array(c.p.token_of_row, Int32)[row] if c.spec.gather else row
    return c.p.x_scales + 4 * Int64(token) * c.p.x_scale_row_stride


def _block_of(c: Context, step: Int32, index: int) -> Int64:
    """A stage's later slices may lie past K, where the operands are zero."""
    block = step * c.spec.slices + index
    return Int64(cutlass.min(block, divide_up(c.p.depth, SLICE) - 1) if index else block)


def weight_scale_source(c: Context, work: Work) -> Int64 | None:
    """Lane i looks after the tile's i-th eight rows."""
    if not c.spec.block_scaled:
        return None
    octet, half = divide(cute.arch.lane_idx(), 2 if c.spec.gated else 1)
    return weight_scale_index(c, work, octet * VECTOR, half)


@cute.jit
def send_weight_scales(c: Context, source: Int64, stage: Int32, step: Int32) -> None:
    """Called by a whole warp, before the arrival that publishes its plain stores."""
    p, lane = c.p, cute.arch.lane_idx()
    for i in cutlass.range_constexpr(c.spec.slices):
        at = source + _block_of(c, step, i) * p.scale_block_stride
        target = c.scales_slice(stage, i) + 4 * c.spec.tile.tokens + SCALE_ENTRY_BYTES * lane
        if cutlass.const_expr(not c.spec.ue8m0):
            memory.stage_word(target, p.weight_scales + 4 * at)
        else:  # no copy is smaller than a word, so the entry also says where in it the byte is
            byte = Int32(p.weight_scales + at) & 3
            memory.stage_word(target, p.weight_scales + at - Int64(byte), byte + 1)
            memory.shared_array(target, Int32)[1] = 8 * byte
    cute.arch.sync_warp()


def token_scale_sources(c: Context, work: Work, thread: Int32, threads: int) -> list[Int64]:
    starts = range(0, c.spec.tile.tokens, threads) if c.spec.block_scaled else []
    return [token_scale_address(c, work, start + thread) for start in starts]


def send_token_scales(
    c: Context, sources: list[Int64], thread: Int32, threads: int, stage: Int32, step: Int32
) -> None:
    """Of every 16 tokens, the four that a multiplying thread holds are put side by side."""
    place = (thread & ~14) | ((thread & 6) << 1) | ((thread & 8) >> 2)
    for i in range(c.spec.slices):
        offset = 4 * _block_of(c, step, i) * c.p.x_scale_block_stride
        for n, source in enumerate(sources):
            target = c.scales_slice(stage, i) + 4 * (n * threads + place)
            memory.stage_word(target, source + offset, wanted=n * threads + thread < c.spec.tile.tokens)


def _weight_scales(c: Context, entries: Int32, first_channel: Int32) -> list[Float32]:
    """Of the thread's two rows among the 64 from `first_channel`."""
    octet = (first_channel >> 3) + 2 * ((cute.arch.thread_idx()[0] >> 5) & 3)
    words = memory.load_shared_vector(entries + SCALE_ENTRY_BYTES * octet)
    if not c.spec.ue8m0:
        return [bits_float(word) for word in words[::2]]
    exponents = [(word >> shift) & 0xFF for word, shift in (words[:2], words[2:])]
    return [bits_float(select(exponent > 0, exponent << 23, 1 << 22)) for exponent in exponents]


def load_factors(
    c: Context, stage: Int32, index: int, firsts: list[Int32], width: int
) -> list[list[Float32]]:
    """What one slice's partial sums are multiplied by, for the 64 channels from each of `firsts`."""
    start = c.scales_slice(stage, index)
    mine = start + 16 * (cute.arch.thread_idx()[0] & 3)
    words = [word for at in range(0, 4 * width, 64) for word in memory.load_shared_vector(mine + at)]
    pairs = list(zip(map(bits_float, words[::2]), map(bits_float, words[1::2]), strict=True))

    def products(first: Int32) -> list[Float32]:
        rows = _weight_scales(c, start + 4 * c.spec.tile.tokens, first)
        halves = rows if c.spec.gated else [rows[0], rows[0]]
        return [row * token for pair in pairs for row in halves for token in pair]

    # Unless gated, all of a warpgroup's rows are in one block.
    return [products(first) for first in firsts] if c.spec.gated else [products(firsts[0])] * len(firsts)
