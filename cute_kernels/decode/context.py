"""What the warps of a block have in common, and how its work is cut.

A row tile is up to eight rows of one expert, and a column tile is 16 weight rows. A unit is a row tile times
a column tile, and units are numbered by row tile first. An item is a chunk of a unit's K: a few slices of it.

With `single_token`, the blocks are dealt out to teams, one for each token. Otherwise all of them are one
team. A team counts its tokens, slots and rows from its own first.
"""

from typing import NamedTuple

from cutlass import Float32, Int32, cute

from cute_kernels.matmul.context import Matmul, WorkTile
from cute_kernels.matmul.fragments import GroupPlace
from cute_kernels.primitives.memory import smem_array, smem_base
from cute_kernels.primitives.scalar import Divisor, select
from cute_kernels.primitives.warp import keep_in_register, warp_index
from cute_kernels.specs.decode import TILE_SLICE_BYTES, DecodeParams, DecodeSpec
from cute_kernels.specs.matmul import SLICE_BYTES


class Member(NamedTuple):
    """A block's place in its team."""

    team: Int32
    index: Int32
    blocks: Divisor  # in the team


class Columns(NamedTuple):
    """The output columns among which a block has its units."""

    first: Int32
    end: Int32
    column_tiles: Divisor


class Units(NamedTuple):
    """A range of units, counted from the first of a row tile."""

    row_tile: Int32
    first: Int32
    end: Int32


class Window(NamedTuple):
    """The units whose input rows are in shared memory together."""

    row_tile: Int32
    first_unit: Int32
    items: Int32
    first_row: Int32
    rows: Int32


class Item(NamedTuple):
    work: WorkTile
    chunk: Int32


def pack_row_tile(expert: Int32, first_row: Int32, rows: Int32) -> Int32:
    return (expert << 16) | (first_row << 8) | rows


def find_member(spec: DecodeSpec, params: DecodeParams) -> Member:
    block, grid = cute.arch.block_idx()[0], params.grid
    if not spec.single_token:
        return Member(Int32(0), block, Divisor(*grid.team_blocks))
    in_larger_teams = grid.larger_teams * grid.larger_team_blocks.value
    fields = zip(grid.larger_team_blocks, grid.team_blocks, strict=True)
    blocks = Divisor(*(select(block < in_larger_teams, *pair) for pair in fields))
    # Without the larger teams' extra blocks, a later block has its place among teams of its own size.
    team, index = blocks.divide(select(block < in_larger_teams, block, block - grid.larger_teams))
    return Member(team, index, blocks)


class Context(Matmul):
    spec: DecodeSpec

    def __init__(self, spec: DecodeSpec, params: DecodeParams, member: Member, columns: Columns) -> None:
        self.spec, self.member, self.columns = spec, member, columns
        self.params, self.weights, self.choices, self.window, *_ = params
        top_k = spec.choices.top_k
        self.first_token, self.first_slot = member.team, member.team * top_k
        self.tokens = Int32(1) if spec.single_token else params.choices.route.tokens
        self.slots = Int32(top_k) if spec.single_token else params.matmul.rows
        self.hints = params.hints
        self.thread, self.warp = cute.arch.thread_idx()[0], warp_index()
        self.lane = self.thread & 31
        self.chunks, self.spans = Divisor(*params.window.chunks), Divisor(*params.window.spans)

        self.smem = cute.arch.make_warp_uniform(smem_base())  # or each loop would derive it again
        self.row_tiles = smem_array(self.smem + spec.smem.row_tiles, Int32)
        self.token_of_row = smem_array(self.smem + spec.smem.token_of_row, Int32)
        self.weight_of_row = smem_array(self.smem + spec.smem.weight_of_row, Float32)
        self.row_of_slot = smem_array(self.smem + spec.smem.row_of_slot, Int32)
        self.own_weights = self.smem + self.warp * (spec.slices * TILE_SLICE_BYTES)
        self.own_groups = self.smem + spec.smem.groups + self.warp * (spec.slices * spec.group_bytes)
        # The assembler miscodes a `cp.async` that has both a cache hint and a uniform part in its target.
        row = self.lane >> 3
        self.copy_target = keep_in_register(
            self.own_weights + row * SLICE_BYTES + 16 * ((self.lane & 7) ^ row)
        )

    def groups_of(self, item: Item, index: Int32 | int) -> GroupPlace:
        """Returns where the warp has the group scales of one of its item's slices."""
        return GroupPlace(
            self.own_groups + index * self.spec.group_bytes, item.chunk * self.spec.slices + index
        )

    def own_rows(self) -> list[Int32]:
        """Returns the rows of a row tile whose accumulators the lane has."""
        return [Int32(0)] if self.spec.single_token else [2 * (self.lane & 3) + i for i in range(2)]

    def fresh_lane(self) -> Int32:
        """Returns the lane, found anew where all that derives from it would otherwise be held, and spill."""
        lacks_registers = self.spec.weights.by_group and not self.spec.refills
        return keep_in_register(self.lane) if lacks_registers else self.lane

    def work(self, row_tile: Int32, column_tile: Int32 | int = 0) -> WorkTile:
        entry, column = self.row_tiles[row_tile], self.columns.first + column_tile * self.spec.tile_columns
        return WorkTile(entry >> 16, (entry >> 8) & 0xFF, entry & 0xFF, column)

    def place(self, window: Window, row: Int32) -> Int32:
        """Returns the row of the window that holds a sorted row's input."""
        return Int32(0) if self.spec.has_one_input_row else row - window.first_row

    def unit_work(self, window: Window, unit: Int32) -> WorkTile:
        row_tile, column_tile = self.columns.column_tiles.divide(window.first_unit + unit)
        return self.work(window.row_tile + row_tile, column_tile)

    def locate(self, window: Window, index: Int32) -> Item:
        unit, chunk = self.chunks.divide(index)
        return Item(self.unit_work(window, unit), chunk)
