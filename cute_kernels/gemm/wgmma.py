"""One tile's product on Hopper's tensor cores."""

from collections.abc import Callable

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
from cute_kernels.specs.gemm import MMA_CHANNELS, SLICE_BYTES, TOKEN_STEP

_MMA_BYTES = 32  # of K, in one WGMMA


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
    """FP8 tensor cores add with about 14 bits, so each slice's product is added in fp32, with its scales."""

    def _add(self, sums: cute.Tensor, partial: cute.Tensor, factors: list[list[Float32]], first: int) -> None:
        """For 16 tokens. `factors` are by half, if the halves differ, and then by token."""
        for i in range(TOKEN_STEP // 2):
            octet, half, token = i >> 2, (i >> 1) & 1, i & 1
            factor = factors[half % len(factors)][2 * octet + token]
            sums[first + i] = multiply_add(partial[first + i], factor, sums[first + i])

    def _run_jobs(self, sums: cute.Tensor, stage: Int32, jobs: list[tuple[int, int]]) -> None:
        c, sixteens = self.c, range(self.width // TOKEN_STEP)
        partials = [cute.make_rmem_tensor(self.width // 2, Float32) for _ in jobs]
        warpgroup.fence()
        for job, partial in zip(jobs, partials, strict=True):
            self._issue(partial, stage, *job, adds=False)
            warpgroup.commit_group()
        for done, ((index, mma), partial) in enumerate(zip(jobs, partials, strict=True), start=1):
            factors = [[[Float32(1.0)] * 4] for _ in sixteens]
            if self.spec.block_scaled:
                rows = scales.weight_scales(c, stage, index, self.first_channel + mma * MMA_CHANNELS)
                tokens = [scales.token_scales(c, stage, index, n) for n in sixteens]
                factors = [[[row * token for token in four] for row in rows] for four in tokens]
            warpgroup.wait_group(len(jobs) - done)
            for n in sixteens:
                self._add(sums[None, mma], partial, factors[n], n * TOKEN_STEP // 2)

    def _run_stage(self, sums: cute.Tensor, stage: Int32) -> None:
        together = self.spec.partials(self.width)
        for first in range(0, len(self.jobs), together):
            self._run_jobs(sums, stage, self.jobs[first : first + together])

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
