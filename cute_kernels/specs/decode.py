"""Specs of the two kernels that run a layer on a few tokens. `decode/context.py` explains their words."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, ClassVar, NamedTuple

from cute_kernels.specs.base import WARP, Accesses, Address, Int, Long, SimpleSpec, ceil_div, smem_budget
from cute_kernels.specs.formats import ActivationFormat, WeightFormat
from cute_kernels.specs.matmul import SLICE_BYTES, MatmulParams, MatmulSpec
from cute_kernels.specs.routing import MAX_TOP_K, ChoiceParams, Choices

WARPS = 16
REFILLING_WARPS = 8  # which hold a whole slice in registers. With 12 or 16, they spill.
MAX_SLOTS = 256
TILE_CHANNELS = 16  # the M of a warp's MMA
TILE_ROWS = 8  # its N
SHORT_ITEM_SLICES, LONG_ITEM_SLICES = 2, 3
TILE_SLICE_BYTES = TILE_CHANNELS * SLICE_BYTES
SPAN_BYTES = 2 * SLICE_BYTES  # of an input's row, that a warp quantises at once
REFILLING_UNITS = 4 * REFILLING_WARPS  # the most in a block: eight lanes finish each
_SMEM_STEP = 128  # bytes in which shared memory is handed out
HINTS, HINT_BYTES = 128, 128  # a cache line for each, since they are polled


class WeightParams(NamedTuple):
    base: Address
    expert_pitch: Long
    column_pitch: Int
    half_pitch: Long  # from a column tile's first eight rows to its last eight
    shared_base: Address = 0  # as in `SharedExpertParams`


class FastDivisor(NamedTuple):
    """A number that the kernels divide by. As a parameter, its inverse takes no register."""

    value: Int
    inverse: Int  # unsigned: 2**31 over the value, rounded up


def fast_divisor(value: int) -> FastDivisor:
    return FastDivisor(value, ctypes.c_int32(ceil_div(2**31, value)).value)


class WindowParams(NamedTuple):
    """The rows of the input that are in shared memory together."""

    chunks: FastDivisor  # in a row
    spans: FastDivisor
    pitch: Int
    rows: Int


class GridParams(NamedTuple):
    """How the blocks are dealt out to teams. Where that leaves a remainder, the first teams have one more."""

    team_blocks: FastDivisor
    larger_teams: Int
    larger_team_blocks: FastDivisor


def grid_params(blocks: int, teams: int) -> GridParams:
    each, remainder = divmod(blocks, teams)
    return GridParams(fast_divisor(each), remainder, fast_divisor(each + 1))


class DecodeParams(NamedTuple):
    matmul: MatmulParams
    weights: WeightParams
    choices: ChoiceParams
    window: WindowParams
    grid: GridParams
    column_tiles: FastDivisor  # of the whole matrix
    hints: Address  # int32s: whether a block of GEMM1 has begun its last round


class CombineParams(NamedTuple):
    """How GEMM2 sums each token's weighted rows."""

    row_of_slot: Address = 0  # written if the sum is left to the next launch
    smem_pitch: Int = 0  # if not 0, a block's weighted rows stay in shared memory
    shared: Address = 0  # the shared expert's output
    shared_pitch: Long = 0
    out: Address = 0
    out_pitch: Int = 0


class DecodeGemm2Params(NamedTuple):
    decode: DecodeParams
    combine: CombineParams


class SmemLayout(NamedTuple):
    """Byte offsets into a block's shared memory."""

    weights: int
    groups: int  # group scales and zero points
    acc: int  # an item's accumulators for each warp, then two sets that are carried between rounds
    row_tiles: int
    token_of_row: int
    weight_of_row: int
    row_of_slot: int
    spare: int  # for the grouping, and then the weighted rows
    window: int  # at first, the experts' masks


def longest_row(weights: WeightFormat) -> int:
    """Returns the bytes of x or of h that a window always holds. Group scales take some of its room."""
    return (16 if weights.by_group else 30) * 1024


def window_format(weights: WeightFormat, given: ActivationFormat) -> ActivationFormat:
    """Returns the form in which a window holds an input, to be multiplied.

    `mma.sync` has no native FP8, and 4-bit weights are decoded faster to bf16, which holds every FP8 code.
    """
    return replace(given, element="bfloat16") if weights.by_group and given.is_quantized else given


def spare_bytes(single_token: bool) -> int:
    """Returns the shared memory that serves the grouping, and then holds GEMM2's weighted rows."""
    return 1024 if single_token else 4096


@dataclass(frozen=True, kw_only=True)
class DecodeLayout(SimpleSpec, MatmulSpec):
    """Lays out a block, which takes half of an SM, so that the next kernel's can wait beside it."""

    blocks_per_sm = 2
    keeps_most_smem = True

    single_token: bool = False  # each token has a team of blocks to itself
    # Each slice of an item is waited for by itself and replaced at once, and no barrier divides the items.
    # That is only for a team's 4-bit weights, and if one window holds all of the input.
    refills: bool = False
    slices: int = SHORT_ITEM_SLICES  # in an item. It is long only if one window holds all of the input.

    @property
    def warps(self) -> int:
        return REFILLING_WARPS if self.refills else WARPS

    @property
    def threads(self) -> int:  # type: ignore[override]
        return WARP * self.warps

    @property
    def smem_bytes(self) -> int:
        """Returns a little over half of an SM's for GEMM1, and as much less for GEMM2.

        Two blocks of GEMM1 then never share an SM, even if another kernel holds some SMs as they start. That
        leaves every SM room for just one of GEMM2's. An SM with two of either would finish last by far.
        """
        return smem_budget(self.blocks_per_sm) + (_SMEM_STEP if self.gather else -_SMEM_STEP)

    @property
    def slots(self) -> int:
        return MAX_TOP_K if self.single_token else MAX_SLOTS

    @property
    def tile_rows(self) -> int:
        """Returns the most rows in a row tile."""
        return 1 if self.single_token else TILE_ROWS

    @property
    def tile_columns(self) -> int:
        return TILE_CHANNELS // (2 if self.gated else 1)

    @property
    def acc_bytes(self) -> int:
        return 4 * TILE_CHANNELS * self.tile_rows

    @cached_property
    def smem(self) -> SmemLayout:
        weights = self.warps * self.slices * TILE_SLICE_BYTES
        tables = [4 * self.slots] * 4
        groups = self.warps * self.slices * self.group_bytes
        acc = 0 if self.refills else (self.warps + 2) * self.acc_bytes  # see `holds`
        sizes = [weights, groups, acc, *tables, spare_bytes(self.single_token)]
        return SmemLayout(*accumulate(sizes, initial=0))

    def window(self, depth: int) -> WindowParams:
        """Returns the window for weights whose rows have `depth` 16-bit words.

        A row of the input is padded to whole items, and followed by its scales. The pitch is an odd multiple
        of the bytes that one load takes from a row, so that the rows which are read together share no bank.
        """
        item_bytes = self.slices * SLICE_BYTES
        chunks = ceil_div(2 * depth, item_bytes)
        spans = ceil_div(chunks * item_bytes * self.input_ratio, SPAN_BYTES)
        scale_bytes = 2 * 4 if self.input.is_quantized else 0  # of a span
        step = 32 if self.reorders_input else 16
        pitch = step * (ceil_div(spans * (SPAN_BYTES + scale_bytes), step) | 1)
        rows = (self.smem_bytes - self.smem.window) // pitch
        return WindowParams(fast_divisor(chunks), fast_divisor(spans), pitch, rows)

    def holds(self, depth: int, rows: int, units: int) -> bool:
        """Returns whether one window holds so many rows, with room for all that a block's units keep."""
        window = self.window(depth)
        if not self.refills:
            return rows <= window.rows
        kept = units * min(window.chunks.value, self.warps) * self.acc_bytes  # at the end of the memory
        return units <= REFILLING_UNITS and self.smem.window + rows * window.pitch + kept <= self.smem_bytes


@dataclass(frozen=True, kw_only=True)
class DecodeSpec(DecodeLayout):
    choices: Choices
    converts_input: ActivationFormat | None = None  # which then arrives in 16 bits, and in its natural order

    @property
    def has_one_window(self) -> bool:
        """Returns whether one window is known to hold all of the input."""
        return self.refills or self.slices == LONG_ITEM_SLICES

    @property
    def scales_late(self) -> bool:
        """Returns whether MXFP4's scales are applied to the sums of its groups, and not to its weights."""
        is_mxfp4 = self.weights.bits == 4 and self.weights.has_ue8m0_scales
        return self.refills and is_mxfp4 and self.input.element == "bfloat16"

    @property
    def packs_input(self) -> bool:
        """Returns whether the input is quantised to 8 bits, in registers, on its way to the window."""
        return self.converts_input is not None and self.input.bits == 8

    @property
    def has_one_input_row(self) -> bool:
        """Returns whether all row tiles have the same input: the one token's x."""
        return self.single_token and self.gather

    @property
    def slots_are_row_tiles(self) -> bool:
        """Returns whether grouping is skipped: one token's experts differ, and with no map all are here."""
        return self.single_token and self.choices.map_dtype is None


@dataclass(frozen=True, kw_only=True)
class DecodeGemm1Spec(DecodeSpec):
    """Routes the tokens, and multiplies them by w13 to make h."""

    entry: ClassVar[str] = "cute_kernels.decode.gemm1:decode_gemm1"
    params: ClassVar[type] = DecodeParams

    def accesses(self, params: DecodeParams, maps: Sequence[Any]) -> Accesses:
        route, counts = params.choices.route, params.choices.expert_load
        reports = [route.ids, route.weights] if self.choices.rule else []
        return Accesses([params.matmul.out, counts, *reports], releases_after_wait=True)


@dataclass(frozen=True, kw_only=True)
class DecodeGemm2Spec(DecodeSpec):
    """Routes the tokens again, and multiplies h by w2."""

    entry: ClassVar[str] = "cute_kernels.decode.gemm2:decode_gemm2"
    params: ClassVar[type] = DecodeGemm2Params

    combines: bool = True  # it sums each token's weighted rows, or else the next launch does
    shared: bool = False

    @property
    def scatters(self) -> bool:
        """Returns whether a token's sum has one term, which is then written straight to the output."""
        return self.combines and self.choices.top_k == 1 and not self.shared

    def accesses(self, params: DecodeGemm2Params, maps: Sequence[Any]) -> Accesses:
        (matmul, weights, choices, *_), combine = params
        route = choices.route
        routing = [route.logits, route.bias] if self.choices.rule else [route.ids, route.weights]
        early = [*routing, choices.expert_map, choices.live_tokens, choices.padding, choices.gates]
        early += [weights.base, matmul.weight_scales.base, matmul.zero_points.base]
        early += [weights.shared_base, *matmul.shared_expert]
        return Accesses([matmul.out, combine.out, combine.row_of_slot], [*early, combine.row_of_slot])
