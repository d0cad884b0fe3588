"""Writes a normalised row as FP8 or NVFP4, with its scales."""

import cutlass
from cutlass import Float32, Int32, Int64, Uint8, cute

from cute_kernels.comm.context import Context
from cute_kernels.numerics.quantize import block_scale, dynamic_scale, encode, nvfp4
from cute_kernels.numerics.vectors import Floats, larger, largest_magnitude
from cute_kernels.primitives.memory import global_array, store_pair, store_word
from cute_kernels.primitives.scalar import divide, divide_up
from cute_kernels.primitives.warp import reduce_float
from cute_kernels.specs.base import VECTOR
from cute_kernels.specs.quantize import BLOCK, Coding, Scope


def store_fp8(c: Context, token: Int32, values: Floats, scale: Float32, scope: Scope = "static") -> None:
    words = encode(Coding("e4m3", scope), values, scale)
    store_pair(c.p.quant + Int64(token) * Int64(c.p.columns) + Int64(8 * c.vector), words, c.inside)


def store_fp8_token(c: Context, token: Int32, values: Floats, row_peak: Float32) -> None:
    scale = dynamic_scale("e4m3", row_peak)
    store_fp8(c, token, values, scale, "token")
    store_word(c.p.scales + 4 * Int64(token), scale, c.vector == 0)


def store_fp8_block(c: Context, token: Int32, values: Floats) -> None:
    scale = block_scale(values)
    store_fp8(c, token, values, scale, "block")
    block, within = divide(c.vector, BLOCK // VECTOR)
    at = Int64(token) * Int64(divide_up(c.p.columns, BLOCK)) + Int64(block)
    store_word(c.p.scales + 4 * at, scale, c.inside & (within == 0))


def _swizzled(row: Int32, block: Int32, quads: Int32) -> Int64:
    """Scales lie in tiles of 128 rows by 4 blocks, which tensor cores load whole."""
    tile = Int64(row >> 7) * Int64(quads) + Int64(block >> 2)
    return tile * 512 + Int64((row & 31) * 16 + ((row >> 5) & 3) * 4 + (block & 3))


@cute.jit
def store_nvfp4(c: Context, token: Int32, values: Floats, global_scale: Float32, swizzled: bool) -> None:
    p, block = c.p, c.vector >> 1
    codes, scale = nvfp4(values, reduce_float(larger, largest_magnitude(values), lanes=2), global_scale)
    if c.inside:
        global_array(p.quant, Int32)[Int64(token) * Int64(p.columns >> 3) + Int64(c.vector)] = codes
    if cutlass.const_expr(swizzled):
        quads = divide_up(p.columns, 64)
        at, wanted = _swizzled(token, block, quads), block < 4 * quads
    else:
        at, wanted = Int64(token) * Int64(p.columns >> 4) + Int64(block), c.inside
    if wanted & (c.vector & 1 == 0):
        global_array(p.scales, Uint8)[at] = Uint8(scale)


@cute.jit
def zero_padding_rows(c: Context) -> None:
    """Of the swizzled scales, whose last tiles a GEMM reads whole."""
    p, quads = c.p, divide_up(c.p.columns, 64)
    last_tiles = global_array(p.scales + _swizzled(p.tokens & -128, Int32(0), quads), Int32)
    first = c.block * c.spec.threads + c.thread
    row = ((first >> 2) & 31) + 32 * (first & 3)  # of all its words, since a cluster spans whole tiles
    if (p.tokens & 127 != 0) & (row >= p.tokens & 127):
        for word in cutlass.range(first, 128 * quads, c.blocks * c.spec.threads, unroll=1):
            last_tiles[word] = Int32(0)
