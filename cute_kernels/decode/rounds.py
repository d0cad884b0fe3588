"""Runs a window's items in rounds of one item for each warp.

The warp that has a unit's last item adds the unit's products in the order of K. So a row's bits do not
depend on where its unit fell among the warps, which the other rows' routing decides.
"""

import cutlass
from cutlass import Boolean, Float32, Int32, cute

from cute_kernels.decode import hints, items, loads
from cute_kernels.decode.context import Context, Item, Window
from cute_kernels.decode.outputs import Writer, channel_terms, emit
from cute_kernels.matmul.terms import Terms
from cute_kernels.numerics.vectors import add
from cute_kernels.primitives import memory
from cute_kernels.primitives.scalar import divide, select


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


@cute.jit
def _finish(ctx: Context, item: Item, first: Int32, terms: list[Terms], write: Writer) -> None:
    """Adds up a unit's items. If it goes on in the next round, its total is kept in one of two buffers."""
    turn = divide(first, ctx.spec.warps)[0] & 1
    acc = [select(item.chunk > ctx.warp, value, 0.0) for value in _load_acc(ctx, ctx.spec.warps + turn)]
    for warp in cutlass.range(cutlass.max(0, ctx.warp - item.chunk), ctx.warp + 1, unroll=4):
        acc = add(acc, _load_acc(ctx, warp))
    if item.chunk == ctx.chunks.value - 1:
        emit(ctx, item.work, acc, terms, write)
    else:
        _store_acc(ctx, ctx.spec.warps + 1 - turn, acc)


@cute.jit
def run(ctx: Context, window: Window, last: Boolean, scale_bits: Int32, write: Writer) -> None:
    for first in cutlass.range(0, window.items, ctx.spec.warps, unroll=1):
        if ctx.spec.gather and last & (first + ctx.spec.warps >= window.items):
            hints.signal(ctx)
        index = first + ctx.warp
        item = ctx.locate(window, cutlass.min(index, window.items - 1))
        busy = index < window.items
        terms = channel_terms(ctx, item.work)
        acc = [Float32(0.0)] * (2 * len(ctx.own_rows()))
        if busy:
            acc = items.multiply(ctx, window, item, scale_bits)
            scale_bits = loads.load(ctx, window, index + ctx.spec.warps)
        if first > 0:  # the last round's accumulators have been read
            cute.arch.sync_threads()
        _store_acc(ctx, ctx.warp, acc)
        cute.arch.sync_threads()
        if busy & ((item.chunk == ctx.chunks.value - 1) | (ctx.warp == ctx.spec.warps - 1)):
            _finish(ctx, item, first, terms, write)
