"""Specs of the kernels that stream rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from cute_kernels.specs.base import VECTOR, WARP, Accesses, Address, Int, Long, SimpleSpec

SPAN_COLUMNS = VECTOR * WARP  # that one warp sums


class ReduceParams(NamedTuple):
    rows: Address  # [slots, columns], weighted already
    row_of_slot: Address
    shared: Address
    shared_pitch: Long
    out: Address
    out_pitch: Long
    columns: Int
    tokens: Int


@dataclass(frozen=True)
class ReduceSpec(SimpleSpec):
    """Sums each token's rows, with a warp for each span of a token's columns.

    With a `top_k` of 0 it writes only `shared` or zeros, for an atomic GEMM to add to.
    """

    entry: ClassVar[str] = "cute_kernels.rows.reduce:reduce"
    params: ClassVar[type] = ReduceParams

    dtype: str
    top_k: int
    shared: bool  # a shared expert's output is added

    def accesses(self, params: ReduceParams, maps: Sequence[Any]) -> Accesses:
        return Accesses([params.out], before_wait=[params.row_of_slot] if self.top_k else [])


class CopyParams(NamedTuple):
    source: Address
    source_row_stride: Long
    source_column_stride: Long
    target: Address
    target_row_stride: Long
    target_column_stride: Long
    columns: Int


@dataclass(frozen=True)
class CopySpec(SimpleSpec):
    """Copies 16-bit elements between any two layouts, a block for each row."""

    entry: ClassVar[str] = "cute_kernels.rows.copy:copy"
    params: ClassVar[type] = CopyParams

    def accesses(self, params: CopyParams, maps: Sequence[Any]) -> Accesses:
        return Accesses([params.target])
