"""One tile's product on Hopper's tensor cores."""

from collections.abc import Iterator
from functools import partial

import cutlass
from cutlass import Boolean, Float32, Int32, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.utils.hopper_helpers import make_trivial_tiled_mma

from cute_kernels.gemm import scales
from cute_kernels.gemm.context import Context
from cute_kernels.primitives.invariant import Invariant
from cute_kernels.primitives.memory import DTYPES, shared_array
from cute_kernels.primitives.mma import MMA_BYTES
from cute_kernels.primitives.pipeline import Position
from cute_kernels.primitives.scalar import multiply_add
from cute_kernels.specs.gemm import SLICE_BYTES
from cute_kernels.specs.tile import MMA_ROWS, TOKEN_STEP

Job = tuple[int, int]  # a slice of a stage, and which of the warpgroup's WGMMAs


class Mainloop(Invariant):
    """Fills `sums` with WGMMAs whose N is `width`: that many tokens or, if tokenwise, channels."""

    def __init__(self, c: Context, group: Int32, width: int) -> None:
        self.c, self.spec, self.width, self.hand_over = c, c.spec, width, partial(c.hand_over, group)
        self.group = group if c.spec.sharers > 1 else Int32(0)
        self.dtype = DTYPES[c.spec.operand_dtype]
        self.jobs = [(index, mma) for index in range(c.spec.slices) for mma in range(c.spec.mmas)]

    def _slice(self, address: Int32, rows: int) -> cute.Tensor:
        swizzle = warpgroup.make_smem_layout_atom(warpgroup.SmemLayoutAtomKind.K_SW128, self.dtype).inner
        pointer = cute.recast_ptr(shared_array(address, self.dtype, align=1024), swizzle, self.dtype)
        depth = 8 * SLICE_BYTES // self.dtype.width
        return cute.make_tensor(pointer, cute.make_layout((rows, depth), stride=(depth, 1)))

    def _first_channel(self, mma: int) -> Int32 | int:
        return mma * self.width if self.spec.tokenwise else (self.group * self.spec.mmas + mma) * MMA_ROWS

    def _operands(self, stage: Int32, index: int, mma: int) -> tuple[Int32, Int32]:
        """The addresses of A and B."""
        weights = self.c.weights_slice(stage, index) + self._first_channel(mma) * SLICE_BYTES
        tokens = self.c.tokens_slice(stage, index)
        if self.spec.tokenwise:
            return tokens + self.group * (MMA_ROWS * SLICE_BYTES), weights
        return weights, tokens

    def _issue(self, sums: cute.Tensor, stage: Int32, index: int, mma: int, adds: Boolean | bool) -> None:
        """Starts one job's product. Unless it `adds`, it overwrites."""
        major, shape = OperandMajorMode.K, (MMA_ROWS, self.width)
        op = make_trivial_tiled_mma(self.dtype, self.dtype, major, major, sums.element_type, (1, 1, 1), shape)
        threads, part = op.get_slice(0), cute.make_tensor(sums.iterator, op.partition_shape_C(shape))
        first, second = self._operands(stage, index, mma)
        a = op.make_fragment_A(threads.partition_A(self._slice(first, MMA_ROWS)))
        b = op.make_fragment_B(threads.partition_B(self._slice(second, self.width)))
        for k in range(SLICE_BYTES // MMA_BYTES):
            op.set(warpgroup.Field.ACCUMULATE, True if k else adds)
            cute.gemm(op, part, a[None, None, k], b[None, None, k], part)


class Accumulating(Mainloop):
    """The tensor cores keep the sums. A stage is freed while the next one's WGMMAs run."""

    def _issue_stage(self, sums: cute.Tensor, stage: Int32, step: Int32) -> None:
        warpgroup.fence()
        for index, mma in self.jobs:
            self._issue(sums[None, mma], stage, index, mma, True if index else step > 0)
        warpgroup.commit_group()

    @cute.jit
    def run(self, sums: cute.Tensor, at: Position) -> None:
        c, previous = self.c, at
        for step in cutlass.range(c.steps, unroll=1):
            c.ring.wait_full(at)
            self._issue_stage(sums, at.stage, step)
            warpgroup.wait_group(1)
            if step > 0:
                c.ring.release(previous)
            previous = at
            at = c.ring.next(at)
        self.hand_over()
        warpgroup.wait_group(0)
        c.ring.release(previous)


class Promoting(Mainloop):
    """FP8 tensor cores add with about 14 bits, so each job's product is added in fp32, with its scales.

    With room for two partial sums, one is added while the tensor cores make the other. Each wait is for
    all WGMMAs: with one left running round the loop, the assembler would serialise them.
    """

    def _partials(self) -> list[cute.Tensor]:
        count = 2 if self.spec.fits_partials(2, self.width) else 1
        partials = [cute.make_rmem_tensor(self.width // 2, Float32) for _ in range(count)]
        partials[0].fill(0.0)
        return partials

    def _start(self, partials: list[cute.Tensor], stage: Int32, turn: int) -> None:
        # Never true. If it knew that, the assembler would start early in other registers, and spill.
        adds = len(partials) == 1 and self.c.p.depth < 0
        warpgroup.fence()
        self._issue(partials[turn % len(partials)], stage, *self.jobs[turn], adds)
        warpgroup.commit_group()

    def _factors(self, stage: Int32, together: int) -> Iterator[list[Float32]]:
        """For each job in turn. The scales of so many are loaded together."""
        for first in range(0, len(self.jobs), together):
            jobs = self.jobs[first : first + together]
            index, mmas = jobs[0][0], [mma for _, mma in jobs]
            if not self.spec.block_scaled:
                yield from [[Float32(1.0)] * (self.width // 2)] * together
            elif self.spec.tokenwise:
                for n in map(self._first_channel, mmas):
                    yield scales.tokenwise_factors(self.c, stage, index, range(n, n + self.width))
            else:
                yield from scales.channelwise_factors(
                    self.c, stage, index, self.group, mmas, range(self.width)
                )

    def _add(self, sums: cute.Tensor, part: cute.Tensor, job: Job, factors: list[Float32]) -> None:
        for i, factor in enumerate(factors):
            sums[i, job[1]] = multiply_add(part[i], factor, sums[i, job[1]])

    def _run_stage(self, sums: cute.Tensor, partials: list[cute.Tensor], at: Position, last: bool) -> None:
        """The stage's first job is running. On return the next stage's is."""
        ring, overlaps = self.c.ring, len(partials) > 1
        together = 1 if self.spec.tokenwise or (self.spec.gated and not overlaps) else self.spec.mmas
        for turn, factors in enumerate(self._factors(at.stage, together)):
            final = turn + 1 == len(self.jobs)
            following = (ring.next(at).stage, 0) if final else (at.stage, turn + 1)
            if final and last:
                self.hand_over()
            warpgroup.wait_group(0)
            if final:
                ring.release(at)
                if not last:
                    ring.wait_full(ring.next(at))
            if overlaps and not (final and last):
                self._start(partials, *following)
            self._add(sums, partials[turn % len(partials)], self.jobs[turn], factors)
            if not overlaps and not (final and last):
                self._start(partials, *following)

    @cute.jit
    def run(self, sums: cute.Tensor, at: Position) -> None:
        c, partials = self.c, self._partials()
        c.ring.wait_full(at)
        self._start(partials, at.stage, 0)
        sums.fill(0.0)
        for _ in cutlass.range(c.steps - 1, unroll=1):
            self._run_stage(sums, partials, at, last=False)
            at = c.ring.next(at)
        self._run_stage(sums, partials, at, last=True)


def _mainloop(c: Context, group: Int32, width: int) -> Accumulating | Promoting:
    return Promoting(c, group, width) if c.spec.promotes else Accumulating(c, group, width)


@cute.jit
def _run_fitted(
    c: Context, group: Int32, sums: cute.Tensor, widths: range, rows: Int32, at: Position
) -> None:
    """A WGMMA's width is part of its opcode: bisect to the narrowest mainloop that holds the rows."""
    half = len(widths) // 2
    if cutlass.const_expr(half == 0):
        _mainloop(c, group, widths[0]).run(sums, at)
    elif rows <= widths[half - 1]:
        _run_fitted(c, group, sums, widths[:half], rows, at)
    else:
        _run_fitted(c, group, sums, widths[half:], rows, at)


def run(c: Context, group: Int32, sums: cute.Tensor, rows: Int32, at: Position) -> None:
    widths = range(TOKEN_STEP, c.spec.mma_width + 1, TOKEN_STEP)
    _run_fitted(c, group, sums, widths[-1:] if c.spec.tokenwise else widths, rows, at)
