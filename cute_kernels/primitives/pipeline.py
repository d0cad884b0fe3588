"""A ring of shared-memory stages between the warps that fill them and those that drain them."""

from typing import NamedTuple

from cutlass import Int32, Int64, cute

from cute_kernels.primitives.invariant import Invariant
from cute_kernels.primitives.memory import shared_array
from cute_kernels.primitives.scalar import divide, select


class Position(NamedTuple):
    stage: Int32
    lap: Int32  # the parity of the trips round the ring


def start() -> Position:
    return Position(Int32(0), Int32(0))


@cute.jit
def arrive(barrier: cute.Pointer) -> None:
    """Once for the calling warp, after all its lanes' loads and stores."""
    cute.arch.sync_warp()
    with cute.arch.elect_one():
        cute.arch.mbarrier_arrive(barrier)


class Ring(Invariant):
    """Each stage has a `full` and an `empty` barrier."""

    def __init__(self, address: Int32, stages: int) -> None:
        self.stages = stages
        self._barriers = shared_array(address, Int64, align=8)

    def full(self, at: Position) -> cute.Pointer:
        return self._barriers + at.stage

    def empty(self, at: Position) -> cute.Pointer:
        return self._barriers + (at.stage + self.stages)

    @cute.jit
    def initialize(self, fillers: int, drainers: int) -> None:
        """Called by one warp, with the arrivals that fill and that free a stage."""
        at = Position(cute.arch.lane_idx(), Int32(0))
        if at.stage < self.stages:
            cute.arch.mbarrier_init(self.full(at), fillers)
            cute.arch.mbarrier_init(self.empty(at), drainers)
        cute.arch.mbarrier_init_fence()

    def wait_empty(self, at: Position) -> None:
        cute.arch.mbarrier_wait(self.empty(at), at.lap ^ 1)

    def wait_full(self, at: Position) -> None:
        cute.arch.mbarrier_wait(self.full(at), at.lap)

    @cute.jit
    def release(self, at: Position) -> None:
        """One arrival for the calling warp."""
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive(self.empty(at))

    def next(self, at: Position) -> Position:
        wraps = at.stage == self.stages - 1
        return Position(select(wraps, Int32(0), at.stage + 1), at.lap ^ Int32(wraps))

    def skip(self, at: Position, steps: Int32) -> Position:
        laps, stage = divide(at.stage + steps, self.stages)
        return Position(stage, at.lap ^ (laps & 1))
