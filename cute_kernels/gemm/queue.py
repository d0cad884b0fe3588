"""Passes a block's tiles from the warp that schedules them to the warps that work on them."""

from cutlass import Int32, cute

from cute_kernels.matmul.context import WorkTile
from cute_kernels.primitives.memory import load_smem_vector, store_smem_vector
from cute_kernels.primitives.pipeline import Pipeline, PipelineState
from cute_kernels.specs.gemm.memory import QUEUE_SLOTS, WORK_TILE_BYTES


class WorkQueue(Pipeline):
    """A pipeline of work tiles, in which one with a negative expert marks the end."""

    def __init__(self, address: Int32) -> None:
        super().__init__(address + QUEUE_SLOTS * WORK_TILE_BYTES, QUEUE_SLOTS)
        self._slots = address

    @cute.jit
    def push(self, state: PipelineState, work: WorkTile) -> None:
        self.producer_acquire(state)
        with cute.arch.elect_one():
            store_smem_vector(self._slots + WORK_TILE_BYTES * state.stage, work)
            cute.arch.mbarrier_arrive(self.full(state))

    def close(self, state: PipelineState, times: int) -> None:
        """Marks the end, once for each set of warpgroups that takes tiles of its own."""
        for _ in range(times):
            self.push(state, WorkTile(*[Int32(-1)] * len(WorkTile._fields)))
            state = self.next(state)

    def pop(self, state: PipelineState) -> WorkTile:
        self.consumer_wait(state)
        words = load_smem_vector(self._slots + WORK_TILE_BYTES * state.stage)
        work = WorkTile(*map(cute.arch.make_warp_uniform, words))
        self.consumer_release(state)
        return work
