"""What the warps of a block have in common, and how its work is cut.

A group is up to eight rows of one expert, and a tile is 16 weight rows. A unit is a group times a tile,
and units are numbered by group and then by tile. An item is a chunk of a unit's K: a few slices of it.

A team is a row of the grid. It takes all tokens or, if they are `lone`, one, and counts its tokens, slots
and rows from its own first.
"""

from typing import NamedTuple

from cutlass import Float32, Int32, Int64, cute

from cute_kernels.gemm.product import Product, Work
from cute_kernels.primitives.memory import shared_array, shared_base
from cute_kernels.primitives.scalar import Divisor
from cute_kernels.primitives.warp import pinned, warp_index
from cute_kernels.specs.decode import HINT_BYTES, HINTS, ITEM_CHANNELS, StreamParams, StreamSpec
from cute_kernels.specs.gemm import SLICE_BYTES


class Columns(NamedTuple):
    """Of the output, among which a block has its units."""

    first: Int32
    end: Int32
    tiles: Divisor


class Units(NamedTuple):
    """Counted from a group's first."""

    group: Int32
    first: Int32
    end: Int32


class Window(NamedTuple):
    """Units whose rows are in shared memory together."""

    group: Int32
    first_unit: Int32
    items: Int32
    first_row: Int32
    rows: Int32


class Item(NamedTuple):
    work: Work
    chunk: Int32


def group_entry(expert: Int32, first_row: Int32, rows: Int32) -> Int32:
    return (expert << 16) | (first_row << 8) | rows


class Context(Product):
    spec: StreamSpec

    def __init__(self, spec: StreamSpec, p: StreamParams, columns: Columns) -> None:
        self.spec, self.columns = spec, columns
        self.p, self.weights, self.choices, self.window = p.gemm, p.weights, p.choices, p.window
        top_k, team = spec.choices.top_k, cute.arch.block_idx()[1] if spec.lone else Int32(0)
        self.first_token, self.first_slot = team, team * top_k
        self.tokens = Int32(1) if spec.lone else p.choices.route.tokens
        self.slots = Int32(top_k) if spec.lone else p.gemm.rows
        block = team * cute.arch.grid_dim()[0] + cute.arch.block_idx()[0]
        self.hint = p.hints + HINT_BYTES * Int64(block & (HINTS - 1))
        self.thread, self.warp = cute.arch.thread_idx()[0], warp_index()
        self.lane = self.thread & 31
        self.chunks, self.spans = Divisor(*p.window.chunks), Divisor(*p.window.spans)

        self.shared = cute.arch.make_warp_uniform(shared_base())  # or each loop would derive it again
        self.groups = shared_array(self.shared + spec.layout.groups, Int32)
        self.token_of_row = shared_array(self.shared + spec.layout.token_of_row, Int32)
        self.weight_of_row = shared_array(self.shared + spec.layout.weight_of_row, Float32)
        self.row_of_slot = shared_array(self.shared + spec.layout.row_of_slot, Int32)
        self.own_weights = self.shared + self.warp * (spec.slices * ITEM_CHANNELS * SLICE_BYTES)
        # The assembler miscodes a `cp.async` that has both a cache hint and a uniform part in its target.
        row = self.lane >> 3
        self.copy_target = pinned(self.own_weights + row * SLICE_BYTES + 16 * ((self.lane & 7) ^ row))

    def own_tokens(self) -> list[Int32]:
        """Of a group, those whose sums the lane has."""
        return [Int32(0)] if self.spec.lone else [2 * (self.lane & 3) + i for i in range(2)]

    def work(self, group: Int32, tile: Int32 | int = 0) -> Work:
        entry, column = self.groups[group], self.columns.first + tile * self.spec.tile_columns
        return Work(entry >> 16, (entry >> 8) & 0xFF, entry & 0xFF, column)

    def place(self, window: Window, row: Int32) -> Int32:
        """Of a row's input."""
        return Int32(0) if self.spec.one_row else row - window.first_row

    def locate(self, window: Window, index: Int32) -> Item:
        unit, chunk = self.chunks.divide(index)
        group, tile = self.columns.tiles.divide(window.first_unit + unit)
        return Item(self.work(window.group + group, tile), chunk)
