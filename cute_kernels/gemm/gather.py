"""Three warps copy a tile's tokens, and their block scales, from wherever they lie.

Eight threads copy one row of a slice, so a pass covers 12 rows. Addresses and scales are prepared for
four slices at a time: formed for each copy, addresses would share one register, and wait for it.
"""

import cutlass
from cutlass import Int32, Int64, cute

from cute_kernels.gemm import scales
from cute_kernels.gemm.context import Context
from cute_kernels.gemm.product import Work, token_scale_address
from cute_kernels.primitives import memory
from cute_kernels.primitives.pipeline import Position, arrive
from cute_kernels.primitives.scalar import select
from cute_kernels.specs.base import VECTOR, ceil_div
from cute_kernels.specs.gemm import GATHER_WARPS, SLICE, SLICE_BYTES

_PASS_ROWS = 4 * GATHER_WARPS
_SLICES = 4


def _load_scales(c: Context, thread: Int32, tokens: list[Int32], step: Int32) -> list[Int32]:
    """A row's eight threads take the four slices of two passes."""
    offset = 4 * Int64(scales.block_of(c, step, thread & 3)) * c.p.x_scale_block_stride
    pairs = zip(tokens[::2], [*tokens[1::2], tokens[-1]], strict=False) if c.spec.block_scaled else []
    return [
        memory.load_word(token_scale_address(c, select(thread & 4 == 0, even, odd)) + offset)
        for even, odd in pairs
    ]


def _store_scales(c: Context, thread: Int32, words: list[Int32], target: Int32, which: int) -> None:
    for i, word in enumerate(words):
        row, start = (2 * (i % 2) + ((thread >> 2) & 1)) * _PASS_ROWS + (thread >> 3), i // 2 * 4 * _PASS_ROWS
        wanted = thread & 3 == which
        if 2 * (i + 1) * _PASS_ROWS > c.spec.tile.tokens:
            wanted &= start + row < c.spec.tile.tokens
        memory.store_shared_word(target + 4 * (start + scales.place_of(c, row)), word, wanted)


def _copy_slice(c: Context, thread: Int32, sources: list[Int64], target: Int32, k: Int32, which: int) -> None:
    inside = k + which * SLICE < c.p.depth  # past K the weights are zero, but stale NaNs would survive that
    row = thread >> 3
    swizzled = [target + row * SLICE_BYTES + 16 * ((thread ^ (row + shift)) & 7) for shift in (0, 4)]
    for i, source in enumerate(sources):  # rows advance by 12, so their swizzle alternates
        place, room = swizzled[i % 2] + i * _PASS_ROWS * SLICE_BYTES, c.spec.tile.tokens - i * _PASS_ROWS
        memory.gather_vector(place, source + which * SLICE_BYTES, inside, room >= _PASS_ROWS or row < room)


def _fill_stage(
    c: Context, thread: Int32, sources: list[Int64], words: list[Int32], k: Int32, at: Position, first: int
) -> None:
    c.ring.wait_empty(at)
    for i in range(c.spec.slices):
        _copy_slice(c, thread, sources, c.tokens_slice(at.stage, i), k, first + i)
    cute.arch.cp_async_mbarrier_arrive_noinc(c.ring.full(at))
    if c.spec.block_scaled:
        for i in range(c.spec.slices):
            _store_scales(c, thread, words, c.scales_slice(at.stage, i), first + i)
        arrive(c.ring.full(at))


@cute.jit
def _gather_rows(c: Context, thread: Int32, work: Work, at: Position, rows: int) -> None:
    spec, lane, passes = c.spec, thread & 31, range(ceil_div(rows, _PASS_ROWS))
    own_row = (lane >> 2) * _PASS_ROWS + (thread >> 5) * 4 + (lane & 3)  # of the warp's 32 in eight passes
    token_of_row = memory.global_array(c.p.token_of_row, Int32)
    own_tokens = [token_of_row[work.row(own_row + i * _PASS_ROWS)] for i in passes[::8]]
    for step in cutlass.range(0, c.steps, _SLICES // spec.slices, unroll=1):
        k = step * spec.tile.depth + (thread & 7) * VECTOR
        tokens = [cute.arch.shuffle_sync(own_tokens[i // 8], 4 * (i % 8) + (lane >> 3)) for i in passes]
        words = _load_scales(c, thread, tokens, step)
        sources = [memory.row_address(c.p.x + Int64(2 * k), token, c.p.x_pitch) for token in tokens]
        for i in cutlass.range_constexpr(_SLICES // spec.slices):
            if step + i < c.steps:
                _fill_stage(c, thread, sources, words, k, at, i * spec.slices)
                at = c.ring.next(at)


@cute.jit
def gather_tile(c: Context, thread: Int32, work: Work, at: Position, most_rows: int) -> None:
    """Rows past the tile's end repeat its last, or keep stale bytes. Their products are never stored."""
    if cutlass.const_expr(most_rows <= 4 * _PASS_ROWS):  # noqa: SIM114
        _gather_rows(c, thread, work, at, most_rows)
    elif work.rows > most_rows // 2:
        _gather_rows(c, thread, work, at, most_rows)
    else:
        gather_tile(c, thread, work, at, most_rows // 2)
