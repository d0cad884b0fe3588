"""Numbers the tiles of a grouped GEMM, from the experts' offsets alone.

An expert's rows are split evenly into as few token tiles as hold them. Work is numbered by expert,
then by raster of token tiles, then by column tile, then by token tile, so that blocks running at
the same time share their operands through L2. An atomic GEMM does all this for one slab of columns
at a time, so that the output stays in L2.

Block b starts with tile b. Given a counter, it then claims the next that is free, so tiles that share
operands also start together. In fixed turns they drift apart, by more than the microseconds that L2 holds.
"""

from itertools import pairwise

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from cute_kernels.matmul.context import WorkTile
from cute_kernels.primitives.invariant import Invariant
from cute_kernels.primitives.memory import atomic_increment_if, load_word_from_l2, smem_array
from cute_kernels.primitives.scalar import divide, divide_up, select
from cute_kernels.primitives.warp import count_lanes, exclusive_prefix_sum
from cute_kernels.specs.base import WARP
from cute_kernels.specs.gemm.spec import GemmParams, GemmSpec


class TileScheduler(Invariant):
    """One warp uses it, and keeps a table of the experts in shared memory."""

    def __init__(self, spec: GemmSpec, params: GemmParams, address: Int32) -> None:
        self.spec = spec
        self.matmul, self.params = params.matmul, params.scheduler
        self.lane_experts = spec.expert_capacity // WARP
        self.first_rows = smem_array(address, Int32)
        self.first_tiles = self.first_rows + (spec.expert_capacity + 1)
        self.column_tiles = divide_up(self.matmul.columns, spec.tile_columns)

    def _first_row(self, expert: Int32) -> Int32:
        if self.spec.logits:
            return select(expert > 0, self.matmul.rows, 0)
        return load_word_from_l2(
            self.matmul.order.offsets + 4 * Int64(cutlass.min(expert, self.matmul.experts))
        )

    def fill_table(self) -> None:
        """Reads the offsets, and clamps them so that no values can make the kernel leave its buffers."""
        matmul, first = self.matmul, cute.arch.lane_idx() * self.lane_experts
        experts = [first + i for i in range(self.lane_experts + 1)]
        offsets = [self._first_row(e) for e in experts]
        offsets = [cutlass.max(0, cutlass.min(offset, matmul.rows)) for offset in offsets]
        most_rows = self.spec.tile.tokens
        tiles = [divide_up(cutlass.max(0, end - start), most_rows) for start, end in pairwise(offsets)]
        tile = exclusive_prefix_sum(sum(tiles))
        # A lane's last entry is also the next lane's first, and both write the same values.
        for expert, offset, count in zip(experts, offsets, [*tiles, 0], strict=True):
            self.first_rows[expert] = offset
            self.first_tiles[expert] = tile
            tile += count
        cute.arch.sync_warp()

    def total_tiles(self) -> Int32:
        return self.first_tiles[self.spec.expert_capacity] * self.column_tiles

    def served_rows(self) -> Int32:
        """Returns how many rows belong to an expert. Those of skipped choices follow them."""
        return self.first_rows[self.spec.expert_capacity]

    def _expert_of(self, tile: Int32) -> Int32:
        """Returns the last expert that starts at or before a token tile, by two 32-way searches."""
        lane, share = cute.arch.lane_idx(), self.lane_experts
        first = (count_lanes(self.first_tiles[lane * share] <= tile) - 1) * share
        return first + count_lanes(self.first_tiles[first + cutlass.min(lane, share)] <= tile) - 1

    def claim(self, previous: Int32, wanted: Boolean) -> Int32:
        """Returns a ticket in lane 0 if `wanted`, and else `previous`. Only its first use waits for it."""
        return atomic_increment_if(self.params.counter, wanted & (cute.arch.lane_idx() == 0), previous)

    def _slab_of(self, index: Int32) -> tuple[Int32 | int, Int32, Int32]:
        """Returns the first column tile of a tile's slab, how many it has, and the tile's index in it."""
        if not self.spec.atomic:
            return 0, self.column_tiles, index
        size = self.params.slab_tiles
        slab, within = divide(index, self.first_tiles[self.spec.expert_capacity] * size)
        return slab * size, cutlass.min(size, self.column_tiles - slab * size), within

    def locate(self, index: Int32) -> tuple[WorkTile, Boolean]:
        """Returns the tile with this number, and whether no other tile needs its weights."""
        first_column_tile, column_tiles, index = self._slab_of(index)
        expert = self._expert_of(divide(index, column_tiles)[0])
        first_tile, first_row = self.first_tiles[expert], self.first_rows[expert]
        tiles = self.first_tiles[expert + 1] - first_tile
        rows = self.first_rows[expert + 1] - first_row

        height = self.params.raster_tiles
        raster, within = divide(index - first_tile * column_tiles, height * column_tiles)
        column_tile, tile = divide(within, cutlass.min(height, tiles - raster * height))
        tile += raster * height

        step = self.spec.orientation.token_step
        steps, longer_tiles = divide(divide_up(rows, step), tiles)
        start = step * (tile * steps + cutlass.min(tile, longer_tiles))
        width = cutlass.min(step * (steps + Int32(tile < longer_tiles)), rows - start)
        uniform = cute.arch.make_warp_uniform
        fields = expert, first_row + start, width, (first_column_tile + column_tile) * self.spec.tile_columns
        return WorkTile(*map(uniform, fields)), uniform(tiles) == 1
