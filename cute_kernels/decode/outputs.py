"""Turns a unit's finished accumulators into outputs."""

import itertools
from collections.abc import Callable

from cutlass import Boolean, Float32, Int32

from cute_kernels.decode.context import Context
from cute_kernels.matmul.context import WorkTile
from cute_kernels.matmul.terms import Terms, channel_term_pointer, load_channel_terms, output_value
from cute_kernels.primitives.memory import prefetch_to_l2
from cute_kernels.primitives.scalar import pack
from cute_kernels.specs.base import VECTOR

Writer = Callable[[Int32, Int32, Int32, Boolean], None]  # of a row's column: a 16-bit value, if wanted


def _own_column(ctx: Context, half: int) -> Int32:
    return (ctx.lane >> 2) + (0 if ctx.spec.gated else VECTOR * half)


def channel_terms(ctx: Context, work: WorkTile) -> list[Terms]:
    return [load_channel_terms(ctx, work, _own_column(ctx, half), half) for half in range(2)]


def prefetch_channel_terms(ctx: Context, work: WorkTile) -> None:
    """Prefetches all but the global scale, whose prefetch measured a microsecond slower than none."""
    names = [name for name in ctx.spec.channel_terms if name != "global_scale"]
    for name, half in itertools.product(names, range(2)):
        prefetch_to_l2(channel_term_pointer(ctx, name, work, _own_column(ctx, half), half).toint())


def emit(ctx: Context, work: WorkTile, acc: list[Float32], terms: list[Terms], write: Writer) -> None:
    tokens = ctx.own_rows()
    for i, token in enumerate(tokens):
        row, totals = work.row(token), acc[i :: len(tokens)]
        weight = {"weight": ctx.weight_of_row[row]} if ctx.spec.weighting else {}
        for halves in [(0, 1)] if ctx.spec.gated else [(0,), (1,)]:
            value = output_value(ctx, [totals[h] for h in halves], [terms[h] for h in halves], weight)
            column = work.first_column + VECTOR * halves[0] + (ctx.lane >> 2)
            wanted = (token < work.rows) & (column < ctx.columns.end)
            write(row, column, pack(ctx.spec.out_dtype, value, value), wanted)
