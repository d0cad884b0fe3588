"""Quantises or interleaves rows, in a launch of its own or in spare blocks of the sort's."""

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from cute_kernels.numerics.interleave import interleave_values
from cute_kernels.numerics.quantize import block_scale, dynamic_scale, quantize_vector
from cute_kernels.numerics.vectors import max_or_nan, packed_amax, widen
from cute_kernels.primitives.memory import (
    Vector,
    global_array,
    load_vector,
    store_vector,
    store_word,
    store_words,
)
from cute_kernels.primitives.ptx import keep_parameters
from cute_kernels.primitives.scalar import divide, divide_up
from cute_kernels.primitives.warp import reduce_float, warp_index
from cute_kernels.specs.base import VECTOR
from cute_kernels.specs.formats import SCALE_BLOCK
from cute_kernels.specs.quantize import CHUNK, QuantizeParams, QuantizeSpec

_SPAN = 32 * VECTOR  # a vector for each lane
Destinations = list[tuple[Int32, Boolean | bool]]  # rows that codes may go to, and whether they do


def _load_chunk(row: Int64, columns: Int32, chunk: Int32) -> list[Vector]:
    first = chunk * CHUNK + cute.arch.lane_idx() * VECTOR
    return [load_vector(row + Int64(2 * first) + 2 * i, first + i < columns) for i in range(0, CHUNK, _SPAN)]


@cute.jit
def token_scale(dtype: str, element: str, row: Int64, columns: Int32) -> Float32:
    """Returns the dynamic scale of the row at this address. A whole warp calls this."""
    peak = Float32(0.0)
    for chunk in cutlass.range(divide_up(columns, CHUNK), unroll=1):
        peak = max_or_nan(
            peak,
            packed_amax(dtype, [word for words in _load_chunk(row, columns, chunk) for word in words]),
        )
    return dynamic_scale(element, reduce_float(max_or_nan, peak))


def _destinations(spec: QuantizeSpec, params: QuantizeParams, row: Int32) -> Destinations:
    slots = global_array(params.row_of_slot, Int32) + row * spec.copies
    return [(copy, copy >= 0) for copy in (slots[i] for i in range(spec.copies))] or [(row, True)]


def _row_scale(spec: QuantizeSpec, params: QuantizeParams, row: Int32) -> Float32 | None:
    if spec.target.scope == "token":
        return token_scale(
            spec.dtype, spec.target.element, params.x + Int64(row) * params.x_pitch, params.columns
        )
    return global_array(params.scales, Float32)[0] if spec.target.scope == "static" else None


def _store_interleaved(
    params: QuantizeParams, destinations: Destinations, first: Int32, words: Vector
) -> None:
    column, words = first + cute.arch.lane_idx() * VECTOR, interleave_values(words)
    for row, real in destinations:
        index = Int64(row) * Int64(params.columns) + Int64(column)
        store_vector(params.codes + 2 * index, words, (column < params.columns) & real)


def _store_span(
    spec: QuantizeSpec,
    params: QuantizeParams,
    destinations: Destinations,
    first: Int32,
    words: Vector,
    scale: Float32 | None,
) -> None:
    if not spec.target.is_quantized:
        _store_interleaved(params, destinations, first, words)
        return
    column, values = first + cute.arch.lane_idx() * VECTOR, widen(spec.dtype, words)
    scale = block_scale(spec.target.element, values) if scale is None else scale
    codes, block = quantize_vector(spec.target, values, scale), Int64(divide(column, SCALE_BLOCK)[0])
    leads = (column & (SCALE_BLOCK - 1) if spec.target.scope == "block" else column) == 0
    for row, real in destinations:
        wanted = (column < params.columns) & real
        store_words(params.codes + Int64(row) * Int64(params.columns) + Int64(column), codes, wanted)
        if spec.target.scope != "static":
            index = Int64(row) * params.scale_row_stride + block * params.scale_block_stride
            store_word(params.scales + 4 * index, scale, wanted & leads)


@cute.jit
def quantize_part(spec: QuantizeSpec, params: QuantizeParams, warp: Int32) -> None:
    """Quantises one part of one row. `warp` counts all the warps of the launch that do so."""
    rows, (row, part) = params.rows, divide(warp, params.parts)
    if params.live_rows != 0:
        rows = cutlass.min(rows, global_array(params.live_rows, Int32)[0])
    is_live = row < rows
    if cutlass.const_expr(spec.is_sparse):
        is_live &= global_array(params.row_of_slot, Int32)[cutlass.min(row, params.rows - 1)] >= 0
    if is_live:
        destinations, scale = _destinations(spec, params, row), _row_scale(spec, params, row)
        for chunk in cutlass.range(part, divide_up(params.columns, CHUNK), params.parts, unroll=1):
            vectors = _load_chunk(params.x + Int64(row) * params.x_pitch, params.columns, chunk)
            for i in cutlass.range_constexpr(len(vectors)):
                if chunk * CHUNK + i * _SPAN < params.columns:
                    _store_span(spec, params, destinations, chunk * CHUNK + i * _SPAN, vectors[i], scale)


@cute.kernel
def quantize(spec: cutlass.Constexpr[QuantizeSpec], params: QuantizeParams) -> None:
    keep_parameters(params)
    cute.arch.griddepcontrol_launch_dependents()
    cute.arch.griddepcontrol_wait()
    quantize_part(spec, params, cute.arch.block_idx()[0] * (spec.threads // 32) + warp_index())
