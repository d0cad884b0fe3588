"""Multiplies one tile on Hopper's tensor cores."""

from collections.abc import Iterator
from functools import partial

import cutlass
from cutlass import Boolean, Float32, Int32, cute
from cutlass.cute.nvgpu import OperandMajorMode
from cutlass.cute.nvgpu import warpgroup as wgmma
from cutlass.utils.hopper_helpers import make_trivial_tiled_mma

from cute_kernels.gemm.context import Context
from cute_kernels.gemm.orientations import orientation_of
from cute_kernels.primitives.invariant import Invariant
from cute_kernels.primitives.memory import DTYPES, smem_array
from cute_kernels.primitives.mma import MMA_BYTES
from cute_kernels.primitives.pipeline import PipelineState
from cute_kernels.primitives.scalar import fma
from cute_kernels.specs.matmul import SLICE_BYTES
from cute_kernels.specs.tile import MMA_ROWS

Job = tuple[int, int]  # a slice of a stage, and which of the warpgroup's WGMMAs


class _Mainloop(Invariant):
    """Fills `acc` with WGMMAs whose N is `width`."""

    def __init__(self, ctx: Context, warpgroup: Int32, width: int) -> None:
        self.ctx, self.spec, self.width = ctx, ctx.spec, width
        self.orientation = orientation_of(ctx)
        self.release_tensor_cores = partial(ctx.release_tensor_cores, warpgroup)
        self.warpgroup = warpgroup if ctx.spec.tile.warpgroups_per_tile > 1 else Int32(0)
        self.dtype = DTYPES[ctx.spec.input.element]
        self.jobs = [(index, mma) for index in range(ctx.spec.slices) for mma in range(ctx.spec.mmas)]

    def _slice(self, address: Int32, rows: int) -> cute.Tensor:
        swizzle = wgmma.make_smem_layout_atom(wgmma.SmemLayoutAtomKind.K_SW128, self.dtype).inner
        pointer = cute.recast_ptr(smem_array(address, self.dtype, align=1024), swizzle, self.dtype)
        depth = 8 * SLICE_BYTES // self.dtype.width
        return cute.make_tensor(pointer, cute.make_layout((rows, depth), stride=(depth, 1)))

    def _issue(
        self, acc: cute.Tensor, stage: Int32, index: int, mma: int, accumulate: Boolean | bool
    ) -> None:
        """Starts one job's product, which overwrites `acc` unless it is to `accumulate`."""
        major, shape = OperandMajorMode.K, (MMA_ROWS, self.width)
        op = make_trivial_tiled_mma(self.dtype, self.dtype, major, major, acc.element_type, (1, 1, 1), shape)
        threads, part = op.get_slice(0), cute.make_tensor(acc.iterator, op.partition_shape_C(shape))
        a_address, b_address = self.orientation.wgmma_operands(stage, index, self.warpgroup, mma)
        a = op.make_fragment_A(threads.partition_A(self._slice(a_address, MMA_ROWS)))
        b = op.make_fragment_B(threads.partition_B(self._slice(b_address, self.width)))
        for k in range(SLICE_BYTES // MMA_BYTES):
            op.set(wgmma.Field.ACCUMULATE, True if k else accumulate)
            cute.gemm(op, part, a[None, None, k], b[None, None, k], part)


class _Accumulating(_Mainloop):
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


class _Promoting(_Mainloop):
    """Adds each job's product to `acc` in fp32, with its scales, since FP8 tensor cores keep about 14 bits.

    With room for two partial accumulators, one is added while the tensor cores make the other. Each wait is
    for all WGMMAs: with one left running round the loop, the assembler would serialise them.
    """

    def _make_partial_accs(self) -> list[cute.Tensor]:
        count = 2 if self.spec.fits_partial_accs(2, self.width) else 1
        partial_accs = [cute.make_rmem_tensor(self.width // 2, Float32) for _ in range(count)]
        partial_accs[0].fill(0.0)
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

    def _add(self, acc: cute.Tensor, partial_acc: cute.Tensor, job: Job, factors: list[Float32]) -> None:
        for i, factor in enumerate(factors):
            acc[i, job[1]] = fma(partial_acc[i], factor, acc[i, job[1]])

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
            self._add(acc, partial_accs[job % len(partial_accs)], self.jobs[job], factors)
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


def _mainloop(ctx: Context, warpgroup: Int32, width: int) -> _Accumulating | _Promoting:
    return (_Promoting if ctx.spec.promotes else _Accumulating)(ctx, warpgroup, width)


@cute.jit
def _run_narrowest(
    ctx: Context, warpgroup: Int32, acc: cute.Tensor, widths: range, rows: Int32, state: PipelineState
) -> None:
    """Bisects to the narrowest loop that holds the rows, since a WGMMA's width is part of its opcode."""
    half = len(widths) // 2
    if cutlass.const_expr(half == 0):
        _mainloop(ctx, warpgroup, widths[0]).run(acc, state)
    elif rows <= widths[half - 1]:
        _run_narrowest(ctx, warpgroup, acc, widths[:half], rows, state)
    else:
        _run_narrowest(ctx, warpgroup, acc, widths[half:], rows, state)


def run(ctx: Context, warpgroup: Int32, acc: cute.Tensor, rows: Int32, state: PipelineState) -> None:
    _run_narrowest(ctx, warpgroup, acc, ctx.spec.mma_widths, rows, state)
