"""Numbers the tiles of a grouped GEMM, from the experts' offsets alone.

An expert's rows are split evenly into as few token tiles as hold them. Work is numbered by expert,
then by band of token tiles, then by block of columns, then by token tile, so that blocks running at
the same time share their operands through L2. A GEMM that adds does all this for one slab of columns
at a time, so that the sums stay in L2.

Block b starts with work b. Given a counter, it then claims the next that is free, so tiles that share
operands also start together. In fixed turns they drift apart, by more than the microseconds that L2 holds.
"""

from itertools import pairwise

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from cute_kernels.gemm.product import Work
from cute_kernels.primitives.invariant import Invariant
from cute_kernels.primitives.memory import count_up, load_word_from_l2, shared_array
from cute_kernels.primitives.scalar import divide, divide_up
from cute_kernels.primitives.warp import count_lanes, sum_of_lower_lanes
from cute_kernels.specs.gemm import GemmParams, GemmSpec


class Scheduler(Invariant):
    """Used by one warp, which keeps a table of the experts in shared memory."""

    def __init__(self, spec: GemmSpec, p: GemmParams, address: Int32) -> None:
        self.spec, self.p = spec, p
        self.lane_experts = spec.expert_capacity // 32
        self.first_rows = shared_array(address, Int32)
        self.first_tiles = self.first_rows + (spec.expert_capacity + 1)
        self.column_blocks = divide_up(p.columns, spec.tile_columns)

    def fill_table(self) -> None:
        """Offsets are clamped, so that no values make it leave its buffers."""
        p, first = self.p, cute.arch.lane_idx() * self.lane_experts
        experts = [first + i for i in range(self.lane_experts + 1)]
        offsets = [load_word_from_l2(p.offsets + 4 * Int64(cutlass.min(e, p.experts))) for e in experts]
        offsets = [cutlass.max(0, cutlass.min(offset, p.rows)) for offset in offsets]
        most_rows = self.spec.tile.tokens
        tiles = [divide_up(cutlass.max(0, end - start), most_rows) for start, end in pairwise(offsets)]
        tile = sum_of_lower_lanes(sum(tiles))
        # A lane's last entry is also the next lane's first, and both write the same values.
        for expert, offset, count in zip(experts, offsets, [*tiles, 0], strict=True):
            self.first_rows[expert] = offset
            self.first_tiles[expert] = tile
            tile += count
        cute.arch.sync_warp()

    def total_work(self) -> Int32:
        return self.first_tiles[self.spec.expert_capacity] * self.column_blocks

    def served_rows(self) -> Int32:
        return self.first_rows[self.spec.expert_capacity]

    def _expert_of(self, tile: Int32) -> Int32:
        """The last expert that starts at or before a token tile, by two 32-way searches."""
        lane, share = cute.arch.lane_idx(), self.lane_experts
        first = (count_lanes(self.first_tiles[lane * share] <= tile) - 1) * share
        return first + count_lanes(self.first_tiles[first + cutlass.min(lane, share)] <= tile) - 1

    def claim(self, previous: Int32, wanted: Boolean) -> Int32:
        """A ticket in lane 0 if `wanted`, and else `previous`. Nothing waits for it until it is used."""
        return count_up(self.p.counter, wanted & (cute.arch.lane_idx() == 0), previous)

    def _slab_of(self, work: Int32) -> tuple[Int32 | int, Int32, Int32]:
        """Its first block of columns, its number of them, and the work's place in it."""
        if not self.spec.adds:
            return 0, self.column_blocks, work
        size = self.p.slab_blocks
        slab, within = divide(work, self.first_tiles[self.spec.expert_capacity] * size)
        return slab * size, cutlass.min(size, self.column_blocks - slab * size), within

    def locate(self, work: Int32) -> tuple[Work, Boolean]:
        """Also says whether no other tile needs its weights."""
        first_block, blocks, work = self._slab_of(work)
        expert = self._expert_of(divide(work, blocks)[0])
        first_tile, first_row = self.first_tiles[expert], self.first_rows[expert]
        tiles = self.first_tiles[expert + 1] - first_tile
        rows = self.first_rows[expert + 1] - first_row

        band, within = divide(work - first_tile * blocks, self.p.band * blocks)
        column_block, tile = divide(within, cutlass.min(self.p.band, tiles - band * self.p.band))
        tile += band * self.p.band

        step = self.spec.token_step
        steps, longer_tiles = divide(divide_up(rows, step), tiles)
        start = step * (tile * steps + cutlass.min(tile, longer_tiles))
        width = cutlass.min(step * (steps + Int32(tile < longer_tiles)), rows - start)
        uniform = cute.arch.make_warp_uniform
        fields = expert, first_row + start, width, (first_block + column_block) * self.spec.tile_columns
        return Work(*map(uniform, fields)), uniform(tiles) == 1
