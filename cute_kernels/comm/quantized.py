"""Writes a normalised row as FP8 or NVFP4, with its scales."""

import cutlass
from cutlass import Float32, Int32, Int64, Uint8, cute

from cute_kernels.comm.context import Context
from cute_kernels.numerics.quantize import block_scale, dynamic_scale, nvfp4, quantize_vector
from cute_kernels.numerics.vectors import Floats, amax, max_or_nan
from cute_kernels.primitives.memory import global_array, store_word, store_words
from cute_kernels.primitives.scalar import divide, divide_up
from cute_kernels.primitives.warp import reduce_float
from cute_kernels.specs.base import VECTOR
from cute_kernels.specs.formats import SCALE_BLOCK, ActivationFormat, Scope


def store_fp8(ctx: Context, token: Int32, values: Floats, scale: Float32, scope: Scope = "static") -> None:
    words = quantize_vector(ActivationFormat("e4m3", scope), values, scale)
    store_words(
        ctx.params.quant + Int64(token) * Int64(ctx.params.columns) + Int64(8 * ctx.vector), words, ctx.inside
    )


def store_fp8_token(ctx: Context, token: Int32, values: Floats, row_peak: Float32) -> None:
    scale = dynamic_scale("e4m3", row_peak)
    store_fp8(ctx, token, values, scale, "token")
    store_word(ctx.params.scales + 4 * Int64(token), scale, ctx.vector == 0)


def store_fp8_block(ctx: Context, token: Int32, values: Floats) -> None:
    scale = block_scale("e4m3", values)
    store_fp8(ctx, token, values, scale, "block")
    block, within = divide(ctx.vector, SCALE_BLOCK // VECTOR)
    index = Int64(token) * Int64(divide_up(ctx.params.columns, SCALE_BLOCK)) + Int64(block)
    store_word(ctx.params.scales + 4 * index, scale, ctx.inside & (within == 0))


def _swizzled(row: Int32, block: Int32, quads: Int32) -> Int64:
    """Returns a scale's offset. Scales lie in tiles of 128 rows by 4 blocks, which are loaded whole."""
    tile = Int64(row >> 7) * Int64(quads) + Int64(block >> 2)
    return tile * 512 + Int64((row & 31) * 16 + ((row >> 5) & 3) * 4 + (block & 3))


@cute.jit
def store_nvfp4(ctx: Context, token: Int32, values: Floats, global_scale: Float32, swizzled: bool) -> None:
    params, block = ctx.params, ctx.vector >> 1
    codes, scale = nvfp4(values, reduce_float(max_or_nan, amax(values), lanes=2), global_scale)
    if ctx.inside:
        global_array(params.quant, Int32)[Int64(token) * Int64(params.columns >> 3) + Int64(ctx.vector)] = (
            codes
        )
    if cutlass.const_expr(swizzled):
        quads = divide_up(params.columns, 64)
        index, wanted = _swizzled(token, block, quads), block < 4 * quads
    else:
        index, wanted = Int64(token) * Int64(params.columns >> 4) + Int64(block), ctx.inside
    if wanted & (ctx.vector & 1 == 0):
        global_array(params.scales, Uint8)[index] = Uint8(scale)


@cute.jit
def zero_padding_rows(ctx: Context) -> None:
    """Clears the swizzled scales past the last token, since a GEMM reads their last tiles whole."""
    params, quads = ctx.params, divide_up(ctx.params.columns, 64)
    last_tiles = global_array(params.scales + _swizzled(params.tokens & -128, Int32(0), quads), Int32)
    first = ctx.block * ctx.spec.threads + ctx.thread
    row = ((first >> 2) & 31) + 32 * (first & 3)  # of all its words, since a cluster spans whole tiles
    if (params.tokens & 127 != 0) & (row >= params.tokens & 127):
        for word in cutlass.range(first, 128 * quads, ctx.blocks * ctx.spec.threads, unroll=1):
            last_tiles[word] = Int32(0)
