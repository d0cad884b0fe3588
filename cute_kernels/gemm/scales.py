"""Loads block and group scales into the pipeline. They change along K, and so travel beside its slices.

8-bit weights' scales that hold for all of K are applied by the epilogue instead.
"""

from cutlass import Float32, Int32, Int64, cute

from cute_kernels.gemm.context import Context
from cute_kernels.gemm.orientations import orientation_of
from cute_kernels.matmul.context import WorkTile
from cute_kernels.matmul.groups import copy_groups
from cute_kernels.matmul.scales import (
    clamp_block,
    load_weight_scale,
    token_scale_address,
    weight_scale_dtype,
    weight_scale_index,
    weight_scale_value,
)
from cute_kernels.primitives import memory
from cute_kernels.primitives.pipeline import PipelineState
from cute_kernels.primitives.scalar import divide
from cute_kernels.specs.base import VECTOR, WARP
from cute_kernels.specs.groups import STRIP


def block_of(ctx: Context, step: Int32, index: Int32 | int) -> Int32:
    """Returns the scale block of a slice, which is counted from the first of a step. That one is inside K."""
    block = step * ctx.spec.slices + index
    return block if isinstance(index, int) and index == 0 else clamp_block(ctx, block)


def weight_scale_source(ctx: Context, work: WorkTile) -> Int32 | None:
    """Returns, in lane i, the index of the first scale of the tile's i-th eight weight rows."""
    if not ctx.spec.weights.by_block:
        return None
    octet, half = divide(cute.arch.lane_idx(), 2 if ctx.spec.gated else 1)
    return weight_scale_index(ctx, work, octet * VECTOR, half)


def load_weight_scales(
    ctx: Context, work: WorkTile, source: Int32, state: PipelineState, step: Int32
) -> None:
    """Fills a stage's weight scales, and arrives once for each lane.

    No `cp.async` is smaller than an fp32 scale, so the others pass through registers.
    """
    layout, is_narrow = ctx.params.weight_scales, weight_scale_dtype(ctx) != "float32"
    for i in range(ctx.spec.slices):
        index = source + block_of(ctx, step, i) * layout.block_stride
        target = ctx.scales_slice(state.stage, i) + 4 * (
            ctx.spec.scale_sizes.token_words + cute.arch.lane_idx()
        )
        if is_narrow:
            memory.smem_array(target, Float32)[0] = weight_scale_value(
                ctx, load_weight_scale(ctx, work, index)
            )
        else:
            memory.cp_async_4(target, ctx.base_of("weight_scales", work) + 4 * Int64(index))
    arrive = cute.arch.mbarrier_arrive if is_narrow else cute.arch.cp_async_mbarrier_arrive_noinc
    arrive(ctx.pipeline.full(state))


def load_groups(ctx: Context, work: WorkTile, state: PipelineState, step: Int32) -> None:
    """Fills a stage's group scales and zero points, and arrives once for each lane."""
    for i in range(ctx.spec.slices):
        target, slice_ = ctx.groups_of(state.stage, step, i, Int32(0))
        copy_groups(ctx, cute.arch.lane_idx(), work, slice_, target, ctx.spec.tile.channels // STRIP)
    cute.arch.cp_async_mbarrier_arrive_noinc(ctx.pipeline.full(state))


def token_scale_sources(ctx: Context, work: WorkTile) -> list[Int64]:
    """Returns the addresses of the first scales of the lane's rows, for input that is sorted already."""
    starts = range(0, ctx.spec.scale_sizes.token_words, WARP)
    return [token_scale_address(ctx, work.row(start + cute.arch.lane_idx())) for start in starts]


def load_token_scales(ctx: Context, sources: list[Int64], state: PipelineState, step: Int32) -> None:
    """Fills a stage's token scales from `token_scale_sources`, and arrives once for each lane."""
    lane = cute.arch.lane_idx()
    for i in range(ctx.spec.slices):
        offset = 4 * Int64(block_of(ctx, step, i)) * ctx.params.x_scales.block_stride
        for n, source in enumerate(sources):
            target = ctx.scales_slice(state.stage, i) + 4 * orientation_of(ctx).token_scale_slot(lane)
            room = ctx.spec.tile.tokens - WARP * n
            memory.cp_async_4(target + 4 * WARP * n, source + offset, room >= WARP or lane < room)
    cute.arch.cp_async_mbarrier_arrive_noinc(ctx.pipeline.full(state))
