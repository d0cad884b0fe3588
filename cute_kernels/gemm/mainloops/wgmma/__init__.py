"""Multiplies one tile on Hopper's tensor cores."""

import cutlass
from cutlass import Int32, cute

from cute_kernels.gemm.context import Context
from cute_kernels.gemm.mainloops.wgmma.converting import Converting
from cute_kernels.gemm.mainloops.wgmma.direct import Accumulating, Promoting
from cute_kernels.primitives.pipeline import PipelineState


def _mainloop(ctx: Context, warpgroup: Int32, width: int) -> Converting | Promoting | Accumulating:
    if ctx.spec.converts_weights:
        return Converting(ctx, warpgroup, width)
    return (Promoting if ctx.spec.promotes else Accumulating)(ctx, warpgroup, width)


@cute.jit
def _run_narrowest(
    ctx: Context,
    warpgroup: Int32,
    acc: cute.Tensor,
    widths: tuple[int, ...],
    rows: Int32,
    state: PipelineState,
) -> None:
    """Bisects to the narrowest loop that holds the rows, since a WGMMA's width is part of its opcode."""
    half = len(widths) // 2
    if cutlass.const_expr(half == 0):
        _mainloop(ctx, warpgroup, widths[0]).run(acc, state)
    elif rows <= widths[half - 1]:
        _run_narrowest(ctx, warpgroup, acc, widths[:half], rows, state)
    else:
        _run_narrowest(ctx, warpgroup, acc, widths[half:], rows, state)


def run(ctx: Context, warpgroup: Int32, acc: cute.Tensor, rows: Int32, state: PipelineState) -> None:
    _run_narrowest(ctx, warpgroup, acc, ctx.spec.mma_widths, rows, state)
