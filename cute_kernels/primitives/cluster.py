"""Waits, signals and reductions between the blocks of a cluster."""

from collections.abc import Callable

from cutlass import Boolean, Float32, Int32, Int64, cute

from cute_kernels.primitives.invariant import Invariant
from cute_kernels.primitives.memory import smem_array, smem_base
from cute_kernels.primitives.ptx import ptx
from cute_kernels.primitives.scalar import float_bits, select
from cute_kernels.primitives.warp import reduce_float

Combine = Callable[[Float32, Float32], Float32]


@cute.jit
def wait_at_most(timeout_ns: Int64, barrier: cute.Pointer, parity: Int32) -> Boolean:
    """Waits for the barrier's phase to end, and returns whether it did so in time."""
    arrived = cute.arch.mbarrier_try_wait(barrier, parity)
    if not arrived:
        deadline = Int64(cute.arch.globaltimer()) + timeout_ns
        while (not arrived) and Int64(cute.arch.globaltimer()) < deadline:
            arrived = cute.arch.mbarrier_try_wait(barrier, parity)
    return arrived


class ClusterReducer(Invariant):
    """Every warp sends its value to every block. No fence is needed, so global stores stay in flight.

    Turns alternate between two barriers: a warp can be one turn ahead of the slowest, and no more.
    """

    def __init__(
        self, blocks: Int32, warp: Int32, block_warps: int, most_blocks: int, timeout_ns: Int64
    ) -> None:
        self.blocks, self.warp, self.timeout_ns = blocks, warp, timeout_ns
        self.warps, self.most_warps = blocks * block_warps, most_blocks * block_warps
        self.base = smem_base()
        self.barriers = smem_array(self.base, Int64, align=8)

    @cute.jit
    def initialize(self) -> None:
        if cute.arch.thread_idx()[0] == 0:  # one thread, for the reason that `Pipeline.initialize` gives
            cute.arch.mbarrier_init(self.barriers, 1)
            cute.arch.mbarrier_init(self.barriers + 1, 1)
        cute.arch.mbarrier_init_fence()
        ptx("barrier.cluster.arrive.relaxed.aligned;")

    @cute.jit
    def reduce(self, combine: Combine, value: Float32, turn: Int32) -> Float32:
        """Returns the combination of every thread's value, with the same bits in all of them.

        `turn` counts the calls, and 0 must be neutral to `combine`.
        """
        lane, barrier = cute.arch.lane_idx(), self.barriers + (turn & 1)
        values = self.base + 16 + (turn & 1) * (4 * self.most_warps)
        value = reduce_float(combine, value)
        if turn == 0:  # for every block's `initialize`: the hardware starts them together, so this ends
            ptx("barrier.cluster.wait.aligned;")
        if cute.arch.thread_idx()[0] == 0:
            cute.arch.mbarrier_arrive_and_expect_tx(barrier, 4 * self.warps)
        if lane < self.blocks:
            _send(values + 4 * self.warp, Int32(barrier.toint()), lane, value)
        arrived = wait_at_most(self.timeout_ns, barrier, (turn >> 1) & 1)
        return select(arrived, self._total(combine, smem_array(values, Float32)), float("nan"))

    def _total(self, combine: Combine, values: cute.Pointer) -> Float32:
        total = Float32(0.0)
        for first in range(0, self.most_warps, 32):
            warp = first + cute.arch.lane_idx()
            sent = warp < self.warps
            total = combine(total, select(sent, values[select(sent, warp, 0)], 0.0))
        return reduce_float(combine, total)


def _send(address: Int32, barrier: Int32, block: Int32, value: Float32) -> None:
    ptx(
        "{ .reg .b32 there, signal; mapa.shared::cluster.u32 there, in0, in2;"
        "mapa.shared::cluster.u32 signal, in1, in2;"
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [there], in3, [signal]; }",
        address, barrier, block, float_bits(value),
    )  # fmt: skip
