"""Multiplies one tile on Blackwell's tensor cores.

One warp issues the MMAs, into a ring of buffers in tensor memory. The consumers fetch a full buffer into
registers and free it at once, so the next is multiplied while they run the epilogue. A buffer holds a whole
tile's product or, with block scales, one slice's, which the consumers scale and add up.
"""

import cutlass
from cutlass import Boolean, Float32, Int32, cute

from cute_kernels.gemm.context import Context
from cute_kernels.gemm.orientations import Channelwise
from cute_kernels.primitives import tma, tmem
from cute_kernels.primitives.memory import smem_array
from cute_kernels.primitives.mma import MMA_BYTES
from cute_kernels.primitives.pipeline import Pipeline, PipelineState, initial_state, warp_arrive
from cute_kernels.primitives.scalar import fma
from cute_kernels.primitives.warp import warp_index
from cute_kernels.specs import tcgen05
from cute_kernels.specs.base import round_up
from cute_kernels.specs.gemm.memory import BARRIER_PAIR_BYTES
from cute_kernels.specs.matmul import SLICE_BYTES
from cute_kernels.specs.tile import TOKEN_STEP


class AccumulatorPipeline(Pipeline):
    """The buffers of tensor memory. The issuer's commit fills one, and each consumer warp frees it."""

    def __init__(self, ctx: Context) -> None:
        spec = self.spec = ctx.spec
        super().__init__(ctx.smem + spec.smem.tensor_memory, spec.tmem.buffers)
        self.base_slot = ctx.smem + spec.smem.tensor_memory + BARRIER_PAIR_BYTES * spec.tmem.buffers

    def allocate(self) -> None:
        """Sets the buffers up. The issuer calls this, ahead of the block's barrier."""
        self.initialize(1, 4 * self.spec.tile.warpgroups_per_tile)
        tmem.allocate(self.base_slot, self.spec.tmem.allocated_columns)
        tmem.fence("before")

    def base(self) -> Int32:
        return cute.arch.make_warp_uniform(smem_array(self.base_slot, Int32)[0])

    def column(self, tmem_state: PipelineState, warpgroup: Int32 | int) -> Int32:
        return tmem_state.stage * self.spec.tmem.buffer_columns + warpgroup * self.spec.tile.tokens

    def acquire(self, tmem_state: PipelineState) -> None:
        self.producer_acquire(tmem_state)
        tmem.fence("after")


def _issue_slice(
    ctx: Context,
    base: Int32,
    tmem_state: PipelineState,
    stage: Int32,
    index: int,
    instruction: Int32,
    accumulate: Boolean | bool,
) -> None:
    for warpgroup in range(ctx.spec.tile.warpgroups_per_tile):
        acc = base + AccumulatorPipeline(ctx).column(tmem_state, warpgroup)
        weights = ctx.weights_slice(stage, index)
        for k in range(0, SLICE_BYTES, MMA_BYTES):
            a = tcgen05.operand(weights, warpgroup * tcgen05.ROWS * SLICE_BYTES + k)
            b = tcgen05.operand(ctx.tokens_slice(stage, index), k)
            tmem.multiply(ctx.spec.input.element, acc, a, b, instruction, True if k else accumulate)


def _wait_for_stage(ctx: Context, state: PipelineState) -> None:
    ctx.pipeline.consumer_wait(state)
    if ctx.spec.gather:
        tma.fence_warp_async_proxy()
    tmem.fence("after")


@cute.jit
def _issue_tile(
    ctx: Context, base: Int32, instruction: Int32, state: PipelineState, tmem_state: PipelineState
) -> None:
    """Multiplies a tile into one buffer. The MMAs themselves free the stages."""
    buffers = AccumulatorPipeline(ctx)
    buffers.acquire(tmem_state)
    for step in cutlass.range(ctx.steps, unroll=1):
        _wait_for_stage(ctx, state)
        for index in cutlass.range_constexpr(ctx.spec.slices):
            _issue_slice(ctx, base, tmem_state, state.stage, index, instruction, step + index > 0)
        tmem.commit(ctx.pipeline.empty(state))
        state = ctx.pipeline.next(state)
    tmem.commit(buffers.full(tmem_state))


@cute.jit
def _issue_by_slices(
    ctx: Context, base: Int32, instruction: Int32, state: PipelineState, tmem_state: PipelineState
) -> None:
    """Multiplies each slice into a buffer. The consumers free the stages, since they need the scales."""
    buffers = AccumulatorPipeline(ctx)
    for _ in cutlass.range(ctx.steps, unroll=1):
        _wait_for_stage(ctx, state)
        for index in cutlass.range_constexpr(ctx.spec.slices):
            buffers.acquire(tmem_state)
            _issue_slice(ctx, base, tmem_state, state.stage, index, instruction, False)
            tmem.commit(buffers.full(tmem_state))
            tmem_state = buffers.next(tmem_state)
        state = ctx.pipeline.next(state)


def after_tile(ctx: Context, tmem_state: PipelineState) -> PipelineState:
    """Returns the first buffer of the next tile."""
    return AccumulatorPipeline(ctx).advance(
        tmem_state, ctx.steps * ctx.spec.slices if ctx.spec.promotes else 1
    )


@cute.jit
def issue(ctx: Context) -> None:
    """Does all the work of the issuing warp."""
    buffers = AccumulatorPipeline(ctx)
    issue_tile = _issue_by_slices if cutlass.const_expr(ctx.spec.promotes) else _issue_tile
    base = buffers.base()
    state, queue_state, tmem_state = initial_state(), initial_state(), initial_state()
    work = ctx.queue.pop(queue_state)
    while work.expert >= 0:
        instruction = tcgen05.instruction(ctx.spec.input.element, round_up(work.rows, TOKEN_STEP))
        issue_tile(ctx, base, instruction, state, tmem_state)
        state = ctx.pipeline.advance(state, ctx.steps)
        queue_state = ctx.queue.next(queue_state)
        tmem_state = after_tile(ctx, tmem_state)
        work = ctx.queue.pop(queue_state)
    for _ in cutlass.range_constexpr(buffers.stages):  # until nothing is left to fetch
        buffers.acquire(tmem_state)
        tmem_state = buffers.next(tmem_state)
    tmem.free(base, ctx.spec.tmem.allocated_columns)


def _fetch_tokens(
    ctx: Context, warpgroup: Int32, acc: cute.Tensor, first: Int32, tokens: range, stage: Int32, index: int
) -> None:
    mmas, warp = range(ctx.spec.mmas), warp_index() & 3
    addresses = [first + tcgen05.place(16 * ctx.strip(warp, mma), tokens.start) for mma in mmas]
    scaled = ctx.spec.promotes
    factors = Channelwise(ctx).factors(stage, index, warpgroup, mmas, tokens) if scaled else []
    for mma, values in enumerate(tmem.load(addresses, len(tokens), ctx.product_dtype)):
        for i, value in enumerate(values):
            place = tokens.start // 2 + i, mma
            acc[place] = fma(Float32(value), factors[mma][i], acc[place]) if scaled else value


@cute.jit
def _fetch(
    ctx: Context,
    warpgroup: Int32,
    acc: cute.Tensor,
    rows: Int32,
    tmem_state: PipelineState,
    stage: Int32,
    index: int,
) -> None:
    """Moves one buffer to registers. Columns past the MMAs' N hold stale values, which are never stored."""
    buffers, tokens = AccumulatorPipeline(ctx), range(ctx.spec.tile.tokens)
    first = buffers.base() + buffers.column(tmem_state, warpgroup)
    step = TOKEN_STEP * (2 if len(tokens) <= 128 else 1)  # as many as there are registers for
    buffers.consumer_wait(tmem_state)
    tmem.fence("after")
    for start in cutlass.range_constexpr(0, len(tokens), step):
        if start < rows:
            _fetch_tokens(ctx, warpgroup, acc, first, tokens[start : start + step], stage, index)
    tmem.fence("before")
    warp_arrive(buffers.empty(tmem_state))


@cute.jit
def run(
    ctx: Context,
    warpgroup: Int32,
    acc: cute.Tensor,
    rows: Int32,
    state: PipelineState,
    tmem_state: PipelineState,
) -> None:
    acc.fill(acc.element_type(0))
    if cutlass.const_expr(not ctx.spec.promotes):
        _fetch(ctx, warpgroup, acc, rows, tmem_state, state.stage, 0)
    else:
        for _ in cutlass.range(ctx.steps, unroll=1):
            ctx.pipeline.consumer_wait(state)
            for index in cutlass.range_constexpr(ctx.spec.slices):
                _fetch(ctx, warpgroup, acc, rows, tmem_state, state.stage, index)
                tmem_state = AccumulatorPipeline(ctx).next(tmem_state)
            warp_arrive(ctx.pipeline.empty(state))
            state = ctx.pipeline.next(state)
