"""Where the output's rows and their scales go."""

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from cute_kernels.gemm.context import Context
from cute_kernels.gemm.product import address_of, token_of
from cute_kernels.primitives import memory
from cute_kernels.primitives.scalar import divide
from cute_kernels.specs.base import VECTOR
from cute_kernels.specs.quantize import BLOCK


def write_vector(c: Context, row: Int32, byte: Int32, words: memory.Vector, wanted: Boolean) -> None:
    if c.spec.adds:
        memory.add_vector(c.spec.dtype, address_of(c, row, byte), words, wanted)
    else:
        memory.store_vector(address_of(c, row, byte), words, wanted)


def store_block_scale(c: Context, row: Int32, column: Int32, scale: Float32, wanted: Boolean) -> None:
    at = Int64(divide(column, BLOCK)[0]) * Int64(c.p.rows) + Int64(row)
    memory.store_word(c.p.out_scales + 4 * at, scale, wanted)


@cute.jit
def zero_skipped_rows(c: Context, warp: Int32, warps: int) -> None:
    """A scattering GEMM writes the layer's output, so it owes zeros to tokens that no expert took."""
    p, block, blocks = c.p, cute.arch.block_idx()[0], cute.arch.grid_dim()[0]
    for row in range(c.scheduler.served_rows() + block * warps + warp, p.rows, blocks * warps):
        token = token_of(c, row)
        # All lanes loop alike. A loop that they leave apart makes the portable mainloop spill.
        for first in cutlass.range(0, p.columns, 32 * VECTOR, unroll=1):
            column = first + cute.arch.lane_idx() * VECTOR
            memory.store_vector(address_of(c, token, 2 * column), [Int32(0)] * 4, column < p.columns)
