"""Specs of the kernels that stream rows. Pitches count bytes, and strides elements."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from cute_kernels.specs.base import Address, Int, Long, PortableSpec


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
class ReduceSpec(PortableSpec):
    """Sums each token's rows. A thread takes one vector. With a `top_k` of 0 it only starts the sums."""

    entry: ClassVar[str] = "cute_kernels.rows.reduce:reduce"
    params: ClassVar[type] = ReduceParams

    dtype: str
    top_k: int
    shared: bool


class CopyParams(NamedTuple):
    source: Address
    source_row_stride: Long
    source_column_stride: Long
    target: Address
    target_row_stride: Long
    target_column_stride: Long
    columns: Int


@dataclass(frozen=True)
class CopySpec(PortableSpec):
    """Copies 16-bit elements between any two layouts, a block for each row."""

    entry: ClassVar[str] = "cute_kernels.rows.copy:copy"
    params: ClassVar[type] = CopyParams
