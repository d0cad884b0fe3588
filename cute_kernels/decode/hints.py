"""Times the second kernel's first loads. Were they early, they would delay h, and then leave memory idle.

Only the speed depends on a hint, so one may be stale or late, and needs no initial value.
"""

from cutlass import Int32, cute

from cute_kernels.decode.context import Context
from cute_kernels.primitives import memory
from cute_kernels.primitives.scalar import select

_MOST_POLLS = 256


def withdraw(c: Context) -> None:
    memory.store_word(c.hint, Int32(0), c.thread == 0)


def give(c: Context) -> None:
    memory.store_word(c.hint, Int32(1), c.thread == 0)


@cute.jit
def await_one(c: Context) -> None:
    """From the first kernel's block of the same number, which is running or has ended."""
    polls = select(c.warp > 0, Int32(_MOST_POLLS), 0)
    while polls < _MOST_POLLS:
        polls = select(memory.load_word_from_l2(c.hint) == 0, polls + 1, _MOST_POLLS)
    cute.arch.sync_threads()
