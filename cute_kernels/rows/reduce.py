"""Sums each token's expert rows in fp32, in the order of its choices."""

import cutlass
from cutlass import Int32, Int64, cute

from cute_kernels.numerics.vectors import sum_in_order
from cute_kernels.primitives.memory import Vector, load_vector, load_word_from_l2, store_vector
from cute_kernels.primitives.ptx import keep_parameters
from cute_kernels.primitives.scalar import divide
from cute_kernels.specs.base import VECTOR
from cute_kernels.specs.rows import ReduceParams, ReduceSpec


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
    index = cute.arch.block_idx()[0] * spec.threads + cute.arch.thread_idx()[0]
    token, vector = divide(index, divide(params.columns, VECTOR)[0])
    slots = params.row_of_slot + 4 * Int64(cutlass.min(token, params.tokens - 1) * spec.top_k)
    rows = [load_word_from_l2(slots + 4 * choice) for choice in range(spec.top_k)]
    cute.arch.griddepcontrol_wait()
    if token < params.tokens:
        byte = Int64(2 * VECTOR * vector)
        total = _sum_rows(spec, params, Int64(token), rows, byte)
        store_vector(params.out + Int64(token) * params.out_pitch + byte, total)
