"""Cuts the output into slabs of columns: to bound the rows' scratch, or to add them in L2."""

from cute_kernels.specs.base import ceil_div, round_up
from cute_kernels.specs.routing import COUNTERS
from launch.problem.gpu import Gpu
from launch.problem.shape import LayerShape

_SCRATCH_BYTES = 512 * 2**20  # that a slab's rows may take, or twice the output's if that is more
_MOST_SLABS = COUNTERS - 2  # each has a counter, and GEMM1 has two
_STEP = 256  # columns: whole tiles, and whole blocks of scales
_MOST_ATOMIC_SPILL = 4  # times what stays in L2. A larger slab is added in memory, which loses to a sum.


def _width(hidden: int, count: int) -> int:
    return min(hidden, round_up(ceil_div(hidden, max(1, min(count, _MOST_SLABS))), _STEP))


def stored_slab_columns(shape: LayerShape, tokens: int) -> int:
    """Returns the width of the fewest slabs whose routed rows fit in the scratch.

    A shared expert's rows come on top, as its output would if it had launches of its own.
    """
    output_bytes = 2 * tokens * shape.hidden
    return _width(shape.hidden, ceil_div(shape.top_k * output_bytes, max(_SCRATCH_BYTES, 2 * output_bytes)))


def atomic_slab_columns(gpu: Gpu, shape: LayerShape, tokens: int) -> int | None:
    """Returns the width of slabs that L2 can hold while rows are added to them, or None if there is none.

    Each slab reads all of h again, so it is kept about twice as wide as h, or wider.
    """
    resident = gpu.resident_l2_bytes
    count = min(ceil_div(2 * tokens * shape.hidden, resident), shape.hidden // (2 * shape.intermediate))
    columns = _width(shape.hidden, count)
    return columns if 2 * tokens * columns <= _MOST_ATOMIC_SPILL * resident else None
