"""A warp copies an item's weights to its part of shared memory, as swizzled slices, and multiplies them."""

from collections.abc import Sequence

import cutlass
from cutlass import Float32, Int32, Int64, Uint32, cute

from cute_kernels.decode import inputs
from cute_kernels.decode.context import Context, Item, Window
from cute_kernels.matmul import fragments
from cute_kernels.matmul.groups import copy_groups
from cute_kernels.matmul.scales import clamp_block, load_weight_scale, weight_scale_index, weight_scale_value
from cute_kernels.primitives import memory
from cute_kernels.primitives.mma import mma_sync, zero_acc
from cute_kernels.primitives.scalar import divide_up, fma
from cute_kernels.primitives.warp import keep_in_register
from cute_kernels.specs.base import VECTOR
from cute_kernels.specs.decode import SHORT_ITEM_SLICES, TILE_CHANNELS
from cute_kernels.specs.matmul import SLICE, SLICE_BYTES

_TILE_SLICE_BYTES = TILE_CHANNELS * SLICE_BYTES


def _copy(ctx: Context, item: Item, slices: Sequence[Int32 | int]) -> None:
    """Starts copying some slices, with eight lanes to a row. A block's last tile may be half empty."""
    weights, work = ctx.weights, item.work
    byte = item.chunk * ctx.spec.slices * SLICE_BYTES + 16 * (ctx.lane & 7)
    start = weights.base + Int64(Uint32(work.expert)) * weights.expert_pitch + Int64(Uint32(byte))
    first = memory.row_address(start, work.first_column + (ctx.lane >> 3), weights.column_pitch)
    left = 2 * ctx.params.depth - byte
    for half, exists in enumerate([True, ctx.spec.gated or work.first_column + VECTOR < ctx.columns.end]):
        for row in (0, 4):
            source = first + half * weights.half_pitch + row * Int64(weights.column_pitch)
            target = (ctx.copy_target ^ (16 * row)) + (VECTOR * half + row) * SLICE_BYTES
            for i in slices:
                wanted = (left > i * SLICE_BYTES) & exists
                memory.cp_async_16_evict_first(
                    target + i * _TILE_SLICE_BYTES, source + Int64(Uint32(i * SLICE_BYTES)), wanted
                )
    if ctx.spec.weights.by_group:
        _copy_groups(ctx, item, slices)


def _copy_groups(ctx: Context, item: Item, slices: Sequence[Int32 | int]) -> None:
    lane = keep_in_register(ctx.lane)  # found anew, or all that derives from it would be held, and spill
    for i in slices:
        target, slice_ = ctx.groups_of(item, i)
        copy_groups(ctx, lane, item.work, slice_, target, strips=1)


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
    return load_weight_scale(ctx, index)


@cute.jit
def _load_slice(ctx: Context, window: Window, index: Int32, slice_: Int32) -> None:
    """Starts a group of copies, which is empty if there is no such item."""
    if index < window.items:
        _copy(ctx, ctx.locate(window, index), [slice_])
    cute.arch.cp_async_commit_group()


@cute.jit
def load(ctx: Context, window: Window, index: Int32) -> Int32:
    """Starts the loads, if there is such an item. Returns the bits of one of its scales."""
    scale_bits = Int32(0)
    if cutlass.const_expr(ctx.spec.refills):
        for slice_ in cutlass.range(ctx.spec.slices, unroll=1):
            _load_slice(ctx, window, index, slice_)
    elif index < window.items:
        item = ctx.locate(window, index)
        _copy(ctx, item, range(ctx.spec.slices))
        scale_bits = _load_scale(ctx, item)
    return scale_bits


def _token_scales(ctx: Context, places: list[Int32], slice_: Int32 | int) -> list[Float32]:
    return [memory.smem_array(inputs.scale_address(ctx, row, slice_), Float32)[0] for row in places]


def _factors(
    ctx: Context, places: list[Int32], item: Item, scale_bits: Int32, index: Int32
) -> list[Float32 | float]:
    """Returns what the lane's accumulators of one slice are multiplied by."""
    if ctx.spec.weights.by_group:  # see `_with_token_scales`
        return [1.0] * (2 * len(places))
    slice_ = item.chunk * ctx.spec.slices + index
    tokens = _token_scales(ctx, places, slice_) if ctx.spec.input.is_quantized else []
    if ctx.spec.weights.scales is None:
        return 2 * (tokens or [1.0] * len(places))
    scale = weight_scale_value(ctx, scale_bits)
    first = 2 * index if ctx.spec.weights.by_block else ctx.lane & ~3
    halves = [cute.arch.shuffle_sync(scale, first + half) for half in range(2)]
    if not tokens:
        return [half for half in halves for _ in places]
    return [half * token for half in halves for token in tokens]


def _with_token_scales(ctx: Context, places: list[Int32], total: list[Float32]) -> list[Float32]:
    """Applies the tokens' scales if the weights have 4 bits. Those are the same for every slice."""
    if not (ctx.spec.weights.by_group and ctx.spec.input.is_quantized):
        return total
    scales = _token_scales(ctx, places, 0)
    return [value * scale for value, scale in zip(total, 2 * scales, strict=True)]


def _add_slice(
    ctx: Context,
    item: Item,
    total: list[Float32],
    tokens: Int32,
    index: Int32,
    factors: list[Float32 | float],
) -> list[Float32]:
    spec, dtype = ctx.spec, fragments.mma_dtype(ctx.spec)
    lane = keep_in_register(ctx.lane) if spec.weights.by_group else ctx.lane  # as in `_copy_groups`
    lane_byte = fragments.weight_byte(spec, lane)
    start = ctx.own_weights + index * _TILE_SLICE_BYTES

    def a_address(k: int) -> Int32:
        """Returns the same address either way, but each form spills in the other's case."""
        return (start + lane_byte) ^ k if spec.single_token else start + (lane_byte ^ k)

    def b_address(part: int, k: int) -> Int32:
        return tokens + index * (spec.input_ratio * SLICE_BYTES) + (part * SLICE_BYTES + k)

    acc = zero_acc(dtype)
    weights = fragments.a_fragments(ctx, dtype, a_address, ctx.groups_of(item, index))
    for b, a in zip(fragments.b_words(spec, b_address), weights, strict=True):
        acc = mma_sync(dtype, a, fragments.b_fragment(spec, b), acc)
    own = acc[:: 4 // len(total)]
    return [
        fma(Float32(value), factor, so_far) for value, factor, so_far in zip(own, factors, total, strict=True)
    ]


def _input_start(ctx: Context, window: Window, item: Item) -> Int32:
    """Returns where the lane points in the item's first slice of the input."""
    row, chunk, byte = fragments.input_place(ctx.spec, ctx.lane)
    first_slice = item.chunk * (ctx.spec.slices * ctx.spec.input_ratio)
    return inputs.input_address(ctx, ctx.place(window, item.work.row(row)), first_slice) + 16 * chunk + byte


def _live_slices(ctx: Context, item: Item) -> Int32 | int:
    """Returns how many slices to multiply. Those past K are zeros, but 4-bit ones are costly to decode."""
    if not ctx.spec.weights.by_group:
        return ctx.spec.slices
    return cutlass.min(ctx.spec.slices, divide_up(ctx.params.depth, SLICE) - item.chunk * ctx.spec.slices)


@cute.jit
def multiply(ctx: Context, window: Window, item: Item, scale_bits: Int32) -> list[Float32]:
    """Returns the lane's part of the item's product, with its scales: by half, and then by its own rows."""
    places = [ctx.place(window, item.work.row(row)) for row in ctx.own_rows()]
    tokens = _input_start(ctx, window, item)
    total = [Float32(0.0)] * (2 * len(places))
    is_light = ctx.spec.weights.scales is None and ctx.spec.slices == SHORT_ITEM_SLICES
    unroll = 2 if cutlass.const_expr(is_light) else 1  # more would spill
    memory.cp_async_wait_all()
    cute.arch.sync_warp()
    for index in cutlass.range(_live_slices(ctx, item), unroll=unroll):
        total = _add_slice(ctx, item, total, tokens, index, _factors(ctx, places, item, scale_bits, index))
    cute.arch.sync_warp()
    return _with_token_scales(ctx, places, total)


@cute.jit
def multiply_and_refill(ctx: Context, window: Window, item: Item, following: Int32) -> list[Float32]:
    """Returns the same as `multiply`, and replaces each slice with that of the following item."""
    places = [ctx.place(window, item.work.row(row)) for row in ctx.own_rows()]
    tokens = _input_start(ctx, window, item)
    total = [Float32(0.0)] * (2 * len(places))
    for index in cutlass.range(ctx.spec.slices, unroll=1):
        cute.arch.cp_async_wait_group(ctx.spec.slices - 1)
        cute.arch.sync_warp()
        if index < _live_slices(ctx, item):
            total = _add_slice(ctx, item, total, tokens, index, [1.0] * len(total))
        cute.arch.sync_warp()
        _load_slice(ctx, window, following, index)
    return _with_token_scales(ctx, places, total)
