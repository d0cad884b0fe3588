"""The mainloop whose weights are converted in registers, from where WGMMA takes them as its A.

They go in batches: while the tensor cores multiply one, the warps convert the next. Nothing runs on from one
stage to the next, or the assembler would keep registers for the last batch of every width at once. Another
warpgroup fills that gap.
"""

from collections.abc import Iterator

import cutlass
from cutlass import Boolean, Float32, Int32, cute
from cutlass.cute.nvgpu import warpgroup as wgmma

from cute_kernels.gemm.context import Context
from cute_kernels.gemm.mainloops.wgmma.base import Mainloop
from cute_kernels.matmul import fragments
from cute_kernels.primitives.memory import DTYPES, Vector
from cute_kernels.primitives.mma import MMA_BYTES
from cute_kernels.primitives.pipeline import PipelineState
from cute_kernels.primitives.warp import warp_index
from cute_kernels.specs.groups import STRIP
from cute_kernels.specs.tile import MMA_ROWS

_BATCH_WGMMAS = 4  # two batches then take 32 registers


class Converting(Mainloop):
    def __init__(self, ctx: Context, warpgroup: Int32, width: int) -> None:
        super().__init__(ctx, warpgroup, width)
        self.a_dtype = fragments.decoded_dtype(self.spec)
        self.slice_steps = self.spec.slice_bytes * self.spec.input_ratio // MMA_BYTES  # WGMMAs along a slice
        self.first_row = self.warpgroup * (self.spec.mmas * MMA_ROWS) + (warp_index() & 3) * STRIP
        self.a_byte = fragments.weight_byte(self.spec, cute.arch.lane_idx())

    def _fragments(self, stage: Int32, step: Int32, index: int, mma: int) -> Iterator[Vector]:
        row = self.first_row + mma * MMA_ROWS
        strip = self.ctx.weights_slice(stage, index) + row * self.spec.slice_bytes
        groups = self.ctx.groups_of(stage, step, index, row)
        if self.spec.reorders_input:
            return fragments.a_fragments_in_order(self.ctx, strip, groups)
        return fragments.a_fragments(
            self.ctx, self.a_dtype, lambda k: strip + (self.a_byte ^ k), groups, ahead=True
        )

    def _issue(
        self, acc: cute.Tensor, words: Vector, stage: Int32, k: int, accumulate: Boolean | bool
    ) -> None:
        """Starts the k-th WGMMA along a stage."""
        op, part = self.operation(acc, DTYPES[self.a_dtype], wgmma.OperandSource.RMEM)
        held = cute.make_rmem_tensor(len(words), Int32)
        for i, word in enumerate(words):
            held[i] = word
        shape = op.partition_shape_A((MMA_ROWS, 8 * MMA_BYTES // self.dtype.width))
        a = cute.make_tensor(cute.recast_ptr(held.iterator, dtype=DTYPES[self.a_dtype]), shape)
        tokens = self.slice_at(self.ctx.tokens_slice(stage, 0), self.width, self.spec.input_slices)
        b = op.make_fragment_B(op.get_slice(0).partition_B(tokens))
        op.set(wgmma.Field.ACCUMULATE, accumulate)
        cute.gemm(op, part, a[None, None, 0], b[None, None, k], part)

    def _multiply(
        self, accs: dict[int, cute.Tensor], stage: Int32, step: Int32, index: int, accumulate: Boolean | bool
    ) -> None:
        """Multiplies one slice into the accumulators of some of the warpgroup's WGMMAs."""
        sources = {mma: self._fragments(stage, step, index, mma) for mma in accs}
        length = min(_BATCH_WGMMAS // len(accs), self.slice_steps // 2)
        for first in range(0, self.slice_steps, length):
            batch = {mma: [next(source) for _ in range(length)] for mma, source in sources.items()}
            wgmma.fence()
            for i in range(length):
                k = index * self.slice_steps + first + i
                for mma, acc in accs.items():
                    self._issue(acc, batch[mma][i], stage, k, True if first + i else accumulate)
            wgmma.commit_group()
            wgmma.wait_group(1 if first + length < self.slice_steps else 0)

    def _run_stage(self, acc: cute.Tensor, stage: Int32, step: Int32) -> None:
        if not self.spec.promotes:
            accs = {mma: acc[None, mma] for mma in range(self.spec.mmas)}
            for index in range(self.spec.slices):
                self._multiply(accs, stage, step, index, True if index else step > 0)
            return
        for index, mma in self.jobs:  # block scales are applied to each product, and so stay in fp32
            (factors,) = self.orientation.factors(stage, index, self.warpgroup, [mma], range(self.width))
            partial_acc = cute.make_rmem_tensor(self.width // 2, Float32)
            partial_acc.fill(0.0)
            self._multiply({mma: partial_acc}, stage, step, index, False)
            self.promote(acc, partial_acc, (index, mma), factors)

    @cute.jit
    def run(self, acc: cute.Tensor, state: PipelineState) -> None:
        ctx = self.ctx
        if cutlass.const_expr(self.spec.promotes):
            acc.fill(0.0)
        for step in cutlass.range(ctx.steps, unroll=1):
            ctx.pipeline.consumer_wait(state)
            if step == ctx.steps - 1:
                self.release_tensor_cores()
            self._run_stage(acc, state.stage, step)
            ctx.pipeline.consumer_release(state)
            state = ctx.pipeline.next(state)
