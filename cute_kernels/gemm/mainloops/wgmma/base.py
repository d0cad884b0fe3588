"""Issues the WGMMAs of one warpgroup, at one width."""

from functools import partial
from typing import Any

from cutlass import Float32, Int32, cute
from cutlass.cute.nvgpu import OperandMajorMode
from cutlass.cute.nvgpu import warpgroup as wgmma
from cutlass.utils.hopper_helpers import make_trivial_tiled_mma

from cute_kernels.gemm.context import Context
from cute_kernels.gemm.orientations import orientation_of
from cute_kernels.primitives.invariant import Invariant
from cute_kernels.primitives.memory import DTYPES, smem_array
from cute_kernels.primitives.scalar import fma
from cute_kernels.specs.matmul import SLICE_BYTES
from cute_kernels.specs.tile import MMA_ROWS

Job = tuple[int, int]  # a slice of a stage, and which of the warpgroup's WGMMAs


class Mainloop(Invariant):
    """Fills `acc` with WGMMAs whose N is `width`."""

    def __init__(self, ctx: Context, warpgroup: Int32, width: int) -> None:
        self.ctx, self.spec, self.width = ctx, ctx.spec, width
        self.orientation = orientation_of(ctx)
        self.release_tensor_cores = partial(ctx.release_tensor_cores, warpgroup)
        self.warpgroup = warpgroup if ctx.spec.tile.warpgroups_per_tile > 1 else Int32(0)
        self.dtype = DTYPES[ctx.spec.input.element]
        self.jobs = [(index, mma) for index in range(ctx.spec.slices) for mma in range(ctx.spec.mmas)]

    def slice_at(self, address: Int32, rows: int, count: int = 1) -> cute.Tensor:
        """Returns a slice of an operand that has the input's type, or so many slices of the tokens."""
        swizzle = wgmma.make_smem_layout_atom(wgmma.SmemLayoutAtomKind.K_SW128, self.dtype).inner
        pointer = cute.recast_ptr(smem_array(address, self.dtype, align=1024), swizzle, self.dtype)
        depth = 8 * SLICE_BYTES // self.dtype.width
        if count == 1:
            return cute.make_tensor(pointer, cute.make_layout((rows, depth), stride=(depth, 1)))
        layout = cute.make_layout((rows, (depth, count)), stride=(depth, (1, self.spec.tile.tokens * depth)))
        return cute.make_tensor(pointer, layout)

    def operation(
        self, acc: cute.Tensor, a_dtype: Any, a_source: wgmma.OperandSource
    ) -> tuple[cute.TiledMma, cute.Tensor]:
        """Returns the WGMMA, and the part of `acc` that it fills."""
        major, shape = OperandMajorMode.K, (MMA_ROWS, self.width)
        op = make_trivial_tiled_mma(
            a_dtype, self.dtype, major, major, acc.element_type, (1, 1, 1), shape, a_source
        )
        return op, cute.make_tensor(acc.iterator, op.partition_shape_C(shape))

    @staticmethod
    def promote(acc: cute.Tensor, partial_acc: cute.Tensor, job: Job, factors: list[Float32]) -> None:
        """Adds a job's product to `acc`, in fp32."""
        for i, factor in enumerate(factors):
            acc[i, job[1]] = fma(Float32(partial_acc[i]), factor, acc[i, job[1]])
