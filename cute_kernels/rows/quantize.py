"""Quantises rows to 8 bits, in a launch of its own or in spare blocks of the sort's."""

import cutlass
from cutlass import Float32, Int32, Int64, cute

from cute_kernels.numerics.quantize import block_scale, dynamic_scale, encode
from cute_kernels.numerics.vectors import larger, largest_packed, widen
from cute_kernels.primitives.memory import Vector, global_array, load_vector, store_pair
from cute_kernels.primitives.ptx import keep_parameters
from cute_kernels.primitives.scalar import divide, divide_up
from cute_kernels.primitives.warp import reduce_float, warp_index
from cute_kernels.specs.base import VECTOR
from cute_kernels.specs.quantize import BLOCK, CHUNK, Codes, QuantizeParams, QuantizeSpec

_SPAN = 32 * VECTOR  # a vector for each lane


def _load_chunk(row: Int64, columns: Int32, chunk: Int32) -> list[Vector]:
    first = chunk * CHUNK + cute.arch.lane_idx() * VECTOR
    return [load_vector(row + Int64(2 * first) + 2 * i, first + i < columns) for i in range(0, CHUNK, _SPAN)]


def _scales_of(p: QuantizeParams, row: Int32) -> cute.Pointer:
    return global_array(p.scales, Float32) + Int64(row) * p.scale_row_stride


@cute.jit
def token_scale(dtype: str, codes: Codes, row: Int64, columns: Int32) -> Float32:
    """Called by a whole warp, with the address of the row."""
    peak = Float32(0.0)
    for chunk in cutlass.range(divide_up(columns, CHUNK), unroll=1):
        peak = larger(
            peak,
            largest_packed(dtype, [word for words in _load_chunk(row, columns, chunk) for word in words]),
        )
    return dynamic_scale(codes, reduce_float(larger, peak))


@cute.jit
def _row_scale(spec: QuantizeSpec, p: QuantizeParams, row: Int32, part: Int32) -> Float32:
    scale = Float32(0.0)
    if cutlass.const_expr(spec.coding.scope == "static"):
        scale = global_array(p.scales, Float32)[0]
    elif cutlass.const_expr(spec.coding.scope == "token"):
        scale = token_scale(spec.dtype, spec.coding.codes, p.x + Int64(row) * p.x_pitch, p.columns)
        if (part == 0) & (cute.arch.lane_idx() == 0):
            _scales_of(p, row)[0] = scale
    return scale


@cute.jit
def _store_span(
    spec: QuantizeSpec, p: QuantizeParams, row: Int32, first: Int32, words: Vector, scale: Float32
) -> None:
    column, values = first + cute.arch.lane_idx() * VECTOR, widen(spec.dtype, words)
    if cutlass.const_expr(spec.coding.scope == "block"):
        scale = block_scale(values)
        if (column & (BLOCK - 1) == 0) & (column < p.columns):
            _scales_of(p, row)[Int64(divide(column, BLOCK)[0]) * p.scale_block_stride] = scale
    target = p.codes + Int64(row) * Int64(p.columns) + Int64(column)
    store_pair(target, encode(spec.coding, values, scale), column < p.columns)


@cute.jit
def quantize_rows(spec: QuantizeSpec, p: QuantizeParams, first_warp: Int32, warps: Int32) -> None:
    rows = p.rows
    if p.live_rows != 0:
        rows = cutlass.min(rows, cutlass.max(0, global_array(p.live_rows, Int32)[0]))
    for item in cutlass.range(first_warp, rows * p.parts, warps, unroll=1):
        row, part = divide(item, p.parts)
        scale = _row_scale(spec, p, row, part)
        for chunk in cutlass.range(part, divide_up(p.columns, CHUNK), p.parts, unroll=1):
            vectors = _load_chunk(p.x + Int64(row) * p.x_pitch, p.columns, chunk)
            for i in cutlass.range_constexpr(len(vectors)):
                if chunk * CHUNK + i * _SPAN < p.columns:
                    _store_span(spec, p, row, chunk * CHUNK + i * _SPAN, vectors[i], scale)


@cute.kernel
def quantize(spec: cutlass.Constexpr[QuantizeSpec], p: QuantizeParams) -> None:
    keep_parameters(p)
    cute.arch.griddepcontrol_launch_dependents()
    warps = spec.threads // 32
    cute.arch.griddepcontrol_wait()
    quantize_rows(spec, p, cute.arch.block_idx()[0] * warps + warp_index(), cute.arch.grid_dim()[0] * warps)
