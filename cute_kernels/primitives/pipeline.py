"""A ring of shared-memory stages between the warps that fill them and those that drain them."""

from typing import NamedTuple

import cutlass
from cutlass import Int32, Int64, cute

from cute_kernels.primitives.cluster import arrive_in_all, wait_at_most
from cute_kernels.primitives.invariant import Invariant
from cute_kernels.primitives.memory import shared_array
from cute_kernels.primitives.ptx import ptx
from cute_kernels.primitives.scalar import divide, select

_PATIENCE_NS = 60 * 10**9


class Position(NamedTuple):
    stage: Int32
    lap: Int32  # the parity of the trips round the ring


def start() -> Position:
    return Position(Int32(0), Int32(0))


class Ring(Invariant):
    """Each stage has a `full` and an `empty` barrier. All blocks of a cluster must free it."""

    def __init__(self, address: Int32, stages: int, blocks: int = 1) -> None:
        self.stages, self.blocks = stages, blocks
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
            cute.arch.mbarrier_init(self.empty(at), drainers * self.blocks)
        cute.arch.mbarrier_init_fence()

    @cute.jit
    def wait_empty(self, at: Position) -> None:
        """If another block never frees the stage, the launch fails, and so every other wait ends too."""
        if cutlass.const_expr(self.blocks == 1):
            cute.arch.mbarrier_wait(self.empty(at), at.lap ^ 1)
        elif not wait_at_most(Int64(_PATIENCE_NS), self.empty(at), at.lap ^ 1):
            ptx("trap;")

    @cute.jit
    def close(self, at: Position) -> None:
        """Called by a filler. A block must outlive the other blocks' arrivals at its barriers."""
        if cutlass.const_expr(self.blocks > 1):
            for _ in cutlass.range(self.stages, unroll=1):
                self.wait_empty(at)
                at = self.next(at)

    @cute.jit
    def publish(self, at: Position) -> None:
        """One arrival for the calling warp, after its lanes' plain stores."""
        cute.arch.sync_warp()
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive(self.full(at))

    def wait_full(self, at: Position) -> None:
        cute.arch.mbarrier_wait(self.full(at), at.lap)

    @cute.jit
    def release(self, at: Position) -> None:
        """One arrival for the calling warp."""
        if cutlass.const_expr(self.blocks > 1):
            cute.arch.sync_warp()
            arrive_in_all(self.empty(at), self.blocks)
        else:
            with cute.arch.elect_one():
                cute.arch.mbarrier_arrive(self.empty(at))

    def next(self, at: Position) -> Position:
        wraps = at.stage == self.stages - 1
        return Position(select(wraps, Int32(0), at.stage + 1), at.lap ^ Int32(wraps))

    def skip(self, at: Position, steps: Int32) -> Position:
        laps, stage = divide(at.stage + steps, self.stages)
        return Position(stage, at.lap ^ (laps & 1))
