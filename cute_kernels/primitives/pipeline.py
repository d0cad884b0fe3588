"""A ring of shared-memory stages between producer warps, which fill them, and consumer warps."""

from typing import NamedTuple

from cutlass import Int32, Int64, cute, range_constexpr

from cute_kernels.primitives.invariant import Invariant
from cute_kernels.primitives.memory import smem_array
from cute_kernels.primitives.scalar import divide, select


class PipelineState(NamedTuple):
    stage: Int32
    phase: Int32  # the parity of the trips round the ring


def initial_state() -> PipelineState:
    return PipelineState(Int32(0), Int32(0))


@cute.jit
def warp_arrive(barrier: cute.Pointer) -> None:
    """Arrives once for the calling warp, after the loads and stores of all its lanes."""
    cute.arch.sync_warp()
    with cute.arch.elect_one():
        cute.arch.mbarrier_arrive(barrier)


class Pipeline(Invariant):
    """Gives each stage a `full` and an `empty` mbarrier."""

    def __init__(self, address: Int32, stages: int) -> None:
        self.stages = stages
        self._barriers = smem_array(address, Int64, align=8)

    def full(self, state: PipelineState) -> cute.Pointer:
        return self._barriers + state.stage

    def empty(self, state: PipelineState) -> cute.Pointer:
        return self._barriers + (state.stage + self.stages)

    @cute.jit
    def initialize(self, producer_arrivals: int, consumer_arrivals: int) -> None:
        """Sets how many arrivals fill a stage, and how many free it. One warp calls this.

        A single lane sets them all. If a barrier's address depended on the lane, compute-sanitizer would also
        count a barrier for each idle lane, at whatever address that lane's register holds.
        """
        with cute.arch.elect_one():
            for stage in range_constexpr(self.stages):
                state = PipelineState(Int32(stage), Int32(0))
                cute.arch.mbarrier_init(self.full(state), producer_arrivals)
                cute.arch.mbarrier_init(self.empty(state), consumer_arrivals)
        cute.arch.mbarrier_init_fence()

    def producer_acquire(self, state: PipelineState) -> None:
        cute.arch.mbarrier_wait(self.empty(state), state.phase ^ 1)

    def consumer_wait(self, state: PipelineState) -> None:
        cute.arch.mbarrier_wait(self.full(state), state.phase)

    @cute.jit
    def consumer_release(self, state: PipelineState) -> None:
        """Arrives once for the calling warp."""
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive(self.empty(state))

    def next(self, state: PipelineState) -> PipelineState:
        wraps = state.stage == self.stages - 1
        return PipelineState(select(wraps, Int32(0), state.stage + 1), state.phase ^ Int32(wraps))

    def advance(self, state: PipelineState, stages: Int32) -> PipelineState:
        trips, stage = divide(state.stage + stages, self.stages)
        return PipelineState(stage, state.phase ^ (trips & 1))
