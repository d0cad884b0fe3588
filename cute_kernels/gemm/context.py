"""What all the warps of a block have in common."""

from cutlass import Float32, Int32, cute

from cute_kernels.gemm.queue import WorkQueue
from cute_kernels.gemm.scheduler import TileScheduler
from cute_kernels.matmul.context import Matmul
from cute_kernels.matmul.fragments import GroupPlace
from cute_kernels.primitives.memory import smem_base
from cute_kernels.primitives.pipeline import Pipeline
from cute_kernels.primitives.scalar import divide, divide_up
from cute_kernels.specs import tcgen05
from cute_kernels.specs.base import WARPGROUP
from cute_kernels.specs.gemm.spec import GemmParams, GemmSpec
from cute_kernels.specs.groups import STRIP
from cute_kernels.specs.matmul import SLICE_BYTES

# All of the kernel's named barriers. There are two of each: one for each consumer warpgroup.
_EPILOGUE_BARRIER = 1
_PINGPONG_BARRIER = 3


class Context(Matmul):
    spec: GemmSpec

    def __init__(self, spec: GemmSpec, params: GemmParams) -> None:
        self.spec, self.params, self.handover = spec, params.matmul, params.handover
        self.steps = divide_up(self.params.depth, spec.tile.depth)  # stages that one tile takes
        self.smem = cute.arch.make_warp_uniform(smem_base())  # or each loop would derive it again
        self.pipeline = Pipeline(self.smem + spec.smem.barriers, spec.smem.stages)
        self.queue = WorkQueue(self.smem + spec.smem.queue)
        self.scheduler = TileScheduler(spec, params, self.smem + spec.smem.scheduler)

    @property
    def product_dtype(self) -> type:
        """Returns the type in which the tensor cores add."""
        return Int32 if self.spec.input.element == "int8" else Float32

    def sync_epilogue(self, warpgroup: Int32 | int, threads: int = WARPGROUP) -> None:
        """Waits for so many threads, from this consumer warpgroup on."""
        cute.arch.barrier(barrier_id=_EPILOGUE_BARRIER + warpgroup, number_of_threads=threads)

    def acquire_tensor_cores(self, warpgroup: Int32) -> None:
        """Waits for this warpgroup's turn in the pingpong schedule."""
        cute.arch.barrier(barrier_id=_PINGPONG_BARRIER + warpgroup, number_of_threads=2 * WARPGROUP)

    def release_tensor_cores(self, warpgroup: Int32) -> None:
        """Gives the other warpgroup its turn, if the schedule is pingpong."""
        if self.spec.tile.schedule == "pingpong":
            other = _PINGPONG_BARRIER + 1 - warpgroup
            cute.arch.barrier_arrive(barrier_id=other, number_of_threads=2 * WARPGROUP)

    def strip(self, warp: Int32, mma: int) -> Int32:
        """Returns which 16 of its warpgroup's channels a channelwise warp has in `acc[:, mma]`."""
        return tcgen05.strip(warp, mma) if self.spec.mainloop.in_tensor_memory else 4 * mma + warp

    def weights_slice(self, stage: Int32 | int, index: int) -> Int32:
        """Returns the address of one of a stage's slices of the weights."""
        size = self.spec.tile.channels * self.spec.slice_bytes
        return self.smem + self.spec.smem.weights + (stage * self.spec.slices + index) * size

    def tokens_slice(self, stage: Int32 | int, index: int) -> Int32:
        """Returns the address of one of a stage's slices of the input."""
        size = self.spec.tile.tokens * SLICE_BYTES
        return self.smem + self.spec.smem.tokens + (stage * self.spec.input_slices + index) * size

    def scales_slice(self, stage: Int32, index: int) -> Int32:
        """Returns the address of the scales that go with one of a stage's slices of the weights."""
        size = self.spec.scale_sizes.slice_bytes
        return self.smem + self.spec.smem.scales + (stage * self.spec.slices + index) * size

    def groups_of(self, stage: Int32, step: Int32, index: int, row: Int32) -> GroupPlace:
        """Returns where one of a stage's slices has the group scales of the strip that starts at a row."""
        strip = self.scales_slice(stage, index) + divide(row, STRIP)[0] * self.spec.group_bytes
        return GroupPlace(strip, step * self.spec.slices + index)
