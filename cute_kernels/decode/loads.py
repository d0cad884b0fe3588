"""A warp copies an item's weights to its part of shared memory, as swizzled slices."""

from collections.abc import Sequence
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, Uint32, cute

from cute_kernels.decode.context import Context, Item, Window
from cute_kernels.matmul.groups import copy_groups
from cute_kernels.matmul.scales import clamp_block, load_weight_scale, weight_scale_index
from cute_kernels.primitives import memory
from cute_kernels.primitives.scalar import select
from cute_kernels.specs.base import VECTOR
from cute_kernels.specs.decode import TILE_SLICE_BYTES
from cute_kernels.specs.matmul import SLICE_BYTES


class Source(NamedTuple):
    """Where a lane reads an item, with eight lanes to a row."""

    item: Item
    exists: Boolean | bool
    address: Int64  # of its first 16 bytes
    bytes_left: Int32  # in the row, from there


def _source_of(ctx: Context, item: Item, exists: Boolean | bool) -> Source:
    weights, work = ctx.weights, item.work
    byte = item.chunk * ctx.spec.slices * SLICE_BYTES + 16 * (ctx.lane & 7)
    base = (
        select(ctx.is_shared(work), weights.shared_base, weights.base)
        if ctx.spec.has_shared_expert
        else weights.base
    )
    start = base + Int64(Uint32(work.expert)) * weights.expert_pitch + Int64(Uint32(byte))
    address = memory.row_address(start, work.first_column + (ctx.lane >> 3), weights.column_pitch)
    return Source(item, exists, address, 2 * ctx.params.depth - byte)


def find_source(ctx: Context, window: Window, index: Int32) -> Source:
    """Returns the source of one of a window's items, of which there may be fewer."""
    exists = index < window.items
    return _source_of(ctx, ctx.locate(window, select(exists, index, 0)), exists)


def _target(ctx: Context, slice_: Int32 | int, row: int) -> Int32:
    """Returns the same address either way. The second form has no uniform part: see `ctx.copy_target`."""
    start, swizzle = slice_ * TILE_SLICE_BYTES, 16 * row
    return (
        (ctx.copy_target ^ swizzle) + start
        if isinstance(slice_, int)
        else (ctx.copy_target + start) ^ swizzle
    )


def _copy(ctx: Context, source: Source, slices: Sequence[Int32 | int]) -> None:
    """Starts copying some slices. A block's last tile may be half empty."""
    weights, work = ctx.weights, source.item.work
    for half, exists in enumerate([True, ctx.spec.gated or work.first_column + VECTOR < ctx.columns.end]):
        for row in (0, 4):
            address = source.address + half * weights.half_pitch + row * Int64(weights.column_pitch)
            for i in slices:
                memory.cp_async_16_evict_first(
                    _target(ctx, i, row) + (VECTOR * half + row) * SLICE_BYTES,
                    address + Int64(Uint32(i * SLICE_BYTES)),
                    (source.bytes_left > i * SLICE_BYTES) & exists,
                    source.exists,
                )
    if ctx.spec.weights.by_group:
        lane = ctx.fresh_lane()
        for i in slices:
            target, slice_ = ctx.groups_of(source.item, i)
            copy_groups(ctx, lane, work, slice_, target, strips=1, wanted=source.exists)


def _load_scale(ctx: Context, item: Item) -> Int32:
    """Returns, in lane 2s + h, the block scale of half h in slice s. Other scales go to their row's quad."""
    weights = ctx.spec.weights
    if weights.scales is None or weights.by_group:
        return Int32(0)
    half = ctx.lane & 1
    column = 0 if weights.by_block else ctx.lane >> 2
    index = weight_scale_index(ctx, item.work, column if ctx.spec.gated else column + VECTOR * half, half)
    if weights.by_block:
        block = clamp_block(ctx, item.chunk * ctx.spec.slices + ((ctx.lane >> 1) & 3))
        index += block * ctx.params.weight_scales.block_stride
    return load_weight_scale(ctx, item.work, index)


def load_slice(ctx: Context, source: Source, slice_: Int32) -> None:
    """Starts a group of copies, which is empty if there is no such item."""
    _copy(ctx, source, [slice_])
    cute.arch.cp_async_commit_group()


@cute.jit
def load(ctx: Context, window: Window, index: Int32) -> Int32:
    """Starts the loads, if there is such an item. Returns the bits of one of its scales."""
    scale_bits = Int32(0)
    if cutlass.const_expr(ctx.spec.refills):
        source = find_source(ctx, window, index)
        for slice_ in cutlass.range(ctx.spec.slices, unroll=1):
            load_slice(ctx, source, slice_)
    elif index < window.items:
        source = _source_of(ctx, ctx.locate(window, index), True)
        _copy(ctx, source, range(ctx.spec.slices))
        scale_bits = _load_scale(ctx, source.item)
    return scale_bits
