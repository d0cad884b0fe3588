"""Which of the hosts' block scales mean what ours do."""

from collections.abc import Sequence

from torch import Tensor

from cute_kernels.specs.base import ceil_div
from cute_kernels.specs.quantize import BLOCK


def check_blocks(block: Sequence[int], w13: Tensor, halves: bool) -> None:
    """The hosts count blocks down all of `w13`. We do so only if that makes fewer than counting by halves."""
    if tuple(block) != (BLOCK, BLOCK):
        raise ValueError(f"its scales are for blocks of {list(block)}; only [{BLOCK}, {BLOCK}] is supported")
    half = w13.shape[1] // 2
    if halves and half % BLOCK and ceil_div(2 * half, BLOCK) == 2 * ceil_div(half, BLOCK):
        raise ValueError(f"with I={half}, its scales do not show whether a block spans gate and up")
