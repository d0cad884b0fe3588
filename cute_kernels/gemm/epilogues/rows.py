"""Where the output's rows and their scales go."""

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from cute_kernels.gemm.context import Context
from cute_kernels.primitives import memory
from cute_kernels.primitives.scalar import divide
from cute_kernels.specs.base import VECTOR
from cute_kernels.specs.formats import SCALE_BLOCK


def write_vector(ctx: Context, row: Int32, byte: Int32, words: memory.Vector, wanted: Boolean) -> None:
    if ctx.spec.atomic:
        memory.atomic_add_vector(ctx.spec.out_dtype, ctx.output_address(row, byte), words, wanted)
    else:
        memory.store_vector(ctx.output_address(row, byte), words, wanted)


def store_block_scale(ctx: Context, row: Int32, column: Int32, scale: Float32, wanted: Boolean) -> None:
    index = Int64(divide(column, SCALE_BLOCK)[0]) * Int64(ctx.params.rows) + Int64(row)
    memory.store_word(ctx.params.out_scales + 4 * index, scale, wanted)


@cute.jit
def zero_skipped_rows(ctx: Context, warp: Int32, warps: int) -> None:
    """Writes zeros for the tokens that no expert took, since a scattering GEMM makes the layer's output."""
    params, block, blocks = ctx.params, cute.arch.block_idx()[0], cute.arch.grid_dim()[0]
    for row in range(ctx.scheduler.served_rows() + block * warps + warp, params.rows, blocks * warps):
        token = ctx.token_of(row)
        # All lanes loop alike. A loop that they leave apart makes the portable mainloop spill.
        for first in cutlass.range(0, params.columns, 32 * VECTOR, unroll=1):
            column = first + cute.arch.lane_idx() * VECTOR
            memory.store_vector(
                ctx.output_address(token, 2 * column), [Int32(0)] * 4, column < params.columns
            )
