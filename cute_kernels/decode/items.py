"""A warp copies an item's weights to its part of shared memory, as swizzled slices, and multiplies them."""

import cutlass
from cutlass import Float32, Int32, Int64, Uint32, cute

from cute_kernels.decode import rows
from cute_kernels.decode.context import Context, Item, Window
from cute_kernels.gemm import product
from cute_kernels.primitives import memory, mma
from cute_kernels.primitives.scalar import multiply_add
from cute_kernels.specs.base import VECTOR
from cute_kernels.specs.decode import ITEM_CHANNELS
from cute_kernels.specs.gemm import SLICE_BYTES

_TILE_SLICE_BYTES = ITEM_CHANNELS * SLICE_BYTES


def _copy(c: Context, item: Item) -> None:
    """Eight lanes copy a row of a slice. A block's last columns may fill only half of a tile."""
    w, work, byte = c.weights, item.work, item.chunk * c.spec.slices * SLICE_BYTES + 16 * (c.lane & 7)
    start = w.base + Int64(Uint32(work.expert)) * w.expert_pitch + Int64(Uint32(byte))
    first = memory.row_address(start, work.first_column + (c.lane >> 3), w.column_pitch)
    left = 2 * c.p.depth - byte
    for half, exists in enumerate([True, c.spec.gated or work.first_column + VECTOR < c.columns.end]):
        for row in (0, 4):
            source = first + half * w.half_pitch + row * Int64(w.column_pitch)
            target = (c.copy_target ^ (16 * row)) + (VECTOR * half + row) * SLICE_BYTES
            for i in range(c.spec.slices):
                wanted = (left > i * SLICE_BYTES) & exists
                memory.stage_once(target + i * _TILE_SLICE_BYTES, source + i * SLICE_BYTES, wanted)


def _load_scale(c: Context, item: Item) -> Int32:
    """Lane 2s + h has the block scale of half h in slice s. Other scales go to their row's quad."""
    if not c.spec.quant:
        return Int32(0)
    half, column = c.lane & 1, 0 if c.spec.block_scaled else c.lane >> 2
    index = product.weight_scale_index(c, item.work, column if c.spec.gated else column + VECTOR * half, half)
    if c.spec.block_scaled:
        block = product.scale_block(c, item.chunk * c.spec.slices + ((c.lane >> 1) & 3))
        index += block * c.p.scale_block_stride
    return product.load_weight_scale(c, index)


@cute.jit
def load(c: Context, window: Window, index: Int32) -> Int32:
    """Starts the loads, if there is such an item. Returns the bits of one of its scales."""
    scale_bits = Int32(0)
    if index < window.items:
        item = c.locate(window, index)
        _copy(c, item)
        scale_bits = _load_scale(c, item)
    return scale_bits


def _factors(
    c: Context, places: list[Int32], item: Item, scale_bits: Int32, index: Int32
) -> list[Float32 | float]:
    if not c.spec.quant:
        return [1.0] * (2 * len(places))
    scale, slice_ = product.weight_scale_value(c, scale_bits), item.chunk * c.spec.slices + index
    first = 2 * index if c.spec.block_scaled else c.lane & ~3
    tokens = [memory.shared_array(rows.scales_of(c, row, slice_), Float32)[0] for row in places]
    halves = [cute.arch.shuffle_sync(scale, first + half) for half in range(2)]
    return [half * token for half in halves for token in tokens]


def _add_slice(
    c: Context, total: list[Float32], tokens: Int32, index: Int32, factors: list[Float32 | float]
) -> list[Float32]:
    dtype = c.spec.quant.codes if c.spec.quant else c.spec.dtype
    weights = (c.lane & 15) * SLICE_BYTES + 16 * ((c.lane >> 4) ^ (c.lane & 7))
    start = c.own_weights + index * _TILE_SLICE_BYTES
    sums = mma.zero_sums(dtype)
    for byte in range(0, SLICE_BYTES, 2 * mma.MMA_BYTES):
        b = mma.load_fragments(tokens + index * SLICE_BYTES + byte)
        for i in range(2):
            k = byte + i * mma.MMA_BYTES  # both addresses are the same, but each spills in the other case
            a = mma.load_fragments((start + weights) ^ k if c.spec.lone else start + (weights ^ k))
            sums = mma.multiply(dtype, a, b[2 * i : 2 * i + 2], sums)
    own = sums[:: 4 // len(total)]
    return [multiply_add(Float32(s), f, t) for s, f, t in zip(own, factors, total, strict=True)]


@cute.jit
def multiply(c: Context, window: Window, item: Item, scale_bits: Int32) -> list[Float32]:
    """The lane's part of the item's product, with its scales: by half, and then by its own tokens."""
    places = [c.place(window, item.work.row(token)) for token in c.own_tokens()]
    place = c.place(window, item.work.row(c.lane & 7))
    tokens = rows.codes_of(c, place, item.chunk * c.spec.slices) + 16 * (c.lane >> 3)
    total = [Float32(0.0)] * (2 * len(places))
    together = 1 if cutlass.const_expr(c.spec.quant is not None or c.spec.slices > 2) else 2  # or it spills
    memory.wait_until_staged()
    cute.arch.sync_warp()
    for index in cutlass.range(c.spec.slices, unroll=together):
        total = _add_slice(c, total, tokens, index, _factors(c, places, item, scale_bits, index))
    cute.arch.sync_warp()
    return total
