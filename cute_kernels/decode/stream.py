"""Streams a block's units, a window at a time."""

import cutlass
from cutlass import Boolean, Int32, cute

from cute_kernels.decode import free_run, inputs, loads, rounds
from cute_kernels.decode.context import Context, Units, Window
from cute_kernels.decode.outputs import Writer
from cute_kernels.primitives.warp import count_lanes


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
    scale_bits = loads.load(ctx, window, ctx.warp)
    if started is None:
        cute.arch.griddepcontrol_wait()
        started = inputs.start(ctx, window)
    inputs.finish(ctx, window, started)
    if ctx.spec.refills:
        free_run.run(ctx, window, write)
    else:
        rounds.run(ctx, window, last, scale_bits, write)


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
