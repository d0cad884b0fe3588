"""Specs of the two kernels that run a layer on a few tokens."""

import ctypes
from dataclasses import dataclass
from itertools import accumulate
from typing import ClassVar, NamedTuple

from cute_kernels.specs.base import Address, Int, Long, PortableSpec, ceil_div
from cute_kernels.specs.gemm import SLICE_BYTES, SM_SHARED_BYTES, GemmParams
from cute_kernels.specs.product import ProductSpec
from cute_kernels.specs.quantize import Coding
from cute_kernels.specs.routing import MAX_TOP_K, ChoiceParams, Choices

WARPS = 16
MOST_SLOTS = 256
ITEM_CHANNELS, GROUP_ROWS = 16, 8  # the M and N of a warp's MMA
LONGEST_ROW = 31 * 1024  # bytes of x or of h that a window always holds
SPAN_BYTES = 2 * SLICE_BYTES  # of an input's row, that a warp quantises at once
HINTS, HINT_BYTES = 128, 128  # a line for each, since they are polled


class WeightParams(NamedTuple):
    """Pitches count bytes."""

    base: Address
    expert_pitch: Long
    column_pitch: Int
    half_pitch: Long  # from a tile's first eight rows to its last eight


class Count(NamedTuple):
    """A number that the kernels divide by. As a parameter, its inverse takes no register."""

    value: Int
    inverse: Int  # unsigned: 2**31 over the value, rounded up


def count_of(value: int) -> Count:
    return Count(value, ctypes.c_int32(ceil_div(2**31, value)).value)


class WindowParams(NamedTuple):
    """The rows of the input that are in shared memory together."""

    chunks: Count  # in a row
    spans: Count
    pitch: Int  # bytes
    rows: Int


class StreamParams(NamedTuple):
    gemm: GemmParams
    weights: WeightParams
    choices: ChoiceParams
    window: WindowParams
    hints: Address  # int32s: whether a block of the first kernel has begun its last round


class SumParams(NamedTuple):
    """Pitches count bytes."""

    row_of_slot: Address = 0  # written if the sum is left to the next launch
    near_pitch: Int = 0  # if not 0, a block's weighted rows stay in shared memory
    shared: Address = 0
    shared_pitch: Long = 0
    out: Address = 0
    out_pitch: Int = 0


class SecondParams(NamedTuple):
    stream: StreamParams
    sum: SumParams


class SharedLayout(NamedTuple):
    """Byte offsets into a block's shared memory."""

    weights: int
    sums: int  # an item's for each warp, then two that are carried between rounds
    groups: int
    token_of_row: int
    weight_of_row: int
    row_of_slot: int
    spare: int  # for the grouping, and then the weighted rows
    window: int  # at first, the experts' masks


@dataclass(frozen=True, kw_only=True)
class StreamSpec(PortableSpec, ProductSpec):
    """A block takes half of an SM, so that the next kernel's can wait beside it."""

    threads = 32 * WARPS
    blocks_per_sm = 2

    choices: Choices
    lone: bool = False  # each token has a team of blocks to itself
    roomy: bool = False  # items are larger, and one window still holds all of a lone token's input
    encodes: Coding | None = None  # the input, which arrives in 16 bits

    @property
    def shared_bytes(self) -> int:
        return SM_SHARED_BYTES // self.blocks_per_sm - 1024

    @property
    def slices(self) -> int:
        """Of K, in an item."""
        return 3 if self.roomy else 2

    @property
    def slots(self) -> int:
        return MAX_TOP_K if self.lone else MOST_SLOTS

    @property
    def group_rows(self) -> int:
        """The most in a group."""
        return 1 if self.lone else GROUP_ROWS

    @property
    def one_row(self) -> bool:
        """Whether all groups have the same input."""
        return self.lone and self.gather

    @property
    def slots_are_groups(self) -> bool:
        """One token's experts differ, and without a map all are normally here."""
        return self.lone and self.choices.map_dtype is None

    @property
    def tile_columns(self) -> int:
        return ITEM_CHANNELS // (2 if self.gated else 1)

    @property
    def sums_bytes(self) -> int:
        return 4 * ITEM_CHANNELS * self.group_rows

    @property
    def spare_bytes(self) -> int:
        return 1024 if self.lone else 4096

    @property
    def layout(self) -> SharedLayout:
        weights, tables = WARPS * ITEM_CHANNELS * self.slices * SLICE_BYTES, [4 * self.slots] * 4
        return SharedLayout(
            *accumulate([weights, (WARPS + 2) * self.sums_bytes, *tables, self.spare_bytes], initial=0)
        )

    def window(self, depth: int) -> WindowParams:
        """A row is padded to whole items, and followed by its scales. Eight rows in turn share no bank."""
        item_bytes = self.slices * SLICE_BYTES
        chunks = ceil_div(2 * depth, item_bytes)
        spans = ceil_div(chunks * item_bytes, SPAN_BYTES)
        pitch = 16 * (ceil_div(spans * (SPAN_BYTES + 8 * bool(self.quant)), 16) | 1)
        return WindowParams(
            count_of(chunks), count_of(spans), pitch, (self.shared_bytes - self.layout.window) // pitch
        )


@dataclass(frozen=True, kw_only=True)
class FirstSpec(StreamSpec):
    """Makes h."""

    entry: ClassVar[str] = "cute_kernels.decode.first:decode_first"
    params: ClassVar[type] = StreamParams


@dataclass(frozen=True, kw_only=True)
class SecondSpec(StreamSpec):
    """Multiplies h by w2."""

    entry: ClassVar[str] = "cute_kernels.decode.second:decode_second"
    params: ClassVar[type] = SecondParams

    sums: bool = True  # each token's weighted rows, or else the next launch does
    shared: bool = False

    @property
    def scatters(self) -> bool:
        """A sum with one term is written at once."""
        return self.sums and self.choices.top_k == 1 and not self.shared
