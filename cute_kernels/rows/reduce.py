"""Sums each token's expert rows in fp32, in the order of its choices."""

import cutlass
from cutlass import Int32, Int64, cute

from cute_kernels.numerics.vectors import sum_in_order
from cute_kernels.primitives.memory import Vector, load_vector, load_word_from_l2, store_vector
from cute_kernels.primitives.ptx import keep_parameters
from cute_kernels.primitives.scalar import divide, divide_up
from cute_kernels.primitives.warp import warp_index
from cute_kernels.specs.base import VECTOR, WARP
from cute_kernels.specs.rows import SPAN_COLUMNS, ReduceParams, ReduceSpec


def _load_rows(spec: ReduceSpec, params: ReduceParams, token: Int32) -> list[Int32]:
    """Returns the token's rows to every lane. Each lane loads one: a load past L1 for each is far slower."""
    if not spec.top_k:
        return []
    slot = token * spec.top_k + cutlass.min(cute.arch.lane_idx(), spec.top_k - 1)
    row = load_word_from_l2(params.row_of_slot + 4 * Int64(slot))
    return [cute.arch.shuffle_sync(row, choice) for choice in range(spec.top_k)]


def _sum_rows(spec: ReduceSpec, params: ReduceParams, token: Int64, rows: list[Int32], byte: Int64) -> Vector:
    pitch = Int64(2 * params.columns)
    terms = [load_vector(params.rows + Int64(row) * pitch + byte, row >= 0) for row in rows]
    if spec.shared:
        terms.append(load_vector(params.shared + token * params.shared_pitch + byte))
    return sum_in_order(spec.dtype, terms) if terms else [Int32(0)] * 4


@cute.kernel
def reduce(spec: cutlass.Constexpr[ReduceSpec], params: ReduceParams) -> None:
    keep_parameters(params)
    cute.arch.griddepcontrol_launch_dependents()
    warp = cute.arch.block_idx()[0] * (spec.threads // WARP) + warp_index()
    token, span = divide(warp, divide_up(params.columns, SPAN_COLUMNS))
    column = span * SPAN_COLUMNS + cute.arch.lane_idx() * VECTOR
    rows = _load_rows(spec, params, cutlass.min(token, params.tokens - 1))
    cute.arch.griddepcontrol_wait()
    if (token < params.tokens) & (column < params.columns):
        byte = Int64(2 * column)
        total = _sum_rows(spec, params, Int64(token), rows, byte)
        store_vector(params.out + Int64(token) * params.out_pitch + byte, total)
