"""The warps that fill the pipeline: one for the weights, and one or three for the tokens.

A stage holds `spec.slices` slices of each operand. A slice is 128 bytes of K for every row of the
tile, in the 128-byte swizzle.
"""

import cutlass
from cutlass import Int32, Int64, cute
from cutlass.experimental.cuda import TensorMap

from cute_kernels.gemm import scales
from cute_kernels.gemm.context import Context
from cute_kernels.gemm.scheduler import Work
from cute_kernels.primitives import pipeline, tma
from cute_kernels.primitives.memory import gather_vector, global_array, wait_until_staged
from cute_kernels.primitives.scalar import divide_up, select
from cute_kernels.specs.base import VECTOR, ceil_div
from cute_kernels.specs.gemm import SLICE, SLICE_BYTES, GemmSpec

GATHER_THREADS = 96
_GATHER_ROWS = GATHER_THREADS // 8  # eight threads copy one row of a slice


def arrivals(spec: GemmSpec) -> int:
    """That fill a stage: one for each warp that uses TMA, and one for each thread that uses `cp.async`."""
    tma_warp = 1 + 32 * spec.block_scaled
    return tma_warp + (GATHER_THREADS if spec.gather else tma_warp)


def _weight_coordinates(c: Context, work: Work, k: Int32) -> tuple[Int32 | int, ...]:
    """A gated map alternates eight rows of each half, so gate and up meet in one thread's sums."""
    column = work.first_column + c.member * (c.spec.tile_columns // c.spec.tile.cluster)
    return (k, 0, 0, column >> 3, work.expert) if c.spec.gated else (k, column, work.expert)


@cute.jit
def load_weights(c: Context, weights: TensorMap) -> None:
    """Each block of a cluster loads a share of the rows, for all of them."""
    spec, at = c.spec, pipeline.start()
    share = c.member * (spec.tile.channels // spec.tile.cluster * SLICE_BYTES)
    for index in range(c.cluster, c.scheduler.total_work(), c.clusters):
        work = c.scheduler.locate(index)
        policy, scale_source = tma.l2_policy(work.sole_reader), scales.weight_scale_source(c, work)
        for step in cutlass.range(c.steps, unroll=1):
            c.ring.wait_empty(at)
            if cutlass.const_expr(spec.block_scaled):
                scales.send_weight_scales(c, scale_source, at.stage, step)
                cute.arch.cp_async_mbarrier_arrive_noinc(c.ring.full(at))
            with cute.arch.elect_one():
                size = spec.slices * spec.tile.channels * SLICE_BYTES
                cute.arch.mbarrier_arrive_and_expect_tx(c.ring.full(at), size)
                for i in cutlass.range_constexpr(spec.slices):
                    origin = _weight_coordinates(c, work, step * spec.tile.depth + i * SLICE)
                    target = c.weights_slice(at.stage, i) + share
                    tma.load_box(target, weights, origin, c.ring.full(at), policy, spec.tile.cluster)
            at = c.ring.next(at)
    c.ring.close(at)
    wait_until_staged()


@cute.jit
def load_sorted_tokens(c: Context, tokens: TensorMap) -> None:
    """The last box may bring other experts' rows. Their products are never stored."""
    spec, at, lane = c.spec, pipeline.start(), cute.arch.lane_idx()
    for index in range(c.cluster, c.scheduler.total_work(), c.clusters):
        work = c.scheduler.locate(index)
        boxes = divide_up(work.rows, spec.token_box)
        scale_sources = scales.token_scale_sources(c, work, lane, 32)
        for step in cutlass.range(c.steps, unroll=1):
            c.ring.wait_empty(at)
            if cutlass.const_expr(spec.block_scaled):
                scales.send_token_scales(c, scale_sources, lane, 32, at.stage, step)
                cute.arch.cp_async_mbarrier_arrive_noinc(c.ring.full(at))
            with cute.arch.elect_one():
                size = boxes * (spec.slices * spec.token_box * SLICE_BYTES)
                cute.arch.mbarrier_arrive_and_expect_tx(c.ring.full(at), size)
                for box in cutlass.range(boxes, unroll=1):
                    row = box * spec.token_box
                    for i in cutlass.range_constexpr(spec.slices):
                        origin = (step * spec.tile.depth + i * SLICE, work.first_row + row)
                        target = c.tokens_slice(at.stage, i) + row * SLICE_BYTES
                        tma.load_box(target, tokens, origin, c.ring.full(at))
            at = c.ring.next(at)
    wait_until_staged()


def _token_or_none(c: Context, work: Work, row: Int32) -> Int32:
    token = global_array(c.p.token_of_row, Int32)[work.first_row + cutlass.min(row, work.rows - 1)]
    return select(row < work.rows, token, -1)


def _gather_slice(c: Context, thread: Int32, tokens: list[Int32], k: Int32, target: Int32) -> None:
    column = k + (thread & 7) * VECTOR
    inside = column < c.p.depth  # past K the weights are zero, but stale NaNs would survive that
    source, size = c.p.x + Int64(select(inside, 2 * column, 0)), select(inside, Int32(16), 0)
    first_row = thread >> 3
    target += first_row * SLICE_BYTES
    swizzled = [target + 16 * ((thread ^ (first_row + shift)) & 7) for shift in (0, 4)]
    for i, token in enumerate(tokens):
        # Rows advance by 12, so their swizzle alternates between two values.
        gather_vector(swizzled[i % 2] + i * _GATHER_ROWS * SLICE_BYTES, source, token, c.p.x_pitch, size)


@cute.jit
def gather_tokens(c: Context, thread: Int32) -> None:
    """Rows past the tile's end keep stale bytes. Their products are never stored."""
    spec, at = c.spec, pipeline.start()
    passes = ceil_div(spec.tile.tokens, _GATHER_ROWS)
    for index in range(c.cluster, c.scheduler.total_work(), c.clusters):
        work = c.scheduler.locate(index)
        tokens = [_token_or_none(c, work, i * _GATHER_ROWS + (thread >> 3)) for i in range(passes)]
        scale_sources = scales.token_scale_sources(c, work, thread, GATHER_THREADS)
        for step in cutlass.range(c.steps, unroll=1):
            c.ring.wait_empty(at)
            for i in cutlass.range_constexpr(spec.slices):
                k = step * spec.tile.depth + i * SLICE
                _gather_slice(c, thread, tokens, k, c.tokens_slice(at.stage, i))
            scales.send_token_scales(c, scale_sources, thread, GATHER_THREADS, at.stage, step)
            cute.arch.cp_async_mbarrier_arrive_noinc(c.ring.full(at))
            at = c.ring.next(at)
    wait_until_staged()
