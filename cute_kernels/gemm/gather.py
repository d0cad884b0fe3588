"""Three warps copy a tile's tokens, and their block scales, from wherever they lie.

Eight threads copy one row of a slice, so a pass covers 12 rows. Addresses and scales are prepared for
four slices at a time: formed for each copy, addresses would share one register, and wait for it.
"""

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from cute_kernels.gemm import scales
from cute_kernels.gemm.context import Context
from cute_kernels.gemm.orientations import orientation_of
from cute_kernels.matmul.context import WorkTile
from cute_kernels.matmul.scales import token_scale_address
from cute_kernels.primitives import memory
from cute_kernels.primitives.pipeline import PipelineState, warp_arrive
from cute_kernels.primitives.scalar import select
from cute_kernels.specs.base import VECTOR, ceil_div
from cute_kernels.specs.gemm.warps import GATHER_WARPS
from cute_kernels.specs.matmul import SLICE, SLICE_BYTES

_PASS_ROWS = 4 * GATHER_WARPS
_PREPARED_SLICES = 4
_Sources = list[tuple[Int64, Boolean | bool]]  # the thread's address in each pass, and whether it is copied


def _load_scales(ctx: Context, thread: Int32, tokens: list[Int32], step: Int32) -> list[Int32]:
    """Returns a scale for every two passes. A row's eight threads take the four slices of both."""
    offset = 4 * Int64(scales.block_of(ctx, step, thread & 3)) * ctx.params.x_scales.block_stride
    pairs = zip(tokens[::2], [*tokens[1::2], tokens[-1]], strict=False) if ctx.spec.input.by_block else []
    return [
        memory.load_word(token_scale_address(ctx, select(thread & 4 == 0, even, odd)) + offset)
        for even, odd in pairs
    ]


def _store_scales(ctx: Context, thread: Int32, words: list[Int32], target: Int32, which: int) -> None:
    """Stores those of `_load_scales` that belong to one of the prepared slices."""
    for i, word in enumerate(words):
        row = (2 * (i % 2) + ((thread >> 2) & 1)) * _PASS_ROWS + (thread >> 3)
        start = i // 2 * 4 * _PASS_ROWS
        wanted = thread & 3 == which
        if 2 * (i + 1) * _PASS_ROWS > ctx.spec.tile.tokens:
            wanted &= start + row < ctx.spec.tile.tokens
        memory.store_smem_word(target + 4 * (start + orientation_of(ctx).token_scale_slot(row)), word, wanted)


def _is_copied(ctx: Context, thread: Int32, work: WorkTile, pass_: int) -> Boolean | bool:
    """Returns whether the thread copies its row in this pass.

    With 4-bit weights, a token has up to four times the bytes of a weight row, so unused rows are skipped.
    """
    if ctx.spec.weights.bits == 4:
        return work.rows - (thread >> 3) > pass_ * _PASS_ROWS
    room = ctx.spec.tile.tokens - pass_ * _PASS_ROWS
    return room >= _PASS_ROWS or thread >> 3 < room


def _copy_slice(ctx: Context, thread: Int32, sources: _Sources, target: Int32, k: Int32, which: int) -> None:
    inside = k + which * SLICE < ctx.input_depth  # past K the weights are zero, but stale NaNs would survive
    row = thread >> 3
    swizzled = [target + row * SLICE_BYTES + 16 * ((thread ^ (row + shift)) & 7) for shift in (0, 4)]
    for i, (source, wanted) in enumerate(sources):  # rows advance by 12, so their swizzle alternates
        address = swizzled[i % 2] + i * _PASS_ROWS * SLICE_BYTES
        memory.cp_async_16_prefetching(address, source + which * SLICE_BYTES, inside, wanted)


def _fill_stage(
    ctx: Context,
    thread: Int32,
    sources: _Sources,
    words: list[Int32],
    k: Int32,
    state: PipelineState,
    first: int,
) -> None:
    """Copies a stage's slices, which start at the `first` of those that are prepared."""
    ctx.pipeline.producer_acquire(state)
    for i in range(ctx.spec.input_slices):
        _copy_slice(ctx, thread, sources, ctx.tokens_slice(state.stage, i), k, first + i)
    cute.arch.cp_async_mbarrier_arrive_noinc(ctx.pipeline.full(state))
    if ctx.spec.input.by_block:
        for i in range(ctx.spec.slices):
            _store_scales(ctx, thread, words, ctx.scales_slice(state.stage, i), first + i)
        warp_arrive(ctx.pipeline.full(state))


@cute.jit
def _gather_rows(ctx: Context, thread: Int32, work: WorkTile, state: PipelineState, rows: int) -> None:
    slices = ctx.spec.input_slices
    stages = ceil_div(_PREPARED_SLICES, slices)
    lane = thread & 31
    passes = range(ceil_div(rows, _PASS_ROWS))
    own_row = (lane >> 2) * _PASS_ROWS + (thread >> 5) * 4 + (lane & 3)  # of the warp's 32 in eight passes
    token_of_row = memory.global_array(ctx.params.order.token_of_row, Int32)
    own_tokens = [token_of_row[work.row(own_row + i * _PASS_ROWS)] for i in passes[::8]]
    for step in cutlass.range(0, ctx.steps, stages, unroll=1):
        k = step * (slices * SLICE) + (thread & 7) * VECTOR
        tokens = [cute.arch.shuffle_sync(own_tokens[i // 8], 4 * (i % 8) + (lane >> 3)) for i in passes]
        words = _load_scales(ctx, thread, tokens, step)
        sources = [
            (
                memory.row_address(ctx.params.x + Int64(2 * k), token, ctx.params.x_pitch),
                _is_copied(ctx, thread, work, i),
            )
            for i, token in enumerate(tokens)
        ]
        for i in cutlass.range_constexpr(stages):
            if step + i < ctx.steps:
                _fill_stage(ctx, thread, sources, words, k, state, i * slices)
                state = ctx.pipeline.next(state)


@cute.jit
def gather_tile(ctx: Context, thread: Int32, work: WorkTile, state: PipelineState, most_rows: int) -> None:
    """Fills all of a tile's stages, with a loop for the least power-of-two part of `most_rows` that serves.

    Rows past the tile's end repeat its last, or keep stale bytes. Their products are never stored.
    """
    if cutlass.const_expr(most_rows <= 4 * _PASS_ROWS):  # noqa: SIM114
        _gather_rows(ctx, thread, work, state, most_rows)
    elif work.rows > most_rows // 2:
        _gather_rows(ctx, thread, work, state, most_rows)
    else:
        gather_tile(ctx, thread, work, state, most_rows // 2)
