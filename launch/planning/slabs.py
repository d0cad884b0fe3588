"""Bounds the scratch for the experts' rows, which are made and summed a slab of columns at a time."""

from typing import NamedTuple

from cute_kernels.specs.base import ceil_div, round_up

_BYTES = 512 * 2**20  # that a slab may take, or twice the output's if that is more
_STEP = 256  # columns: whole tiles, and whole blocks of scales


class Slab(NamedTuple):
    number: int
    first: int
    columns: int


def _budget(tokens: int, hidden: int) -> int:
    return max(_BYTES, 4 * tokens * hidden)


def slabs_of(tokens: int, top_k: int, hidden: int) -> list[Slab]:
    """As few as fit. Only the last may be narrower."""
    count = max(1, ceil_div(2 * tokens * top_k * hidden, _budget(tokens, hidden)))
    width = round_up(ceil_div(hidden, count), _STEP)
    return [Slab(i, first, min(width, hidden - first)) for i, first in enumerate(range(0, hidden, width))]


def most_bytes(tokens: int, top_k: int, hidden: int) -> list[int]:
    """For up to this many tokens: of a slab, and of the sums that a norm or an allreduce then reads."""
    rows, budget = tokens * top_k, _budget(tokens, hidden)
    whole = 2 * rows * hidden
    return [whole] if whole <= budget else [min(whole, budget + 2 * rows * _STEP), 2 * tokens * hidden]
