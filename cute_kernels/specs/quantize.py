"""Specs of the kernel that quantises activations to 8 bits, interleaves them for 4-bit weights, or both."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from cute_kernels.specs.base import VECTOR, WARP, Accesses, Address, Int, Long, SimpleSpec
from cute_kernels.specs.formats import ActivationFormat

CHUNK = 4 * WARP * VECTOR  # columns that a warp has in flight


class QuantizeParams(NamedTuple):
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
class QuantizeSpec(SimpleSpec):
    entry: ClassVar[str] = "cute_kernels.rows.quantize:quantize"
    params: ClassVar[type] = QuantizeParams
    threads = 256
    blocks_per_sm = 4

    dtype: str
    target: ActivationFormat
    copies: int = 0  # if not 0, a row is written to so many sorted rows, and else to its own
    is_sparse: bool = False  # with one copy: most rows have no sorted row, and those are not even read

    def accesses(self, params: QuantizeParams, maps: Sequence[Any]) -> Accesses:
        return Accesses([params.codes, params.scales] if self.target.has_dynamic_scales else [params.codes])


class LargestScaleParams(NamedTuple):
    scales: Address  # fp32 [experts]
    experts: Int
    out: Address


@dataclass(frozen=True)
class LargestScaleSpec(SimpleSpec):
    entry: ClassVar[str] = "cute_kernels.rows.largest:largest_scale"
    params: ClassVar[type] = LargestScaleParams
    threads = WARP

    def accesses(self, params: LargestScaleParams, maps: Sequence[Any]) -> Accesses:
        return Accesses([params.out])
