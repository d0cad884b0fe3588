"""Brings a window's rows of the input to shared memory, in the form in which they are multiplied.

An SM's loads return in order, so these start before the weights' do. A span is two slices of one row.
"""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from cute_kernels.decode.context import Context, Window
from cute_kernels.gemm import product
from cute_kernels.numerics.quantize import block_scale, encode
from cute_kernels.numerics.vectors import widen
from cute_kernels.primitives import memory
from cute_kernels.primitives.scalar import float_bits
from cute_kernels.rows.quantize import token_scale
from cute_kernels.specs.base import VECTOR
from cute_kernels.specs.decode import WARPS
from cute_kernels.specs.gemm import SLICE_BYTES
from cute_kernels.specs.quantize import Coding

_AT_ONCE = 2  # spans that a warp loads together, to quantise them
Started = tuple[list[Int32], Float32]  # the first values to quantise, and a static scale


class _Span(NamedTuple):
    row: Int32  # within the window
    first_slice: Int32
    source: Int32  # the input's row
    exists: Boolean


def codes_of(c: Context, row: Int32, slice_: Int32) -> Int32:
    return c.shared + c.spec.layout.window + row * c.window.pitch + slice_ * SLICE_BYTES


def scales_of(c: Context, row: Int32, slice_: Int32 | int) -> Int32:
    return codes_of(c, row, 2 * c.spans.value) + 4 * slice_


def _source(c: Context, window: Window, row: Int32) -> Int32:
    if c.spec.one_row:
        return c.first_token
    row = window.first_row + cutlass.min(row, window.rows - 1)
    return c.token_of_row[row] if c.spec.gather else c.first_slot + row


def _span(c: Context, window: Window, index: Int32) -> _Span:
    row, span = (Int32(0), index) if c.spec.one_row else c.spans.divide(index)
    return _Span(row, 2 * span, _source(c, window, row), index < window.rows * c.spans.value)


def _copy_span(c: Context, span: _Span) -> None:
    """By half a warp. Past K the weights are zero, but stale NaNs would survive that."""
    vector, target = c.lane & 15, codes_of(c, span.row, span.first_slice)
    byte = span.first_slice * SLICE_BYTES + 16 * vector
    source = memory.row_address(c.p.x + Int64(byte), span.source, c.p.x_pitch)
    memory.stage_vector(target + 16 * vector, source, byte < 2 * c.p.depth)
    if c.spec.quant:
        block = Int64(product.scale_block(c, span.first_slice + vector)) if c.spec.block_scaled else 0
        source = product.token_scale_address(c, span.source) + 4 * block * c.p.x_scale_block_stride
        memory.stage_word(scales_of(c, span.row, span.first_slice) + 4 * vector, source, vector < 2)


@cute.jit
def _copy(c: Context, window: Window) -> None:
    for index in cutlass.range(c.thread >> 4, window.rows * c.spans.value, 2 * WARPS, unroll=1):
        _copy_span(c, _span(c, window, index))


def _load_spans(c: Context, window: Window, first: Int32) -> list[Int32]:
    words: list[Int32] = []
    for span in (_span(c, window, first + i * WARPS) for i in range(_AT_ONCE)):
        column = span.first_slice * SLICE_BYTES + c.lane * VECTOR
        source = memory.row_address(c.p.x + Int64(2 * column), span.source, c.p.x_pitch)
        words += memory.load_vector(source, span.exists & (column < 2 * c.p.depth))
    return words


@cute.jit
def _encode_span(c: Context, coding: Coding, span: _Span, words: list[Int32], scale: Float32) -> None:
    if span.exists:
        values = widen(c.spec.dtype, words)
        if cutlass.const_expr(coding.scope == "block"):
            scale = block_scale(values)
        elif cutlass.const_expr(coding.scope == "token"):
            scale = memory.shared_array(scales_of(c, span.row, 0), Float32)[0]
        codes = encode(coding, values, scale)
        memory.store_shared_pair(codes_of(c, span.row, span.first_slice) + 8 * c.lane, codes)
        place = scales_of(c, span.row, span.first_slice) + 4 * (c.lane >> 4)
        memory.store_shared_word(place, float_bits(scale), c.lane & 15 == 0)


@cute.jit
def _encode(c: Context, coding: Coding, window: Window, words: list[Int32], scale: Float32) -> None:
    if cutlass.const_expr(coding.scope == "token"):
        for row in cutlass.range(c.warp, window.rows, WARPS, unroll=1):
            source = memory.row_address(c.p.x, _source(c, window, row), c.p.x_pitch)
            found = token_scale(c.spec.dtype, coding.codes, source, 2 * c.p.depth)
            memory.store_shared_word(scales_of(c, row, 0), float_bits(found))
        cute.arch.sync_threads()
    spans = window.rows * c.spans.value
    for first in cutlass.range(c.warp, spans, _AT_ONCE * WARPS, unroll=1):
        for i in cutlass.range_constexpr(_AT_ONCE):
            _encode_span(c, coding, _span(c, window, first + i * WARPS), words[4 * i : 4 * i + 4], scale)
        if first + _AT_ONCE * WARPS < spans:
            words = _load_spans(c, window, first + _AT_ONCE * WARPS)


def start(c: Context, window: Window) -> Started:
    if c.spec.encodes is None:
        _copy(c, window)
        cute.arch.cp_async_commit_group()
        return [], Float32(0.0)
    words, static = _load_spans(c, window, c.warp), c.spec.encodes.scope == "static"
    return words, memory.global_array(c.p.x_scales, Float32)[0] if static else Float32(0.0)


def finish(c: Context, window: Window, started: Started) -> None:
    if c.spec.encodes is None:
        cute.arch.cp_async_wait_group(0)  # the weights' copies are in no group yet, if they came later
    else:
        _encode(c, c.spec.encodes, window, *started)
    cute.arch.sync_threads()
