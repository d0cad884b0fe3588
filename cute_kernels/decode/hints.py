"""Times GEMM2's first loads. Were they early, they would delay h, and then leave memory idle.

Only the speed depends on a hint, so one may be stale or late, and needs no initial value.
"""

from cutlass import Boolean, Int32, Int64, cute

from cute_kernels.decode.context import Context
from cute_kernels.primitives import memory
from cute_kernels.primitives.scalar import select
from cute_kernels.specs.decode import HINT_BYTES, HINTS

_MOST_POLLS = 256


def _own_hint(ctx: Context) -> Int64:
    return memory.row_address(ctx.hints, cute.arch.block_idx()[0] & (HINTS - 1), Int32(HINT_BYTES))


def clear(ctx: Context) -> None:
    memory.store_word(_own_hint(ctx), Int32(0), ctx.thread == 0)


def signal(ctx: Context, wanted: Boolean | bool = True) -> None:
    memory.store_word(_own_hint(ctx), Int32(1), (ctx.thread == 0) & wanted)


@cute.jit
def wait_for_signal(ctx: Context) -> None:
    """Polls, for a bounded time, the hint of GEMM1's block of the same number, which has started."""
    polls = select(ctx.warp > 0, Int32(_MOST_POLLS), 0)
    while polls < _MOST_POLLS:
        polls = select(memory.load_word_from_l2(_own_hint(ctx)) == 0, polls + 1, _MOST_POLLS)
    cute.arch.sync_threads()
