"""One tile's product on Hopper's tensor cores."""

from collections.abc import Callable, Iterator

import cutlass
from cutlass import Boolean, Float32, Int32, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.utils.hopper_helpers import make_trivial_tiled_mma

from cute_kernels.gemm import scales
from cute_kernels.gemm.context import Context
from cute_kernels.primitives.invariant import Invariant
from cute_kernels.primitives.memory import DTYPES, shared_array
from cute_kernels.primitives.pipeline import Position
from cute_kernels.primitives.scalar import multiply_add
from cute_kernels.specs.gemm import MMA_CHANNELS, SLICE_BYTES, GemmSpec

_MMA_BYTES = 32  # of K, in one WGMMA
Job = tuple[int, int]  # a slice of a stage, and which 64 of the warpgroup's channels


class Mainloop(Invariant):
    """Fills the part of `sums` that belongs to the first `width` tokens.

    `hand_over` is called once the tensor cores are no longer needed.
    """

    def __init__(self, c: Context, group: Int32, width: int, hand_over: Callable[[], None]) -> None:
        self.c, self.spec, self.width, self.hand_over = c, c.spec, width, hand_over
        self.first_channel = group * (c.spec.mmas * MMA_CHANNELS) if c.spec.sharers > 1 else Int32(0)
        self.dtype = DTYPES[c.spec.quant.codes if c.spec.quant else c.spec.dtype]
        self.jobs = [(index, mma) for index in range(c.spec.slices) for mma in range(c.spec.mmas)]

    def _slice(self, address: Int32, rows: int) -> cute.Tensor:
        swizzle = warpgroup.make_smem_layout_atom(warpgroup.SmemLayoutAtomKind.K_SW128, self.dtype).inner
        pointer = cute.recast_ptr(shared_array(address, self.dtype, align=1024), swizzle, self.dtype)
        depth = 8 * SLICE_BYTES // self.dtype.width
        return cute.make_tensor(pointer, cute.make_layout((rows, depth), stride=(depth, 1)))

    def _issue(self, sums: cute.Tensor, stage: Int32, index: int, mma: int, adds: Boolean | bool) -> None:
        """Starts the product of 64 channels in one slice. Unless it `adds`, it overwrites."""
        c, major, shape = self.c, OperandMajorMode.K, (MMA_CHANNELS, self.width)
        op = make_trivial_tiled_mma(self.dtype, self.dtype, major, major, sums.element_type, (1, 1, 1), shape)
        threads, part = op.get_slice(0), cute.make_tensor(sums.iterator, op.partition_shape_C(shape))
        address = c.weights_slice(stage, index) + (self.first_channel + mma * MMA_CHANNELS) * SLICE_BYTES
        weights = op.make_fragment_A(threads.partition_A(self._slice(address, MMA_CHANNELS)))
        tokens = op.make_fragment_B(
            threads.partition_B(self._slice(c.tokens_slice(stage, index), self.width))
        )
        for k in range(SLICE_BYTES // _MMA_BYTES):
            op.set(warpgroup.Field.ACCUMULATE, True if k else adds)
            cute.gemm(op, part, weights[None, None, k], tokens[None, None, k], part)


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
    """FP8 tensor cores add with about 14 bits, so each job's product is added in fp32, with its scales."""

    def _partial(self) -> cute.Tensor:
        return cute.make_rmem_tensor(self.width // 2, Float32)

    def _start(self, partial: cute.Tensor, stage: Int32, job: Job) -> None:
        warpgroup.fence()
        self._issue(partial, stage, *job, adds=False)
        warpgroup.commit_group()

    def _factors(self, stage: Int32, together: int) -> Iterator[list[Float32]]:
        """For each job in turn. The scales of so many are loaded together."""
        for first in range(0, len(self.jobs), together):
            jobs = self.jobs[first : first + together]
            if self.spec.block_scaled:
                firsts = [self.first_channel + mma * MMA_CHANNELS for _, mma in jobs]
                yield from scales.load_factors(self.c, stage, jobs[0][0], firsts, self.width)
            else:
                yield from [[Float32(1.0)] * (self.width // 2)] * together

    def _add(self, sums: cute.Tensor, partial: cute.Tensor, job: Job, factors: list[Float32]) -> None:
        for i, factor in enumerate(factors):
            sums[i, job[1]] = multiply_add(partial[i], factor, sums[i, job[1]])

    def _run_stage(self, sums: cute.Tensor, stage: Int32) -> None:
        upcoming = self._factors(stage, 1 if self.spec.gated else self.spec.mmas)  # as registers allow
        for job in self.jobs:
            partial = self._partial()
            self._start(partial, stage, job)
            factors = next(upcoming)
            warpgroup.wait_group(0)
            self._add(sums, partial, job, factors)

    @cute.jit
    def run(self, sums: cute.Tensor, at: Position) -> None:
        c = self.c
        sums.fill(0.0)
        for _ in cutlass.range(c.steps, unroll=1):
            c.ring.wait_full(at)
            self._run_stage(sums, at.stage)
            c.ring.release(at)
            at = c.ring.next(at)
        self.hand_over()


class Overlapping(Promoting):
    """With room for two partial sums, one is added while the tensor cores make the other.

    Each wait is for all WGMMAs: with one left running round the loop, the assembler would serialise them.
    """

    def _overlap_stage(self, sums: cute.Tensor, first: cute.Tensor, at: Position, last: bool) -> None:
        """`first` is being made of the stage's first job. On return it is being made of the next stage's."""
        c, partials = self.c, [first, self._partial()]
        for turn, factors in enumerate(self._factors(at.stage, self.spec.mmas)):
            if turn + 1 < len(self.jobs):
                warpgroup.wait_group(0)
                self._start(partials[(turn + 1) % 2], at.stage, self.jobs[turn + 1])
            elif last:
                self.hand_over()
                warpgroup.wait_group(0)
            else:
                c.ring.wait_full(c.ring.next(at))
                warpgroup.wait_group(0)
                self._start(first, c.ring.next(at).stage, self.jobs[0])
            self._add(sums, partials[turn % 2], self.jobs[turn], factors)
        c.ring.release(at)

    @cute.jit
    def run(self, sums: cute.Tensor, at: Position) -> None:
        c, first = self.c, self._partial()
        sums.fill(0.0)
        c.ring.wait_full(at)
        self._start(first, at.stage, self.jobs[0])
        for _ in cutlass.range(c.steps - 1, unroll=1):
            self._overlap_stage(sums, first, at, last=False)
            at = c.ring.next(at)
        self._overlap_stage(sums, first, at, last=True)


def mainloop_for(spec: GemmSpec, width: int) -> type[Accumulating | Promoting]:
    if not spec.promotes:
        return Accumulating
    return Overlapping if spec.fits_partials(2, width) else Promoting
