"""Streams a block's units: a window at a time, in rounds of one item for each warp.

The warp that has a unit's last item adds the unit's products in the order of K. So a row's bits do not
depend on where its unit fell among the warps, which the other rows' routing decides.
"""

from collections.abc import Callable

import cutlass
from cutlass import Boolean, Float32, Int32, cute

from cute_kernels.decode import hints, inputs, items
from cute_kernels.decode.context import Context, Item, Units, Window
from cute_kernels.matmul.terms import Terms, load_channel_terms, output_value
from cute_kernels.numerics.vectors import add
from cute_kernels.primitives import memory
from cute_kernels.primitives.scalar import divide, pack, select
from cute_kernels.primitives.warp import count_lanes
from cute_kernels.specs.base import VECTOR
from cute_kernels.specs.decode import WARPS

Writer = Callable[[Int32, Int32, Int32, Boolean], None]  # of a row's column: a 16-bit value, if wanted


def _acc_of(ctx: Context, index: Int32) -> cute.Tensor:
    """Returns the lane's part of a set of accumulators. With one token, a quad's lanes share theirs."""
    count = 2 * len(ctx.own_rows())
    own = ctx.lane >> 2 if ctx.spec.single_token else ctx.lane
    address = ctx.smem + ctx.spec.smem.acc + index * ctx.spec.acc_bytes + 4 * count * own
    return cute.make_tensor(memory.smem_array(address, Float32, align=4 * count), cute.make_layout(count))


def _store_acc(ctx: Context, index: Int32, acc: list[Float32]) -> None:
    held = cute.make_rmem_tensor(len(acc), Float32)
    for i, value in enumerate(acc):
        held[i] = value
    _acc_of(ctx, index).store(held.load())


def _load_acc(ctx: Context, index: Int32) -> list[Float32]:
    values = _acc_of(ctx, index).load()
    return [values[i] for i in range(2 * len(ctx.own_rows()))]


def _channel_terms(ctx: Context, item: Item) -> list[Terms]:
    columns = [(ctx.lane >> 2) + (0 if ctx.spec.gated else VECTOR * half) for half in range(2)]
    return [load_channel_terms(ctx, item.work, columns[half], half) for half in range(2)]


def _emit(ctx: Context, item: Item, acc: list[Float32], terms: list[Terms], write: Writer) -> None:
    tokens = ctx.own_rows()
    for i, token in enumerate(tokens):
        row, totals = item.work.row(token), acc[i :: len(tokens)]
        weight = {"weight": ctx.weight_of_row[row]} if ctx.spec.weighting else {}
        for halves in [(0, 1)] if ctx.spec.gated else [(0,), (1,)]:
            value = output_value(ctx, [totals[h] for h in halves], [terms[h] for h in halves], weight)
            column = item.work.first_column + VECTOR * halves[0] + (ctx.lane >> 2)
            wanted = (token < item.work.rows) & (column < ctx.columns.end)
            write(row, column, pack(ctx.spec.out_dtype, value, value), wanted)


@cute.jit
def _finish(ctx: Context, item: Item, first: Int32, terms: list[Terms], write: Writer) -> None:
    """Adds up a unit's items. If it goes on in the next round, its total is kept in one of two buffers."""
    turn = divide(first, WARPS)[0] & 1
    acc = [select(item.chunk > ctx.warp, value, 0.0) for value in _load_acc(ctx, WARPS + turn)]
    for warp in cutlass.range(cutlass.max(0, ctx.warp - item.chunk), ctx.warp + 1, unroll=4):
        acc = add(acc, _load_acc(ctx, warp))
    if item.chunk == ctx.chunks.value - 1:
        _emit(ctx, item, acc, terms, write)
    else:
        _store_acc(ctx, WARPS + 1 - turn, acc)


@cute.jit
def _run_rounds(ctx: Context, window: Window, last: Boolean, scale_bits: Int32, write: Writer) -> None:
    for first in cutlass.range(0, window.items, WARPS, unroll=1):
        if ctx.spec.gather and last & (first + WARPS >= window.items):
            hints.signal(ctx)
        index = first + ctx.warp
        item = ctx.locate(window, cutlass.min(index, window.items - 1))
        busy = index < window.items
        terms = _channel_terms(ctx, item)
        acc = [Float32(0.0)] * (2 * len(ctx.own_rows()))
        if busy:
            if cutlass.const_expr(ctx.spec.refills):
                acc = items.multiply_and_refill(ctx, window, item, index + WARPS)
            else:
                acc = items.multiply(ctx, window, item, scale_bits)
                scale_bits = items.load(ctx, window, index + WARPS)
        if first > 0:  # the last round's accumulators have been read
            cute.arch.sync_threads()
        _store_acc(ctx, ctx.warp, acc)
        cute.arch.sync_threads()
        if busy & ((item.chunk == ctx.chunks.value - 1) | (ctx.warp == WARPS - 1)):
            _finish(ctx, item, first, terms, write)


def _next_window(ctx: Context, units: Units) -> tuple[Window, Units]:
    """Returns a window of as many row tiles as fit, and the units that are then left."""
    column_tiles = ctx.columns.column_tiles.value
    own = ctx.work(cutlass.min(units.row_tile + ctx.lane, ctx.spec.slots - 1))
    first_row = ctx.work(units.row_tile).first_row
    rows_so_far = own.first_row + own.rows - first_row
    row_tiles = count_lanes((ctx.lane * column_tiles < units.end) & (rows_so_far <= ctx.window.rows))
    count = (cutlass.min(units.end, row_tiles * column_tiles) - units.first) * ctx.chunks.value
    height = cute.arch.shuffle_sync(rows_so_far, row_tiles - 1)
    window = Window(
        *map(cute.arch.make_warp_uniform, [units.row_tile, units.first, count, first_row, height])
    )
    return window, Units(units.row_tile + row_tiles, Int32(0), units.end - row_tiles * column_tiles)


def _run_window(
    ctx: Context, window: Window, last: Boolean, started: inputs.Started | None, write: Writer
) -> None:
    scale_bits = items.load(ctx, window, ctx.warp)
    if started is None:
        cute.arch.griddepcontrol_wait()
        started = inputs.start(ctx, window)
    inputs.finish(ctx, window, started)
    _run_rounds(ctx, window, last, scale_bits, write)


def start_one_row(ctx: Context) -> inputs.Started:
    """Starts loading a single token's x, which need not wait for the routing."""
    return inputs.start(ctx, Window(*map(Int32, [0, 0, 0, 0, 1])))


def run_at_once(
    ctx: Context, units: Units, height: Int32, started: inputs.Started | None, write: Writer
) -> None:
    """Runs the units in one window, which is known to hold all `height` rows of their input."""
    window = Window(
        units.row_tile, units.first, (units.end - units.first) * ctx.chunks.value, Int32(0), height
    )
    _run_window(ctx, window, Boolean(True), started, write)


@cute.jit
def run(ctx: Context, units: Units, write: Writer) -> None:
    """Runs the units, a window at a time. GEMM2's first weights are on their way before it waits for h."""
    while units.first < units.end:
        window, units = _next_window(ctx, units)
        started = inputs.start(ctx, window) if cutlass.const_expr(ctx.spec.gather) else None
        _run_window(ctx, window, units.end <= 0, started, write)
