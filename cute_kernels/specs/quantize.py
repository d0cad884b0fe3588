"""Specs of the quantisation of activations to 8 bits."""

from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

from cute_kernels.specs.base import VECTOR, Address, Int, Long, PortableSpec, ceil_div

BLOCK = 128  # elements that share a block scale, along each axis
CHUNK = 4 * 32 * VECTOR  # columns that a warp has in flight
LARGEST = {"e4m3": 448.0, "int8": 127.0}
SMALLEST_PEAK = 1e-10  # keeps the scale of a zero row, and its inverse, finite

Codes = Literal["e4m3", "int8"]
Scope = Literal["static", "token", "block"]


@dataclass(frozen=True)
class Coding:
    """A value is its code times a scale, which is given, or found for each token or each block."""

    codes: Codes
    scope: Scope

    def scales_in_row(self, columns: int) -> int:
        return ceil_div(columns, BLOCK) if self.scope == "block" else 1


class QuantizeParams(NamedTuple):
    """Pitches count bytes, and strides elements."""

    x: Address = 0
    x_pitch: Long = 0
    rows: Int = 0
    live_rows: Address = 0  # if not 0, an int32: later rows are left out
    columns: Int = 0
    parts: Int = 0  # warps that share a row
    codes: Address = 0  # [rows, columns]
    scales: Address = 0  # read if static, and else written
    scale_row_stride: Long = 0
    scale_block_stride: Long = 0
    row_of_slot: Address = 0  # int32 [rows, copies], -1 for none


@dataclass(frozen=True)
class QuantizeSpec(PortableSpec):
    entry: ClassVar[str] = "cute_kernels.rows.quantize:quantize"
    params: ClassVar[type] = QuantizeParams
    threads = 256
    blocks_per_sm = 4

    dtype: str
    coding: Coding
    copies: int = 0  # if not 0, a row is written to so many sorted rows, and else to its own
