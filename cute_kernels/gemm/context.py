"""What all the warps of a block have in common."""

from cutlass import Int32, cute

from cute_kernels.gemm.product import Product
from cute_kernels.gemm.queue import Queue
from cute_kernels.gemm.scheduler import Scheduler
from cute_kernels.primitives.memory import shared_base
from cute_kernels.primitives.pipeline import Ring
from cute_kernels.primitives.scalar import divide_up
from cute_kernels.specs import tcgen05
from cute_kernels.specs.gemm import SLICE_BYTES, GemmParams, GemmSpec
from cute_kernels.specs.tile import WARPGROUP

_TEAM_BARRIER, _TURN_BARRIER = 1, 3  # named barriers, two of each


class Context(Product):
    spec: GemmSpec

    def __init__(self, spec: GemmSpec, p: GemmParams) -> None:
        self.spec, self.p = spec, p
        self.steps = divide_up(p.depth, spec.tile.depth)  # stages that one tile takes
        self.shared = cute.arch.make_warp_uniform(shared_base())  # or each loop would derive it again
        self.ring = Ring(self.shared + spec.layout.barriers, spec.stages)
        self.queue = Queue(self.shared + spec.layout.queue)
        self.scheduler = Scheduler(spec, p, self.shared + spec.layout.schedule)

    def sync_team(self, team: Int32 | int, threads: int = WARPGROUP) -> None:
        cute.arch.barrier(barrier_id=_TEAM_BARRIER + team, number_of_threads=threads)

    def await_turn(self, group: Int32) -> None:
        cute.arch.barrier(barrier_id=_TURN_BARRIER + group, number_of_threads=2 * WARPGROUP)

    def hand_over(self, group: Int32) -> None:
        """Called once a tile no longer needs the tensor cores."""
        if self.spec.tile.schedule == "pingpong":
            cute.arch.barrier_arrive(barrier_id=_TURN_BARRIER + 1 - group, number_of_threads=2 * WARPGROUP)

    def strip(self, warp: Int32, mma: int) -> Int32:
        """Which 16 of its warpgroup's channels a warp has in `sums[:, mma]`, unless it is tokenwise."""
        return tcgen05.strip(warp, mma) if self.spec.in_tensor_memory else 4 * mma + warp

    def weights_slice(self, stage: Int32 | int, index: int) -> Int32:
        size = self.spec.tile.channels * SLICE_BYTES
        return self.shared + self.spec.layout.weights + (stage * self.spec.slices + index) * size

    def tokens_slice(self, stage: Int32 | int, index: int) -> Int32:
        size = self.spec.tile.tokens * SLICE_BYTES
        return self.shared + self.spec.layout.tokens + (stage * self.spec.slices + index) * size

    def scales_slice(self, stage: Int32, index: int) -> Int32:
        size = self.spec.slice_scales_bytes
        return self.shared + self.spec.layout.scales + (stage * self.spec.slices + index) * size
