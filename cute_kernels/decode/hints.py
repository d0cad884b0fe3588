"""Times GEMM2's first loads. Were they early, they would delay h, and then leave memory idle.

Only the speed depends on a hint, so one may be stale or late, and needs no initial value.
"""

from cutlass import Int32, cute

from cute_kernels.decode.context import Context
from cute_kernels.primitives import memory
from cute_kernels.primitives.scalar import select

_MOST_POLLS = 256


def clear(ctx: Context) -> None:
    memory.store_word(ctx.hint, Int32(0), ctx.thread == 0)


def signal(ctx: Context) -> None:
    memory.store_word(ctx.hint, Int32(1), ctx.thread == 0)


@cute.jit
def wait_for_signal(ctx: Context) -> None:
    """Polls, for a bounded time, the hint of GEMM1's block of the same number, which has started."""
    polls = select(ctx.warp > 0, Int32(_MOST_POLLS), 0)
    while polls < _MOST_POLLS:
        polls = select(memory.load_word_from_l2(ctx.hint) == 0, polls + 1, _MOST_POLLS)
    cute.arch.sync_threads()
