"""The producer warps: one for the schedule and the weights, and one or three for the tokens.

A stage holds a few slices of each operand. A slice is 128 bytes of K for every row of the tile, in the
128-byte swizzle. 4-bit weights may have half a slice instead, in the 64-byte swizzle.
"""

import cutlass
from cutlass import Boolean, Int32, Int64, cute
from cutlass.experimental.cuda import TensorMap

from cute_kernels.gemm import gather, handover, scales
from cute_kernels.gemm.context import Context
from cute_kernels.matmul.context import WorkTile
from cute_kernels.primitives import tma
from cute_kernels.primitives.memory import cp_async_wait_all
from cute_kernels.primitives.pipeline import PipelineState, initial_state
from cute_kernels.primitives.scalar import divide_up, select
from cute_kernels.specs.matmul import SLICE, SLICE_BYTES

WeightMaps = tuple[TensorMap, TensorMap]  # of the routed experts, and of the shared one
_FEWEST_WAVES = 3  # for claiming to pay. With fewer, the first blocks to start would take too much.


def _weight_coordinates(ctx: Context, work: WorkTile, k: Int32) -> tuple[Int32 | int, ...]:
    """Returns a box's origin. A gated map alternates eight rows of each half, so both meet in one thread."""
    column = work.first_column
    expert = select(ctx.is_shared(work), Int32(0), work.expert) if ctx.spec.has_shared_expert else work.expert
    return (k, 0, 0, column >> 3, expert) if ctx.spec.gated else (k, column, expert)


def _weight_map(ctx: Context, maps: WeightMaps, work: WorkTile) -> Int64:
    routed, shared = map(tma.map_address, maps)
    return select(ctx.is_shared(work), shared, routed) if ctx.spec.has_shared_expert else routed


def _l2_policy(ctx: Context, sole_reader: Boolean, slice_: Int32) -> Int64:
    mask = ctx.scheduler.params.evict_first_mask
    return tma.l2_policy(sole_reader & (slice_ & mask == mask))


@cute.jit
def _load_weight_boxes(
    ctx: Context, maps: WeightMaps, work: WorkTile, sole_reader: Boolean, state: PipelineState, step: Int32
) -> None:
    spec = ctx.spec
    with cute.arch.elect_one():
        size = spec.slices * spec.tile.channels * spec.slice_bytes
        cute.arch.mbarrier_arrive_and_expect_tx(ctx.pipeline.full(state), size)
        for i in cutlass.range_constexpr(spec.slices):
            origin = _weight_coordinates(ctx, work, step * spec.tile.depth + i * SLICE)
            policy = _l2_policy(ctx, sole_reader, step * spec.slices + i)
            tma.load_box(
                ctx.weights_slice(state.stage, i),
                _weight_map(ctx, maps, work),
                origin,
                ctx.pipeline.full(state),
                policy,
            )


@cute.jit
def schedule_and_load_weights(ctx: Context, maps: WeightMaps) -> None:
    ctx.scheduler.fill_table()
    index, blocks = cute.arch.block_idx()[0], cute.arch.grid_dim()[0]
    total = ctx.scheduler.total_tiles()
    state, queue_state = initial_state(), initial_state()
    claims = (ctx.scheduler.params.counter != 0) & (total > _FEWEST_WAVES * blocks)
    while index < total:
        work, sole_reader = ctx.scheduler.locate(index)
        ctx.queue.push(queue_state, work)
        scale_source = scales.weight_scale_source(ctx, work)
        for step in cutlass.range(ctx.steps, unroll=1):
            index = ctx.scheduler.claim(index, claims & (step == ctx.steps - 1))
            ctx.pipeline.producer_acquire(state)
            _load_weight_boxes(ctx, maps, work, sole_reader, state, step)
            if cutlass.const_expr(ctx.spec.weights.by_block):
                scales.load_weight_scales(ctx, work, scale_source, state, step)
            elif cutlass.const_expr(ctx.spec.weights.by_group):
                scales.load_groups(ctx, work, state, step)
            state = ctx.pipeline.next(state)
        index = cute.arch.make_warp_uniform(index) + blocks
        queue_state = ctx.queue.next(queue_state)
    ctx.queue.close(queue_state, ctx.spec.warps.consumers // ctx.spec.tile.warpgroups_per_tile)
    cp_async_wait_all()


@cute.jit
def _load_sorted_tile(ctx: Context, tokens: TensorMap, work: WorkTile, state: PipelineState) -> None:
    """Loads a tile's rows by TMA. The last box may bring other experts', whose products are never stored."""
    spec = ctx.spec
    boxes = divide_up(work.rows, spec.token_box)
    scale_sources = scales.token_scale_sources(ctx, work)
    for step in cutlass.range(ctx.steps, unroll=1):
        ctx.pipeline.producer_acquire(state)
        if cutlass.const_expr(spec.input.by_block):
            scales.load_token_scales(ctx, scale_sources, state, step)
        with cute.arch.elect_one():
            size = boxes * (spec.input_slices * spec.token_box * SLICE_BYTES)
            cute.arch.mbarrier_arrive_and_expect_tx(ctx.pipeline.full(state), size)
            for box in cutlass.range(boxes, unroll=1):
                row = box * spec.token_box
                for i in cutlass.range_constexpr(spec.input_slices):
                    origin = (step * (spec.input_slices * SLICE) + i * SLICE, work.first_row + row)
                    target = ctx.tokens_slice(state.stage, i) + row * SLICE_BYTES
                    tma.load_box(target, tma.map_address(tokens), origin, ctx.pipeline.full(state))
        state = ctx.pipeline.next(state)


@cute.jit
def load_tokens(ctx: Context, tokens: TensorMap, thread: Int32) -> None:
    state, queue_state = initial_state(), initial_state()
    work, ready_experts = ctx.queue.pop(queue_state), Int32(0)
    while work.expert >= 0:
        if cutlass.const_expr(ctx.spec.early_weights):
            ready_experts = handover.wait_for_h(ctx, work, ready_experts)
        if cutlass.const_expr(ctx.spec.gather):
            gather.gather_tile(ctx, thread, work, state, ctx.spec.tile.tokens)
        else:
            _load_sorted_tile(ctx, tokens, work, state)
        state = ctx.pipeline.advance(state, ctx.steps)
        queue_state = ctx.queue.next(queue_state)
        work = ctx.queue.pop(queue_state)
    cp_async_wait_all()
    if cutlass.const_expr(ctx.spec.early_weights):  # the next launch takes this one's end for GEMM1's too
        cute.arch.griddepcontrol_wait()
