"""Sums each token's expert rows in fp32, in the order of its choices."""

import cutlass
from cutlass import Int32, Int64, cute

from cute_kernels.numerics.vectors import sum_in_order
from cute_kernels.primitives.memory import Vector, load_vector, load_word_from_l2, store_vector
from cute_kernels.primitives.ptx import keep_parameters
from cute_kernels.primitives.scalar import divide
from cute_kernels.specs.base import VECTOR
from cute_kernels.specs.rows import ReduceParams, ReduceSpec


def _sum_rows(spec: ReduceSpec, p: ReduceParams, token: Int64, rows: list[Int32], byte: Int64) -> Vector:
    pitch = Int64(2 * p.columns)
    terms = [load_vector(p.rows + Int64(row) * pitch + byte, row >= 0) for row in rows]
    if spec.shared:
        terms.append(load_vector(p.shared + token * p.shared_pitch + byte))
    return sum_in_order(spec.dtype, terms) if terms else [Int32(0)] * 4


@cute.kernel
def reduce(spec: cutlass.Constexpr[ReduceSpec], p: ReduceParams) -> None:
    """Follows the GEMM that writes `rows`, which starts only once `row_of_slot` is final."""
    keep_parameters(p)
    cute.arch.griddepcontrol_launch_dependents()
    index = cute.arch.block_idx()[0] * spec.threads + cute.arch.thread_idx()[0]
    token, vector = divide(index, divide(p.columns, VECTOR)[0])
    slots = p.row_of_slot + 4 * Int64(cutlass.min(token, p.tokens - 1) * spec.top_k)
    rows = [load_word_from_l2(slots + 4 * choice) for choice in range(spec.top_k)]
    cute.arch.griddepcontrol_wait()
    if token < p.tokens:
        byte = Int64(2 * VECTOR * vector)
        total = _sum_rows(spec, p, Int64(token), rows, byte)
        store_vector(p.out + Int64(token) * p.out_pitch + byte, total)
