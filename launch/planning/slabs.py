"""Cuts the output into slabs of columns: to bound the rows' scratch, or to add them in L2."""

from typing import NamedTuple

from cute_kernels.specs.base import ceil_div, round_up
from cute_kernels.specs.routing import COUNTERS
from launch.planning.tactic import LayerShape

_BYTES = 512 * 2**20  # that a slab may take, or twice the output's if that is more
_CACHED_BYTES = 16 * 2**20  # of the output, that stay in L2 while weights stream past
_MOST_ADDED_BYTES = 64 * 2**20  # beyond these, adding goes to memory, and loses to a sum of stored rows
_STEP = 256  # columns: whole tiles, and whole blocks of scales


class Slab(NamedTuple):
    number: int
    first: int
    columns: int


def _budget(tokens: int, hidden: int) -> int:
    return max(_BYTES, 4 * tokens * hidden)


def _cut(hidden: int, count: int) -> list[Slab]:
    """Only the last may be narrower."""
    width = round_up(ceil_div(hidden, max(1, min(count, COUNTERS - 1))), _STEP)
    return [Slab(i, first, min(width, hidden - first)) for i, first in enumerate(range(0, hidden, width))]


def added_columns(tokens: int, hidden: int, intermediate: int) -> int:
    """Each slab reads all of h again, so it is kept about twice as wide as h, or wider."""
    count = min(ceil_div(2 * tokens * hidden, _CACHED_BYTES), hidden // (2 * intermediate))
    return _cut(hidden, count)[0].columns


def adding_pays(shape: LayerShape, tokens: int) -> bool:
    columns = added_columns(tokens, shape.hidden, shape.intermediate)
    return shape.top_k > 1 and 2 * tokens * columns <= _MOST_ADDED_BYTES


def stays_cached(rows: int, columns: int) -> bool:
    """Whether L2 can hold these 16-bit rows until the next launch reads them."""
    return 2 * rows * columns <= 1.5 * _CACHED_BYTES


def slabs_of(tokens: int, top_k: int, hidden: int) -> list[Slab]:
    """As few as fit."""
    return _cut(hidden, ceil_div(2 * tokens * top_k * hidden, _budget(tokens, hidden)))


def most_bytes(tokens: int, top_k: int, hidden: int) -> list[int]:
    """For up to this many tokens: of a slab, and of the sums that a norm or an allreduce then reads."""
    rows, budget = tokens * top_k, _budget(tokens, hidden)
    whole = 2 * rows * hidden
    return [whole] if whole <= budget else [min(whole, budget + 2 * rows * _STEP), 2 * tokens * hidden]
