"""Passes a block's tiles from the warp that schedules them to the warps that work on them."""

from cutlass import Int32, cute

from cute_kernels.gemm.product import Work
from cute_kernels.primitives.memory import load_shared_vector, store_shared_vector
from cute_kernels.primitives.pipeline import Position, Ring
from cute_kernels.specs.gemm import QUEUE_SLOTS, WORK_BYTES


class Queue(Ring):
    """Work whose expert is negative marks the end."""

    def __init__(self, address: Int32) -> None:
        super().__init__(address + QUEUE_SLOTS * WORK_BYTES, QUEUE_SLOTS)
        self._slots = address

    @cute.jit
    def put(self, at: Position, work: Work) -> None:
        self.wait_empty(at)
        with cute.arch.elect_one():
            store_shared_vector(self._slots + WORK_BYTES * at.stage, work)
            cute.arch.mbarrier_arrive(self.full(at))

    def end(self, at: Position, times: int) -> None:
        for _ in range(times):
            self.put(at, Work(*[Int32(-1)] * len(Work._fields)))
            at = self.next(at)

    def take(self, at: Position) -> Work:
        self.wait_full(at)
        work = Work(
            *map(cute.arch.make_warp_uniform, load_shared_vector(self._slots + WORK_BYTES * at.stage))
        )
        self.release(at)
        return work
