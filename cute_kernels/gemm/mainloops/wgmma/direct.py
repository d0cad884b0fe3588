"""The mainloops whose WGMMAs read both operands from shared memory."""

from collections.abc import Iterator

import cutlass
from cutlass import Boolean, Float32, Int32, cute
from cutlass.cute.nvgpu import warpgroup as wgmma

from cute_kernels.gemm.mainloops.wgmma.base import Mainloop
from cute_kernels.primitives.mma import MMA_BYTES
from cute_kernels.primitives.pipeline import PipelineState
from cute_kernels.specs.matmul import SLICE_BYTES
from cute_kernels.specs.tile import MMA_ROWS


class _FromSharedMemory(Mainloop):
    def _issue(
        self, acc: cute.Tensor, stage: Int32, index: int, mma: int, accumulate: Boolean | bool
    ) -> None:
        """Starts one job's product, which overwrites `acc` unless it is to `accumulate`."""
        op, part = self.operation(acc, self.dtype, wgmma.OperandSource.SMEM)
        threads = op.get_slice(0)
        a_address, b_address = self.orientation.wgmma_operands(stage, index, self.warpgroup, mma)
        a = op.make_fragment_A(threads.partition_A(self.slice_at(a_address, MMA_ROWS)))
        b = op.make_fragment_B(threads.partition_B(self.slice_at(b_address, self.width)))
        for k in range(SLICE_BYTES // MMA_BYTES):
            op.set(wgmma.Field.ACCUMULATE, True if k else accumulate)
            cute.gemm(op, part, a[None, None, k], b[None, None, k], part)


class Accumulating(_FromSharedMemory):
    """Lets the tensor cores accumulate all of K. A stage is freed while the next one's WGMMAs run."""

    def _issue_stage(self, acc: cute.Tensor, stage: Int32, step: Int32) -> None:
        wgmma.fence()
        for index, mma in self.jobs:
            self._issue(acc[None, mma], stage, index, mma, True if index else step > 0)
        wgmma.commit_group()

    @cute.jit
    def run(self, acc: cute.Tensor, state: PipelineState) -> None:
        ctx, previous = self.ctx, state
        for step in cutlass.range(ctx.steps, unroll=1):
            ctx.pipeline.consumer_wait(state)
            self._issue_stage(acc, state.stage, step)
            wgmma.wait_group(1)
            if step > 0:
                ctx.pipeline.consumer_release(previous)
            previous = state
            state = ctx.pipeline.next(state)
        self.release_tensor_cores()
        wgmma.wait_group(0)
        ctx.pipeline.consumer_release(previous)


class Promoting(_FromSharedMemory):
    """Adds each job's product to `acc` in fp32, with its scales, since FP8 tensor cores keep about 14 bits.

    With room for two partial accumulators, one is added while the tensor cores make the other. Each wait is
    for all WGMMAs: with one left running round the loop, the assembler would serialise them.
    """

    def _make_partial_accs(self) -> list[cute.Tensor]:
        count = 2 if self.spec.fits_partial_accs(2, self.width) else 1
        partial_accs = [cute.make_rmem_tensor(self.width // 2, self.ctx.product_dtype) for _ in range(count)]
        partial_accs[0].fill(self.ctx.product_dtype(0))
        return partial_accs

    def _start(self, partial_accs: list[cute.Tensor], stage: Int32, job: int) -> None:
        # Never true. If it knew that, the assembler would start early in other registers, and spill.
        accumulate = len(partial_accs) == 1 and self.ctx.params.depth < 0
        wgmma.fence()
        self._issue(partial_accs[job % len(partial_accs)], stage, *self.jobs[job], accumulate)
        wgmma.commit_group()

    def _factors(self, stage: Int32, together: int) -> Iterator[list[Float32]]:
        """Yields the scales of each job in turn. Those of so many jobs are loaded together."""
        for first in range(0, len(self.jobs), together):
            jobs = self.jobs[first : first + together]
            index, mmas = jobs[0][0], [mma for _, mma in jobs]
            if self.spec.weights.by_block:
                yield from self.orientation.factors(stage, index, self.warpgroup, mmas, range(self.width))
            else:
                yield from [[Float32(1.0)] * (self.width // 2)] * together

    def _run_stage(
        self, acc: cute.Tensor, partial_accs: list[cute.Tensor], state: PipelineState, last: bool
    ) -> None:
        """Finishes a stage whose first job is running, and starts the next stage's first unless `last`."""
        pipeline, overlaps = self.ctx.pipeline, len(partial_accs) > 1
        shares_scales = self.orientation.mmas_share_scales and (overlaps or not self.spec.gated)
        for job, factors in enumerate(self._factors(state.stage, self.spec.mmas if shares_scales else 1)):
            final = job + 1 == len(self.jobs)
            following = (pipeline.next(state).stage, 0) if final else (state.stage, job + 1)
            if final and last:
                self.release_tensor_cores()
            wgmma.wait_group(0)
            if final:
                pipeline.consumer_release(state)
                if not last:
                    pipeline.consumer_wait(pipeline.next(state))
            if overlaps and not (final and last):
                self._start(partial_accs, *following)
            self.promote(acc, partial_accs[job % len(partial_accs)], self.jobs[job], factors)
            if not overlaps and not (final and last):
                self._start(partial_accs, *following)

    @cute.jit
    def run(self, acc: cute.Tensor, state: PipelineState) -> None:
        ctx, partial_accs = self.ctx, self._make_partial_accs()
        ctx.pipeline.consumer_wait(state)
        self._start(partial_accs, state.stage, 0)
        acc.fill(0.0)
        for _ in cutlass.range(ctx.steps - 1, unroll=1):
            self._run_stage(acc, partial_accs, state, last=False)
            state = ctx.pipeline.next(state)
        self._run_stage(acc, partial_accs, state, last=True)
