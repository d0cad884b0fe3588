"""Lets GEMM2 start on the first experts while GEMM1's last tiles are still running.

GEMM1's blocks end up to a tile's time apart, and each SM that falls free gets a block of GEMM2. Tiles are
numbered by expert, so the first experts' h is usually long done by then. To show that, each of GEMM1's
consumer warps adds one to a counter as it leaves those experts behind.

GEMM2 starts only once all of GEMM1's blocks have, so it polls for no block that is not resident. If its polls
run out, it waits for the whole of GEMM1, as it does before any later expert.
"""

import cutlass
from cutlass import Boolean, Int32, Uint32, cute

from cute_kernels.gemm.context import Context
from cute_kernels.matmul.context import WorkTile
from cute_kernels.primitives import memory, tma

_MOST_POLLS = 2**12
_POLL_NANOSECONDS = 200


@cute.jit
def report(ctx: Context, finished_expert: Int32, following: WorkTile) -> None:
    """Counts a warp of GEMM1 if it has just left the early experts. The end's marker is past all of them."""
    experts, counter, _ = ctx.handover
    if cutlass.const_expr(not ctx.spec.early_weights):
        if (finished_expert < experts) & (Uint32(following.expert) >= Uint32(experts)):
            cute.arch.sync_warp()
            memory.fence_device()
            memory.increment(counter, cute.arch.lane_idx() == 0)


@cute.jit
def begin_consuming(ctx: Context) -> None:
    """Waits for the previous launch, unless that is a GEMM1 which hands over its first experts."""
    if cutlass.const_expr(not ctx.spec.early_weights):  # noqa: SIM114
        cute.arch.griddepcontrol_wait()
    elif ctx.handover.experts == 0:
        cute.arch.griddepcontrol_wait()
    else:
        memory.fence_device()  # which empties L1, as the wait would: it may hold an earlier sort's results


@cute.jit
def _all_have_reported(ctx: Context) -> Boolean:
    _, counter, arrivals = ctx.handover
    polls, count = Int32(0), memory.load_word_acquire(counter)
    while (count != arrivals) & (polls < _MOST_POLLS):
        memory.sleep(_POLL_NANOSECONDS)
        polls, count = polls + 1, memory.load_word_acquire(counter)
    return count == arrivals


@cute.jit
def wait_for_h(ctx: Context, work: WorkTile, ready_experts: Int32) -> Int32:
    """Waits until a tile's rows of h can be read. Takes and returns how many experts' are known to be."""
    if work.expert >= ready_experts:
        ready_experts = ctx.params.experts
        if work.expert < ctx.handover.experts:
            if _all_have_reported(ctx):
                ready_experts = ctx.handover.experts
        if ready_experts == ctx.params.experts:
            cute.arch.griddepcontrol_wait()
        tma.fence_global_async_proxy()
    return ready_experts
