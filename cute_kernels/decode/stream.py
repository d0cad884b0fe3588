"""Streams a block's units: a window at a time, in rounds of one item for each warp.

The warp that has a unit's last item adds the unit's products in the order of K. So a row's bits do not
depend on where its unit fell among the warps, which the other rows' routing decides.
"""

from collections.abc import Callable

import cutlass
from cutlass import Boolean, Float32, Int32, cute

from cute_kernels.decode import hints, items, rows
from cute_kernels.decode.context import Context, Item, Units, Window
from cute_kernels.gemm import product
from cute_kernels.gemm.product import Terms
from cute_kernels.numerics.vectors import add
from cute_kernels.primitives import memory
from cute_kernels.primitives.scalar import divide, pack, select
from cute_kernels.primitives.warp import count_lanes
from cute_kernels.specs.base import VECTOR
from cute_kernels.specs.decode import WARPS

Writer = Callable[[Int32, Int32, Int32, Boolean], None]  # of a row's column: a 16-bit value, if wanted


def _sums_of(c: Context, index: Int32) -> cute.Tensor:
    """With one token, a quad's lanes have the same sums."""
    count, own = 2 * len(c.own_tokens()), c.lane >> 2 if c.spec.lone else c.lane
    address = c.shared + c.spec.layout.sums + index * c.spec.sums_bytes + 4 * count * own
    return cute.make_tensor(memory.shared_array(address, Float32, align=4 * count), cute.make_layout(count))


def _store_sums(c: Context, index: Int32, sums: list[Float32]) -> None:
    held = cute.make_rmem_tensor(len(sums), Float32)
    for i, value in enumerate(sums):
        held[i] = value
    _sums_of(c, index).store(held.load())


def _load_sums(c: Context, index: Int32) -> list[Float32]:
    values = _sums_of(c, index).load()
    return [values[i] for i in range(2 * len(c.own_tokens()))]


def _channel_terms(c: Context, item: Item) -> list[Terms]:
    columns = [(c.lane >> 2) + (0 if c.spec.gated else VECTOR * half) for half in range(2)]
    return [product.load_channel_terms(c, item.work, columns[half], half) for half in range(2)]


def _emit(c: Context, item: Item, sums: list[Float32], terms: list[Terms], write: Writer) -> None:
    tokens = c.own_tokens()
    for i, token in enumerate(tokens):
        row, totals = item.work.row(token), sums[i :: len(tokens)]
        weight = {"weight": c.weight_of_row[row]} if c.spec.weighting else {}
        for halves in [(0, 1)] if c.spec.gated else [(0,), (1,)]:
            value = product.output(c, [totals[h] for h in halves], [terms[h] for h in halves], weight)
            column = item.work.first_column + VECTOR * halves[0] + (c.lane >> 2)
            wanted = (token < item.work.rows) & (column < c.columns.end)
            write(row, column, pack(c.spec.dtype, value, value), wanted)


@cute.jit
def _finish(c: Context, item: Item, first: Int32, terms: list[Terms], write: Writer) -> None:
    """A unit that goes on in the next round leaves its sums so far, in one of two places by turns."""
    turn = divide(first, WARPS)[0] & 1
    sums = [select(item.chunk > c.warp, value, 0.0) for value in _load_sums(c, WARPS + turn)]
    for warp in cutlass.range(cutlass.max(0, c.warp - item.chunk), c.warp + 1, unroll=4):
        sums = add(sums, _load_sums(c, warp))
    if item.chunk == c.chunks.value - 1:
        _emit(c, item, sums, terms, write)
    else:
        _store_sums(c, WARPS + 1 - turn, sums)


@cute.jit
def _run_rounds(c: Context, window: Window, last: Boolean, scale_bits: Int32, write: Writer) -> None:
    for first in cutlass.range(0, window.items, WARPS, unroll=1):
        if c.spec.gather and last & (first + WARPS >= window.items):
            hints.give(c)
        index = first + c.warp
        item, busy = c.locate(window, cutlass.min(index, window.items - 1)), index < window.items
        terms, sums = _channel_terms(c, item), [Float32(0.0)] * (2 * len(c.own_tokens()))
        if busy:
            sums = items.multiply(c, window, item, scale_bits)
            scale_bits = items.load(c, window, index + WARPS)
        if first > 0:  # the last round's sums have been read
            cute.arch.sync_threads()
        _store_sums(c, c.warp, sums)
        cute.arch.sync_threads()
        if busy & ((item.chunk == c.chunks.value - 1) | (c.warp == WARPS - 1)):
            _finish(c, item, first, terms, write)


def _next_window(c: Context, units: Units) -> tuple[Window, Units]:
    """As many groups as fit, and the units that are then left."""
    tiles, own = c.columns.tiles.value, c.work(cutlass.min(units.group + c.lane, c.spec.slots - 1))
    first_row = c.work(units.group).first_row
    rows_so_far = own.first_row + own.rows - first_row
    groups = count_lanes((c.lane * tiles < units.end) & (rows_so_far <= c.window.rows))
    count = (cutlass.min(units.end, groups * tiles) - units.first) * c.chunks.value
    height = cute.arch.shuffle_sync(rows_so_far, groups - 1)
    window = Window(*map(cute.arch.make_warp_uniform, [units.group, units.first, count, first_row, height]))
    return window, Units(units.group + groups, Int32(0), units.end - groups * tiles)


def _run_window(
    c: Context, window: Window, last: Boolean, started: rows.Started | None, write: Writer
) -> None:
    scale_bits = items.load(c, window, c.warp)
    if started is None:
        cute.arch.griddepcontrol_wait()
        started = rows.start(c, window)
    rows.finish(c, window, started)
    _run_rounds(c, window, last, scale_bits, write)


def start_one_row(c: Context) -> rows.Started:
    """The one token's x need not wait for the routing."""
    return rows.start(c, Window(*map(Int32, [0, 0, 0, 0, 1])))


def run_at_once(c: Context, units: Units, height: Int32, started: rows.Started | None, write: Writer) -> None:
    """For an input whose `height` rows are known to fit in one window."""
    window = Window(units.group, units.first, (units.end - units.first) * c.chunks.value, Int32(0), height)
    _run_window(c, window, Boolean(True), started, write)


@cute.jit
def run(c: Context, units: Units, write: Writer) -> None:
    """The second kernel's first weights are on their way before it waits for h."""
    while units.first < units.end:
        window, units = _next_window(c, units)
        started = rows.start(c, window) if cutlass.const_expr(c.spec.gather) else None
        _run_window(c, window, units.end <= 0, started, write)
