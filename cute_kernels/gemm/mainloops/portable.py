"""One tile's product by `mma.sync`, on any architecture.

A warp takes the rows that it would have in a WGMMA, and so ends with the same sums in the same registers.
It holds its rows of a slice, and passes the other operand by them, 16 rows at a time.
"""

import itertools
from collections.abc import Iterator

import cutlass
from cutlass import Float32, Int32, cute

from cute_kernels.gemm import scales
from cute_kernels.gemm.context import Context
from cute_kernels.primitives import mma, tma
from cute_kernels.primitives.invariant import Invariant
from cute_kernels.primitives.memory import Vector
from cute_kernels.primitives.pipeline import Position, arrive
from cute_kernels.primitives.scalar import multiply_add
from cute_kernels.primitives.warp import warp_index
from cute_kernels.specs.gemm import SLICE_BYTES
from cute_kernels.specs.tile import MMA_ROWS

_OCTET, _STRIP = 8, 16
Held = dict[int, list[Vector]]  # the warp's strips, by their column of `sums`


class _Mainloop(Invariant):
    def __init__(self, c: Context, group: Int32, octets: int) -> None:
        """`octets` are those of a passing strip that can matter."""
        spec, lane = c.spec, cute.arch.lane_idx()
        self.c, self.spec, self.octets = c, spec, octets
        self.group = group if spec.sharers > 1 else Int32(0)
        self.widens = spec.operand_dtype == "e4m3"
        self.dtype = "float16" if self.widens else spec.operand_dtype
        self.width, self.mmas = (spec.tile.channels, 1) if spec.tokenwise else (spec.tile.tokens, spec.mmas)
        self.first_row = self.group * (self.mmas * MMA_ROWS) + (warp_index() & 3) * _STRIP
        self.strip_byte = (lane & 15) * SLICE_BYTES + 16 * ((lane >> 4) ^ (lane & 7))
        self.octet_byte = (lane & 7) * SLICE_BYTES + 16 * ((lane >> 3) ^ (lane & 7))

    def _load_strip(self, slice_: Int32, row: Int32 | int) -> Iterator[Vector]:
        """The first operand of each MMA along K."""
        for k in range(0, SLICE_BYTES, mma.MMA_BYTES):
            loaded = mma.load_fragments(slice_ + row * SLICE_BYTES + (self.strip_byte ^ k))
            yield from mma.widen_codes(loaded) if self.widens else [loaded]

    def _load_octet(self, slice_: Int32, row: int) -> Iterator[Vector]:
        """The second operand of each MMA along K."""
        for k in range(0, SLICE_BYTES, 2 * mma.MMA_BYTES):
            loaded = mma.load_fragments(slice_ + row * SLICE_BYTES + (self.octet_byte ^ k))
            yield from map(mma.widen_word, loaded) if self.widens else [loaded[:2], loaded[2:]]

    def _factors(self, stage: Int32, index: int, mmas: list[int], strip: range) -> list[list[Float32]]:
        if self.spec.tokenwise:
            return [scales.tokenwise_factors(self.c, stage, index, strip)]
        return scales.channelwise_factors(self.c, stage, index, self.group, mmas, strip)

    def _add_strip(
        self, sums: cute.Tensor, held: Held, passing: Int32, first: int, stage: Int32, index: int
    ) -> None:
        scaled = self.spec.block_scaled
        places = {m: [(m * self.width + first) // 2 + i for i in range(4 * self.octets)] for m in held}
        parts = {m: [Float32(0.0) if scaled else sums[place] for place in places[m]] for m in held}
        octets = [self._load_octet(passing, first + _OCTET * octet) for octet in range(self.octets)]
        for k, b in enumerate(zip(*octets, strict=True)):
            for (m, part), octet in itertools.product(parts.items(), range(self.octets)):
                own = slice(4 * octet, 4 * octet + 4)
                part[own] = mma.multiply(self.dtype, held[m][k], b[octet], part[own])
        factors = self._factors(stage, index, [*held], range(first, first + _STRIP)) if scaled else []
        for n, (m, part) in enumerate(parts.items()):
            for i, place in enumerate(places[m]):
                sums[place] = multiply_add(part[i], factors[n][i], sums[place]) if scaled else part[i]

    def _hold(self, slice_: Int32, mmas: range) -> Held:
        return {m: list(self._load_strip(slice_, self.first_row + m * MMA_ROWS)) for m in mmas}

    @cute.jit
    def _pass_strips(self, sums: cute.Tensor, rows: Int32, stage: Int32, index: int, mmas: range) -> None:
        own, passing = self.c.weights_slice(stage, index), self.c.tokens_slice(stage, index)
        if cutlass.const_expr(self.spec.tokenwise):
            own, passing = passing, own
        held = self._hold(own, mmas)
        self._add_strip(sums, held, passing, 0, stage, index)
        for first in cutlass.range_constexpr(_STRIP, self.width, _STRIP):
            if first < rows:
                self._add_strip(sums, held, passing, first, stage, index)

    def add_stage(self, sums: cute.Tensor, rows: Int32, stage: Int32) -> None:
        """`rows` are those of the passing operand that can matter."""
        if self.spec.tokenwise:
            rows = self.c.p.columns * (1 + self.spec.gated)
        # Half an SM lacks the registers for two 8-bit strips, widened or beside their scales.
        together = 1 if self.spec.quant and self.spec.blocks_per_sm > 1 else self.mmas
        for index, first in itertools.product(range(self.spec.slices), range(0, self.mmas, together)):
            self._pass_strips(sums, rows, stage, index, range(first, first + together))


@cute.jit
def _add_stages(c: Context, group: Int32, sums: cute.Tensor, rows: Int32, at: Position, octets: int) -> None:
    mainloop = _Mainloop(c, group, octets)
    for _ in cutlass.range(c.steps, unroll=1):
        c.ring.wait_full(at)
        mainloop.add_stage(sums, rows, at.stage)
        tma.fence_async_proxy()  # or TMA could refill the stage while `ldmatrix` is still reading it
        arrive(c.ring.empty(at))
        at = c.ring.next(at)


@cute.jit
def run(c: Context, group: Int32, sums: cute.Tensor, rows: Int32, at: Position) -> None:
    """Reads of shared memory limit the narrowest tile, so it has a second loop for 8 tokens or fewer."""
    # After a `fill`, sm100 would keep the sums in pairs, and copy them in and out of every MMA.
    for i in cutlass.range_constexpr(cute.size(sums)):
        sums[i] = sums.element_type(0)
    if cutlass.const_expr(c.spec.tile.tokens > _STRIP):  # noqa: SIM114
        _add_stages(c, group, sums, rows, at, 2)
    elif rows > _OCTET:
        _add_stages(c, group, sums, rows, at, 2)
    else:
        _add_stages(c, group, sums, rows, at, 1)
    c.hand_over(group)
