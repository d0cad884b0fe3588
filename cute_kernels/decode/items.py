"""A warp multiplies the item that it has in shared memory, and replaces it with its next."""

import cutlass
from cutlass import Float32, Int32, cute

from cute_kernels.decode import inputs, late_scales, loads
from cute_kernels.decode.context import Context, Item, Window
from cute_kernels.matmul import fragments
from cute_kernels.matmul.scales import weight_scale_value
from cute_kernels.primitives import memory
from cute_kernels.primitives.mma import mma_sync, zero_acc
from cute_kernels.primitives.scalar import divide_up, fma
from cute_kernels.primitives.warp import sum_float
from cute_kernels.specs.decode import SHORT_ITEM_SLICES, TILE_SLICE_BYTES
from cute_kernels.specs.matmul import SLICE, SLICE_BYTES


def _token_scales(ctx: Context, places: list[Int32], slice_: Int32 | int) -> list[Float32]:
    return [memory.smem_array(inputs.scale_address(ctx, row, slice_), Float32)[0] for row in places]


def _factors(
    ctx: Context, places: list[Int32], item: Item, scale_bits: Int32, index: Int32
) -> list[Float32 | float]:
    """Returns what the lane's accumulators of one slice are multiplied by."""
    if ctx.spec.weights.by_group:  # its fragments are scaled, and `_finish` does the rest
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


def _finish(ctx: Context, places: list[Int32], total: list[Float32]) -> list[Float32]:
    """Does what 4-bit weights leave to the end of an item: a token's scale is the same for every slice."""
    if ctx.spec.scales_late:
        total = [sum_float(value, lanes=4) for value in total]
    if not (ctx.spec.weights.by_group and ctx.spec.input.is_quantized):
        return total
    scales = _token_scales(ctx, places, 0)
    return [value * scale for value, scale in zip(total, 2 * scales, strict=True)]


def _strip(ctx: Context, item: Item, index: Int32) -> fragments.StoredStrip:
    lane_byte = fragments.weight_byte(ctx.spec, ctx.fresh_lane())
    start = ctx.own_weights + index * TILE_SLICE_BYTES

    def address(k: int) -> Int32:
        """Returns the same address either way, but each form spills in the other's case."""
        swizzles_last = ctx.spec.single_token and ctx.spec.weights.bits > 4
        return (start + lane_byte) ^ k if swizzles_last else start + (lane_byte ^ k)

    groups = ctx.groups_of(item, index)
    strip = fragments.load_strip(ctx, address, groups)
    return strip._replace(halves=late_scales.own_scales(ctx, groups)) if ctx.spec.scales_late else strip


def _add_slice(
    ctx: Context,
    strip: fragments.StoredStrip,
    total: list[Float32],
    tokens: Int32,
    index: Int32,
    factors: list[Float32 | float],
) -> list[Float32]:
    spec, dtype = ctx.spec, fragments.mma_dtype(ctx.spec)

    def b_address(part: int, k: int) -> Int32:
        return tokens + index * (spec.input_ratio * SLICE_BYTES) + (part * SLICE_BYTES + k)

    if spec.scales_late:
        return late_scales.add_slice(ctx, strip, total, b_address(0, 0))
    acc = zero_acc(dtype)
    weights = fragments.strip_fragments(ctx, dtype, strip)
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
    start = inputs.input_address(ctx, ctx.place(window, item.work.row(row)), first_slice)
    return start + late_scales.input_byte(ctx) if ctx.spec.scales_late else start + 16 * chunk + byte


def _live_slices(ctx: Context, item: Item) -> Int32 | int:
    """Returns how many slices to multiply. Those past K are zeros, but with group scales they cost much."""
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
        factors = _factors(ctx, places, item, scale_bits, index)
        total = _add_slice(ctx, _strip(ctx, item, index), total, tokens, index, factors)
    cute.arch.sync_warp()
    return _finish(ctx, places, total)


def _refill(ctx: Context, following: loads.Source, index: Int32) -> None:
    cute.arch.sync_warp()
    loads.load_slice(ctx, following, index)


@cute.jit
def multiply_and_refill(ctx: Context, window: Window, item: Item, following: loads.Source) -> list[Float32]:
    """Returns the same as `multiply`, for 4-bit weights. Each slice is replaced once it is in registers."""
    places = [ctx.place(window, item.work.row(row)) for row in ctx.own_rows()]
    tokens = _input_start(ctx, window, item)
    total = [Float32(0.0)] * (2 * len(places))
    for index in cutlass.range(ctx.spec.slices, unroll=1):
        cute.arch.cp_async_wait_group(ctx.spec.slices - 1)
        cute.arch.sync_warp()
        if index < _live_slices(ctx, item):
            strip = fragments.in_registers(_strip(ctx, item, index))
            _refill(ctx, following, index)
            total = _add_slice(ctx, strip, total, tokens, index, [1.0] * len(total))
        else:
            _refill(ctx, following, index)
    return _finish(ctx, places, total)
