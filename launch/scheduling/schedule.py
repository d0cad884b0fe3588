"""The decisions of a call. Calls with the same schedule launch the same kernels, whatever their size."""

from enum import Enum
from textwrap import indent
from typing import NamedTuple

from cute_kernels.specs.decode import SHORT_ITEM_SLICES
from cute_kernels.specs.formats import SCALE_BLOCK
from cute_kernels.specs.linear import LinearTile
from cute_kernels.specs.tile import Tile

LONGEST_FETCH = 256  # bytes that L2 can be told to read from memory at once


class Combine(Enum):
    """How a token's rows become one."""

    NONE = "left to the next launch"
    SCATTER = "written to the output by GEMM2, since each token has one"
    UNPACK = "written to their places in padded batches by GEMM2"
    REDUCE = "summed by a launch of their own"
    ATOMIC = "added to the output atomically by GEMM2"
    IN_BLOCK = "summed by the block of GEMM2 that made them"

    @property
    def scatters(self) -> bool:
        """Returns whether the tiled GEMM2 sends each row to its token's place."""
        return self in (Combine.SCATTER, Combine.UNPACK, Combine.ATOMIC)


class SortSchedule(NamedTuple):
    routes: bool  # the sort's one block makes the choices too. Otherwise logits take a launch of their own.
    counts_first: bool  # one launch counts the choices, and another places them

    def __str__(self) -> str:
        return (
            "one launch, which also routes"
            if self.routes
            else "two launches"
            if self.counts_first
            else "one launch"
        )


class GemmSchedule(NamedTuple):
    tile: Tile  # its mainloop is not "auto"
    raster_tiles: int  # token tiles that sweep an expert's weights together
    scale_span: int = SCALE_BLOCK  # channels of a tokenwise tile that have one block scale
    converts_output: bool = False  # its epilogue quantises or interleaves h
    tma_store: bool = False
    keep_output_in_l2: bool = False
    fetched_bytes: int = LONGEST_FETCH  # of a weight row, that L2 reads from memory at once
    slices_share_lines: bool = False  # of L2, so that a line is still needed after one slice has read it

    def __str__(self) -> str:
        notes = {
            f"rasters of {self.raster_tiles} token tiles": True,
            f"scales for every {self.scale_span} channels": self.scale_span != SCALE_BLOCK,
            "converts its output": self.converts_output,
            "stores by TMA": self.tma_store,
            "keeps its output in L2": self.keep_output_in_l2,
            f"fetches {self.fetched_bytes} bytes at once": self.fetched_bytes != LONGEST_FETCH,
            "marks no weights evict-first": self.slices_share_lines,
        }
        return ", ".join([str(self.tile), *(note for note, applies in notes.items() if applies)])


class CombineSchedule(NamedTuple):
    method: Combine
    slab_columns: int  # of the output, that are finished before the next are begun

    def __str__(self) -> str:
        return f"{self.method.value}, {self.slab_columns} columns at a time"


class TiledSchedule(NamedTuple):
    sort: SortSchedule
    presorts_input: bool  # x is quantised into sorted rows, so that GEMM1 need not gather it
    gemm1: GemmSchedule
    gemm2: GemmSchedule
    early_experts: int  # that GEMM2 may start on before GEMM1 has ended

    @property
    def routes(self) -> bool:
        return self.sort.routes

    def __str__(self) -> str:
        source = "x is quantised into sorted rows" if self.presorts_input else "gathers x"
        start = f"; starts on {self.early_experts} experts before GEMM1 ends" if self.early_experts else ""
        return f"path: tiled\nsort: {self.sort}\nGEMM1: {self.gemm1}; {source}\nGEMM2: {self.gemm2}{start}"


class ItemSchedule(NamedTuple):
    """How the warps of a decode kernel take their weights."""

    slices: int = SHORT_ITEM_SLICES  # in an item
    refills: bool = False  # each slice is replaced as soon as it is in registers

    def __str__(self) -> str:
        return f"items of {self.slices} slices" + (", refilled one by one" if self.refills else "")


class DecodeSchedule(NamedTuple):
    routes: bool  # they make the choices too. Otherwise logits take a launch of their own.
    teams: int  # of blocks, each with one token, or 0 if all blocks take all tokens
    gemm1: ItemSchedule = ItemSchedule()
    gemm2: ItemSchedule = ItemSchedule()
    converts_h: bool = False  # GEMM1 interleaves h, or quantises it by a static scale
    rows_in_smem: bool = False  # GEMM2 keeps its rows there until it sums them

    def __str__(self) -> str:
        blocks = (
            f"a team of blocks for each of {self.teams} tokens"
            if self.teams
            else "all blocks take all tokens"
        )
        first = str(self.gemm1) + (", converts its output" if self.converts_h else "")
        second = str(self.gemm2) + (", rows stay in shared memory" if self.rows_in_smem else "")
        return f"path: decode, {blocks}\nGEMM1: {first}\nGEMM2: {second}"


class LinearSchedule(NamedTuple):
    """How x is multiplied by a router's weights, and by a shared expert's gate."""

    router: GemmSchedule | LinearTile | None = None  # by the grouped GEMM, or by the kernel for few tokens
    gate: LinearTile | None = None  # of a launch of its own. Otherwise a gate is one more row.
    precedes_decode: bool = False

    def __str__(self) -> str:
        gate = self.gate and f"a launch of its own, with {self.gate}"
        return "".join(
            f"{name}: {how}\n" for name, how in [("logits", self.router), ("shared gate", gate)] if how
        )


class Schedule(NamedTuple):
    """The decisions of a whole layer."""

    experts: TiledSchedule | DecodeSchedule
    combine: CombineSchedule
    strategy: str | None = None  # of the sum over ranks
    linear: LinearSchedule = LinearSchedule()
    shared_layer: "Schedule | None" = None  # of a shared expert that has launches of its own

    def __str__(self) -> str:
        ranks = f"\nsum over ranks: {self.strategy}" if self.strategy else ""
        shared = (
            f"shared expert, in launches of its own:\n{indent(str(self.shared_layer), '  ')}\n"
            if self.shared_layer
            else ""
        )
        return f"{self.linear}{shared}{self.experts}\nrows: {self.combine}{ranks}"


class BatchSchedule(NamedTuple):
    """The decisions for rows that arrive in padded batches."""

    presorts_input: bool  # x is converted into sorted rows
    gemm1: GemmSchedule
    gemm2: GemmSchedule
    combine: CombineSchedule


class StepSchedule(NamedTuple):
    """The decisions of a GEMM that is called alone."""

    gemm: GemmSchedule
    combine: CombineSchedule
