"""Brings a window's rows of the input to shared memory, in the form in which they are multiplied.

An SM's loads return in order, so these start before the weights' do. A span is two slices of one row.
"""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from cute_kernels.decode.context import Context, Window
from cute_kernels.matmul.scales import clamp_block, token_scale_address
from cute_kernels.numerics.interleave import interleave_values
from cute_kernels.numerics.quantize import block_scale, dynamic_scale, e4m3_in_bfloat16, quantize_vector
from cute_kernels.numerics.vectors import max_or_nan, packed_amax, widen
from cute_kernels.primitives import memory
from cute_kernels.primitives.scalar import float_bits
from cute_kernels.primitives.warp import reduce_float
from cute_kernels.rows.quantize import token_scale
from cute_kernels.specs.base import VECTOR
from cute_kernels.specs.formats import ActivationFormat
from cute_kernels.specs.matmul import SLICE_BYTES

_AT_ONCE = 2  # spans that a warp loads together, to quantise them
_WARP_SLICES = 4  # that a warp reads with a vector in each lane
Started = tuple[list[Int32], Float32]  # the first values to quantise, and a static scale


class _Span(NamedTuple):
    row: Int32  # within the window
    first_slice: Int32
    source: Int32  # the input's row
    exists: Boolean


def input_address(ctx: Context, row: Int32, slice_: Int32) -> Int32:
    return ctx.smem + ctx.spec.smem.window + row * ctx.window.pitch + slice_ * SLICE_BYTES


def scale_address(ctx: Context, row: Int32, slice_: Int32 | int) -> Int32:
    return input_address(ctx, row, 2 * ctx.spans.value) + 4 * slice_


def _source(ctx: Context, window: Window, row: Int32) -> Int32:
    if ctx.spec.has_one_input_row:
        return ctx.first_token
    row = window.first_row + cutlass.min(row, window.rows - 1)
    return ctx.token_of_row[row] if ctx.spec.gather else ctx.first_slot + row


def _span(ctx: Context, window: Window, index: Int32) -> _Span:
    row, span = (Int32(0), index) if ctx.spec.has_one_input_row else ctx.spans.divide(index)
    return _Span(row, 2 * span, _source(ctx, window, row), index < window.rows * ctx.spans.value)


def _copy_span(ctx: Context, span: _Span) -> None:
    """Copies a span, with half a warp. Past K it writes zeros, as stale NaNs would survive zero weights."""
    vector = ctx.lane & 15
    target = input_address(ctx, span.row, span.first_slice)
    byte = span.first_slice * SLICE_BYTES + 16 * vector
    source = memory.row_address(ctx.params.x + Int64(byte), span.source, ctx.params.x_pitch)
    memory.cp_async_16(target + 16 * vector, source, byte < 2 * ctx.input_depth)
    if ctx.spec.input.is_quantized and not ctx.spec.converts_input:
        block = Int64(clamp_block(ctx, span.first_slice + vector)) if ctx.spec.input.by_block else 0
        source = token_scale_address(ctx, span.source) + 4 * block * ctx.params.x_scales.block_stride
        memory.cp_async_4(scale_address(ctx, span.row, span.first_slice) + 4 * vector, source, vector < 2)


@cute.jit
def _copy(ctx: Context, window: Window) -> None:
    for index in cutlass.range(ctx.thread >> 4, window.rows * ctx.spans.value, 2 * ctx.spec.warps, unroll=1):
        _copy_span(ctx, _span(ctx, window, index))


@cute.jit
def _find_scales(ctx: Context, target: ActivationFormat, window: Window) -> None:
    """Finds the scale of each row that has been copied in 16 bits, with a warp for each."""
    cute.arch.sync_threads()
    for row in cutlass.range(ctx.warp, window.rows, ctx.spec.warps, unroll=1):
        peak = Float32(0.0)
        for slice_ in cutlass.range(0, 2 * ctx.spans.value, _WARP_SLICES, unroll=4):
            words = memory.load_smem_vector(input_address(ctx, row, slice_) + 16 * ctx.lane)
            peak = max_or_nan(peak, packed_amax(ctx.spec.out_dtype, words))
        scale = dynamic_scale(target.element, reduce_float(max_or_nan, peak))
        memory.store_smem_word(scale_address(ctx, row, 0), float_bits(scale))
    cute.arch.sync_threads()


def _in_final_form(ctx: Context, target: ActivationFormat, row: Int32, words: memory.Vector) -> memory.Vector:
    if target.is_quantized:
        scale = memory.smem_array(scale_address(ctx, row, 0), Float32)[0]
        words = e4m3_in_bfloat16(target, widen(ctx.spec.out_dtype, words), scale)
    return interleave_values(words)


@cute.jit
def _convert_in_place(ctx: Context, target: ActivationFormat, window: Window) -> None:
    """Converts the vectors that the thread has copied. A row has an even number of spans, so warps agree."""
    if cutlass.const_expr(target.is_quantized):
        _find_scales(ctx, target, window)
    for index in cutlass.range(ctx.thread >> 4, window.rows * ctx.spans.value, 2 * ctx.spec.warps, unroll=1):
        span = _span(ctx, window, index)
        place = input_address(ctx, span.row, span.first_slice) + 16 * (ctx.lane & 15)
        memory.store_smem_vector(place, _in_final_form(ctx, target, span.row, memory.load_smem_vector(place)))


def _load_spans(ctx: Context, window: Window, first: Int32) -> list[Int32]:
    words: list[Int32] = []
    for span in (_span(ctx, window, first + i * ctx.spec.warps) for i in range(_AT_ONCE)):
        column = span.first_slice * SLICE_BYTES + ctx.lane * VECTOR
        source = memory.row_address(ctx.params.x + Int64(2 * column), span.source, ctx.params.x_pitch)
        words += memory.load_vector(source, span.exists & (column < 2 * ctx.input_depth))
    return words


@cute.jit
def _quantize_span(
    ctx: Context, target: ActivationFormat, span: _Span, words: list[Int32], scale: Float32
) -> None:
    if span.exists:
        values = widen(ctx.spec.out_dtype, words)
        if cutlass.const_expr(target.scope == "block"):
            scale = block_scale(target.element, values)
        elif cutlass.const_expr(target.scope == "token"):
            scale = memory.smem_array(scale_address(ctx, span.row, 0), Float32)[0]
        codes = quantize_vector(target, values, scale)
        memory.store_smem_words(input_address(ctx, span.row, span.first_slice) + 8 * ctx.lane, codes)
        place = scale_address(ctx, span.row, span.first_slice) + 4 * (ctx.lane >> 4)
        memory.store_smem_word(place, float_bits(scale), ctx.lane & 15 == 0)


@cute.jit
def _quantize(
    ctx: Context, target: ActivationFormat, window: Window, words: list[Int32], scale: Float32
) -> None:
    if cutlass.const_expr(target.scope == "token"):
        for row in cutlass.range(ctx.warp, window.rows, ctx.spec.warps, unroll=1):
            source = memory.row_address(ctx.params.x, _source(ctx, window, row), ctx.params.x_pitch)
            found = token_scale(ctx.spec.out_dtype, target.element, source, 2 * ctx.input_depth)
            memory.store_smem_word(scale_address(ctx, row, 0), float_bits(found))
        cute.arch.sync_threads()
    spans = window.rows * ctx.spans.value
    for first in cutlass.range(ctx.warp, spans, _AT_ONCE * ctx.spec.warps, unroll=1):
        for i in cutlass.range_constexpr(_AT_ONCE):
            _quantize_span(
                ctx, target, _span(ctx, window, first + i * ctx.spec.warps), words[4 * i : 4 * i + 4], scale
            )
        if first + _AT_ONCE * ctx.spec.warps < spans:
            words = _load_spans(ctx, window, first + _AT_ONCE * ctx.spec.warps)


def start(ctx: Context, window: Window) -> Started:
    target = ctx.spec.converts_input
    if target is None or not ctx.spec.packs_input:
        _copy(ctx, window)
        cute.arch.cp_async_commit_group()
        return [], Float32(0.0)
    words, static = _load_spans(ctx, window, ctx.warp), target.scope == "static"
    return words, memory.global_array(ctx.params.x_scales.base, Float32)[0] if static else Float32(0.0)


def finish(ctx: Context, window: Window, started: Started) -> None:
    target = ctx.spec.converts_input
    if target and ctx.spec.packs_input:
        _quantize(ctx, target, window, *started)
    else:
        # GEMM1's weights come later than its input, in a group for each slice or in none.
        cute.arch.cp_async_wait_group(ctx.spec.slices if ctx.spec.refills and ctx.spec.gather else 0)
        if target:
            _convert_in_place(ctx, target, window)
    cute.arch.sync_threads()
