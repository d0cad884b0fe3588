"""Runs all of a team's items with no barrier between them.

With one token, an item's product is only 16 values, so those of all units can wait in shared memory. A unit
has a set of accumulators for each warp that works on it, and these are added at the end, in the order of K.
"""

import cutlass
from cutlass import Float32, Int32, cute

from cute_kernels.decode import hints, items, loads
from cute_kernels.decode.context import Context, Window
from cute_kernels.decode.outputs import Writer, channel_terms, emit, prefetch_channel_terms
from cute_kernels.numerics.vectors import add
from cute_kernels.primitives import memory
from cute_kernels.primitives.scalar import divide, float_bits, select
from cute_kernels.primitives.warp import named_barrier


def _sets_in_unit(ctx: Context) -> Int32:
    return cutlass.min(ctx.chunks.value, ctx.spec.warps)


def _acc_address(ctx: Context, unit: Int32, index: Int32) -> Int32:
    """Returns where a quad has its two values in one set of a unit. Sets count from the memory's end."""
    last = ctx.smem + (ctx.spec.smem_bytes - ctx.spec.acc_bytes) + 8 * (ctx.lane >> 2)
    return last - ctx.spec.acc_bytes * (unit * _sets_in_unit(ctx) + index)


@cute.jit
def _keep(ctx: Context, unit: Int32, chunk: Int32, acc: list[Float32]) -> None:
    """Stores an item's product, or adds it to that of the warp's last item, if that was of the same unit."""
    address = _acc_address(ctx, unit, divide(chunk, ctx.spec.warps)[1])
    if ctx.lane & 3 == 0:
        if chunk >= ctx.spec.warps:
            acc = add(memory.load_smem_floats(address), acc)
        memory.store_smem_words(address, [float_bits(value) for value in acc])


@cute.jit
def _total(ctx: Context, unit: Int32) -> list[Float32]:
    acc = [Float32(0.0)] * 2
    for index in cutlass.range(_sets_in_unit(ctx), unroll=4):
        acc = add(acc, memory.load_smem_floats(_acc_address(ctx, unit, index)))
    return acc


def _own_unit(ctx: Context, units: Int32) -> Int32:
    """Returns the unit that the lane finishes: one of four in its warp, or else the first of them again."""
    first = ctx.spec.warps - 1 - ctx.warp  # the last warps have the fewest items
    own = first + ctx.spec.warps * (ctx.lane & 3)
    return select(own < units, own, first)


@cute.jit
def run(ctx: Context, window: Window, write: Writer) -> None:
    units = ctx.chunks.divide(window.items)[0]
    finishes = ctx.spec.warps - 1 - ctx.warp < units
    if finishes:
        prefetch_channel_terms(ctx, ctx.unit_work(window, _own_unit(ctx, units)))
    for index in cutlass.range(ctx.warp, window.items, ctx.spec.warps, unroll=1):
        if cutlass.const_expr(ctx.spec.gather):
            hints.signal(ctx, index + ctx.spec.warps >= window.items)
        item, following = ctx.locate(window, index), loads.find_source(ctx, window, index + ctx.spec.warps)
        acc = items.multiply_and_refill(ctx, window, item, following)
        _keep(ctx, ctx.chunks.divide(index)[0], item.chunk, acc)
    if finishes:
        own = _own_unit(ctx, units)
        terms = channel_terms(ctx, ctx.unit_work(window, own))
        named_barrier(ctx.spec.threads)
        emit(ctx, ctx.unit_work(window, own), _total(ctx, own), terms, write)
    else:
        named_barrier(ctx.spec.threads)
