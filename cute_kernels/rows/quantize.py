"""Quantises rows to 8 bits, in a launch of its own or in spare blocks of the sort's."""

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from cute_kernels.numerics.quantize import block_scale, dynamic_scale, encode
from cute_kernels.numerics.vectors import larger, largest_packed, widen
from cute_kernels.primitives.memory import Vector, global_array, load_vector, store_pair, store_word
from cute_kernels.primitives.ptx import keep_parameters
from cute_kernels.primitives.scalar import divide, divide_up
from cute_kernels.primitives.warp import reduce_float, warp_index
from cute_kernels.specs.base import VECTOR
from cute_kernels.specs.quantize import BLOCK, CHUNK, Codes, QuantizeParams, QuantizeSpec

_SPAN = 32 * VECTOR  # a vector for each lane
Targets = list[tuple[Int32, Boolean | bool]]  # rows that codes may go to, and whether they do


def _load_chunk(row: Int64, columns: Int32, chunk: Int32) -> list[Vector]:
    first = chunk * CHUNK + cute.arch.lane_idx() * VECTOR
    return [load_vector(row + Int64(2 * first) + 2 * i, first + i < columns) for i in range(0, CHUNK, _SPAN)]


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


def _targets(spec: QuantizeSpec, p: QuantizeParams, row: Int32) -> Targets:
    slots = global_array(p.row_of_slot, Int32) + row * spec.copies
    return [(target, target >= 0) for target in (slots[i] for i in range(spec.copies))] or [(row, True)]


def _row_scale(spec: QuantizeSpec, p: QuantizeParams, row: Int32) -> Float32 | None:
    if spec.coding.scope == "token":
        return token_scale(spec.dtype, spec.coding.codes, p.x + Int64(row) * p.x_pitch, p.columns)
    return global_array(p.scales, Float32)[0] if spec.coding.scope == "static" else None


def _store_span(
    spec: QuantizeSpec,
    p: QuantizeParams,
    targets: Targets,
    first: Int32,
    words: Vector,
    scale: Float32 | None,
) -> None:
    column, values = first + cute.arch.lane_idx() * VECTOR, widen(spec.dtype, words)
    scale = block_scale(values) if scale is None else scale
    codes, block = encode(spec.coding, values, scale), Int64(divide(column, BLOCK)[0])
    leads = (column & (BLOCK - 1) if spec.coding.scope == "block" else column) == 0
    for row, real in targets:
        wanted = (column < p.columns) & real
        store_pair(p.codes + Int64(row) * Int64(p.columns) + Int64(column), codes, wanted)
        if spec.coding.scope != "static":
            at = Int64(row) * p.scale_row_stride + block * p.scale_block_stride
            store_word(p.scales + 4 * at, scale, wanted & leads)


@cute.jit
def quantize_part(spec: QuantizeSpec, p: QuantizeParams, warp: Int32) -> None:
    """Each warp of the launch has one part of one row."""
    rows, (row, part) = p.rows, divide(warp, p.parts)
    if p.live_rows != 0:
        rows = cutlass.min(rows, global_array(p.live_rows, Int32)[0])
    if row < rows:
        targets, scale = _targets(spec, p, row), _row_scale(spec, p, row)
        for chunk in cutlass.range(part, divide_up(p.columns, CHUNK), p.parts, unroll=1):
            vectors = _load_chunk(p.x + Int64(row) * p.x_pitch, p.columns, chunk)
            for i in cutlass.range_constexpr(len(vectors)):
                if chunk * CHUNK + i * _SPAN < p.columns:
                    _store_span(spec, p, targets, chunk * CHUNK + i * _SPAN, vectors[i], scale)


@cute.kernel
def quantize(spec: cutlass.Constexpr[QuantizeSpec], p: QuantizeParams) -> None:
    keep_parameters(p)
    cute.arch.griddepcontrol_launch_dependents()
    cute.arch.griddepcontrol_wait()
    quantize_part(spec, p, cute.arch.block_idx()[0] * (spec.threads // 32) + warp_index())
