"""Multiplies one tile with `mma.sync`, on any architecture.

A warp takes the rows of A that it would have in a WGMMA, and so ends with the same accumulators in the same
registers. It holds its fragments of a slice of A, and passes B by them in strips of 16 rows.
"""

import itertools
from collections.abc import Iterator

import cutlass
from cutlass import Float32, Int32, cute

from cute_kernels.gemm.context import Context
from cute_kernels.gemm.orientations import orientation_of
from cute_kernels.matmul import fragments
from cute_kernels.primitives import tma
from cute_kernels.primitives.invariant import Invariant
from cute_kernels.primitives.memory import Vector
from cute_kernels.primitives.mma import mma_sync
from cute_kernels.primitives.pipeline import PipelineState, warp_arrive
from cute_kernels.primitives.scalar import fma
from cute_kernels.primitives.warp import warp_index
from cute_kernels.specs.matmul import SLICE_BYTES
from cute_kernels.specs.tile import MMA_ROWS

_OCTET, _STRIP = 8, 16  # rows: the N and the M of one MMA
AFragments = dict[int, list[Vector]]  # the warp's strips of A, by their column of `acc`


class _Mainloop(Invariant):
    def __init__(self, ctx: Context, warpgroup: Int32, octets: int) -> None:
        """Multiplies so many of the two octets in each strip of B."""
        lane = cute.arch.lane_idx()
        self.ctx, self.spec, self.octets = ctx, ctx.spec, octets
        self.orientation = orientation_of(ctx)
        self.warpgroup = warpgroup if ctx.spec.tile.warpgroups_per_tile > 1 else Int32(0)
        self.first_row = self.warpgroup * (self.orientation.a_tiles * MMA_ROWS) + (warp_index() & 3) * _STRIP
        self.a_byte = fragments.weight_byte(ctx.spec, lane)
        row, chunk, byte = fragments.input_place(ctx.spec, lane)
        self.b_byte = row * SLICE_BYTES + 16 * (chunk ^ row) + byte

    def _load_a(self, a_slice: Int32, row: Int32, groups: fragments.GroupPlace) -> list[Vector]:
        def address_of(k: int) -> Int32:
            return a_slice + row * self.spec.slice_bytes + (self.a_byte ^ k)

        return list(fragments.a_fragments(self.ctx, fragments.mma_dtype(self.spec), address_of, groups))

    def _load_b(self, b_slice: Int32, row: int) -> Iterator[Vector]:
        def address_of(index: int, k: int) -> Int32:
            return b_slice + (index * self.orientation.b_rows + row) * SLICE_BYTES + (self.b_byte ^ k)

        return (fragments.b_fragment(self.spec, words) for words in fragments.b_words(self.spec, address_of))

    def _add_strip(
        self, acc: cute.Tensor, a: AFragments, b_slice: Int32, first: int, stage: Int32, index: int
    ) -> None:
        """Adds the product with the strip of B that starts at row `first`."""
        scaled, width = self.spec.weights.by_block, self.orientation.b_rows
        places = {m: [(m * width + first) // 2 + i for i in range(4 * self.octets)] for m in a}
        partial_accs = {
            m: [self.ctx.product_dtype(0) if scaled else acc[place] for place in places[m]] for m in a
        }
        octets = [self._load_b(b_slice, first + _OCTET * octet) for octet in range(self.octets)]
        for k, b in enumerate(zip(*octets, strict=True)):
            for (m, partial), octet in itertools.product(partial_accs.items(), range(self.octets)):
                own = slice(4 * octet, 4 * octet + 4)
                partial[own] = mma_sync(fragments.mma_dtype(self.spec), a[m][k], b[octet], partial[own])
        strip = range(first, first + _STRIP)
        factors = self.orientation.factors(stage, index, self.warpgroup, [*a], strip) if scaled else []
        for n, (m, partial) in enumerate(partial_accs.items()):
            for i, place in enumerate(places[m]):
                acc[place] = fma(Float32(partial[i]), factors[n][i], acc[place]) if scaled else partial[i]

    def _load_strips(
        self, a_slice: Int32, stage: Int32, step: Int32, index: int, a_tiles: range
    ) -> AFragments:
        rows = {m: self.first_row + m * MMA_ROWS for m in a_tiles}
        return {
            m: self._load_a(a_slice, row, self.ctx.groups_of(stage, step, index, row))
            for m, row in rows.items()
        }

    @cute.jit
    def _add_slice(
        self, acc: cute.Tensor, b_rows: Int32, stage: Int32, step: Int32, index: int, a_tiles: range
    ) -> None:
        a_slice, b_slice = self.orientation.operand_slices(stage, index)
        a = self._load_strips(a_slice, stage, step, index, a_tiles)
        self._add_strip(acc, a, b_slice, 0, stage, index)
        for first in cutlass.range_constexpr(_STRIP, self.orientation.b_rows, _STRIP):
            if first < b_rows:
                self._add_strip(acc, a, b_slice, first, stage, index)

    def add_stage(self, acc: cute.Tensor, tokens: Int32, stage: Int32, step: Int32) -> None:
        b_rows, a_tiles = self.orientation.live_b_rows(tokens), self.orientation.a_tiles
        # Half an SM lacks the registers for two strips of quantised weights, widened or beside their scales.
        # So does a whole one, for whole slices of 4-bit weights.
        is_long = self.spec.weights.bits == 4 and self.spec.slice_bytes == SLICE_BYTES
        together = 1 if is_long or (self.spec.weights.scales and self.spec.blocks_per_sm > 1) else a_tiles
        for index, first in itertools.product(range(self.spec.slices), range(0, a_tiles, together)):
            self._add_slice(acc, b_rows, stage, step, index, range(first, first + together))


@cute.jit
def _add_stages(
    ctx: Context, warpgroup: Int32, acc: cute.Tensor, rows: Int32, state: PipelineState, octets: int
) -> None:
    mainloop = _Mainloop(ctx, warpgroup, octets)
    for step in cutlass.range(ctx.steps, unroll=1):
        ctx.pipeline.consumer_wait(state)
        mainloop.add_stage(acc, rows, state.stage, step)
        tma.fence_async_proxy()  # or TMA could refill the stage while `ldmatrix` is still reading it
        warp_arrive(ctx.pipeline.empty(state))
        state = ctx.pipeline.next(state)


@cute.jit
def run(ctx: Context, warpgroup: Int32, acc: cute.Tensor, rows: Int32, state: PipelineState) -> None:
    """Fills `acc`. Reads of shared memory limit the narrowest tile, so it has a second loop for 8 tokens."""
    # After a `fill`, sm100 would keep the accumulators in pairs, and copy them in and out of every MMA.
    for i in cutlass.range_constexpr(cute.size(acc)):
        acc[i] = acc.element_type(0)
    if cutlass.const_expr(ctx.spec.tile.tokens > _STRIP):  # noqa: SIM114
        _add_stages(ctx, warpgroup, acc, rows, state, 2)
    elif rows > _OCTET:
        _add_stages(ctx, warpgroup, acc, rows, state, 2)
    else:
        _add_stages(ctx, warpgroup, acc, rows, state, 1)
    ctx.release_tensor_cores(warpgroup)
