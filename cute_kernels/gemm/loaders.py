"""The warps that fill the pipeline: one for the schedule and the weights, and one or three for the tokens.

A stage holds `spec.slices` slices of each operand. A slice is 128 bytes of K for every row of the
tile, in the 128-byte swizzle.
"""

import cutlass
from cutlass import Boolean, Int32, Int64, cute
from cutlass.experimental.cuda import TensorMap

from cute_kernels.gemm import gather, scales
from cute_kernels.gemm.context import Context
from cute_kernels.gemm.product import Work, weight_coordinates
from cute_kernels.primitives import pipeline, tma
from cute_kernels.primitives.memory import wait_until_staged
from cute_kernels.primitives.pipeline import Position
from cute_kernels.primitives.scalar import divide_up
from cute_kernels.specs.gemm import SLICE, SLICE_BYTES

_FEWEST_ROUNDS = 3  # for claiming to pay. With fewer, the first blocks to start would take too much.


def _policy(c: Context, sole_reader: Boolean, slice_: Int32) -> Int64:
    """L2 fetches an odd slice with the even one before it, and could drop it unread if told to early."""
    return tma.l2_policy(sole_reader & ((slice_ | c.p.keeps_output) & 1 == 1))


@cute.jit
def _load_weight_boxes(
    c: Context, weights: TensorMap, work: Work, sole_reader: Boolean, at: Position, step: Int32
) -> None:
    spec = c.spec
    with cute.arch.elect_one():
        size = spec.slices * spec.tile.channels * SLICE_BYTES
        cute.arch.mbarrier_arrive_and_expect_tx(c.ring.full(at), size)
        for i in cutlass.range_constexpr(spec.slices):
            origin = weight_coordinates(c, work, step * spec.tile.depth + i * SLICE)
            policy = _policy(c, sole_reader, step * spec.slices + i)
            tma.load_box(c.weights_slice(at.stage, i), weights, origin, c.ring.full(at), policy)


@cute.jit
def schedule_and_load_weights(c: Context, weights: TensorMap) -> None:
    c.scheduler.fill_table()
    index, blocks, total = cute.arch.block_idx()[0], cute.arch.grid_dim()[0], c.scheduler.total_work()
    at, slot = pipeline.start(), pipeline.start()
    claims = (c.p.counter != 0) & (total > _FEWEST_ROUNDS * blocks)
    while index < total:
        work, sole_reader = c.scheduler.locate(index)
        c.queue.put(slot, work)
        scale_source = scales.weight_scale_source(c, work)
        for step in cutlass.range(c.steps, unroll=1):
            index = c.scheduler.claim(index, claims & (step == c.steps - 1))
            c.ring.wait_empty(at)
            _load_weight_boxes(c, weights, work, sole_reader, at, step)
            if cutlass.const_expr(c.spec.block_scaled):
                scales.send_weight_scales(c, scale_source, at, step)
            at = c.ring.next(at)
        index, slot = cute.arch.make_warp_uniform(index) + blocks, c.queue.next(slot)
    c.queue.end(slot, c.spec.consumers // c.spec.sharers)
    wait_until_staged()


@cute.jit
def _load_sorted_tile(c: Context, tokens: TensorMap, work: Work, at: Position) -> None:
    """The last box may bring other experts' rows. Their products are never stored."""
    spec, boxes = c.spec, divide_up(work.rows, c.spec.token_box)
    scale_sources = scales.sorted_sources(c, work)
    for step in cutlass.range(c.steps, unroll=1):
        c.ring.wait_empty(at)
        if cutlass.const_expr(spec.block_scaled):
            scales.send_sorted_scales(c, scale_sources, at, step)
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


@cute.jit
def load_tokens(c: Context, tokens: TensorMap, thread: Int32) -> None:
    at, slot = pipeline.start(), pipeline.start()
    work = c.queue.take(slot)
    while work.expert >= 0:
        if cutlass.const_expr(c.spec.gather):
            gather.gather_tile(c, thread, work, at, c.spec.tile.tokens)
        else:
            _load_sorted_tile(c, tokens, work, at)
        at, slot = c.ring.skip(at, c.steps), c.queue.next(slot)
        work = c.queue.take(slot)
    wait_until_staged()
