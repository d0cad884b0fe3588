"""Where the operands' scales lie in global memory."""

import cutlass
from cutlass import Float32, Int32, Int64, Uint8, Uint16

from cute_kernels.matmul.context import Matmul, WorkTile
from cute_kernels.primitives.memory import global_array, load_word
from cute_kernels.primitives.scalar import FP32_MANTISSA_BITS, bits_float, divide, divide_up, select, unpack
from cute_kernels.specs.formats import SCALE_BYTES
from cute_kernels.specs.matmul import SLICE

_SMALLEST_UE8M0 = 1 << 22  # the bits of 2**-127, which is subnormal in fp32


def clamp_block(ctx: Matmul, block: Int32) -> Int32:
    """Returns the index of a scale block along K. Past K the operands are zero, so the last one serves."""
    return cutlass.min(block, divide_up(ctx.params.depth, SLICE) - 1)


def weight_scale_index(ctx: Matmul, work: WorkTile, column: Int32, half: Int32 | int) -> Int32:
    """Returns the index of the first scale of a tile's column. `half` picks a row of a gated pair."""
    layout, scales = ctx.params.weight_scales, ctx.spec.weights.scales
    row = cutlass.min(work.first_column + column, ctx.params.columns - 1) * layout.column_step
    if ctx.spec.gated:
        row += half * layout.pair_step
    if scales and scales.rows > 1:
        row = divide(row, scales.rows)[0]
    return work.expert * layout.expert_stride + row * layout.row_stride


def token_scale_address(ctx: Matmul, token: Int32) -> Int64:
    return ctx.params.x_scales.base + 4 * Int64(token) * ctx.params.x_scales.row_stride


def weight_scale_dtype(ctx: Matmul) -> str:
    assert ctx.spec.weights.scales is not None
    return ctx.spec.weights.scales.dtype


def load_weight_scale(ctx: Matmul, work: WorkTile, index: Int32) -> Int32:
    """Returns a scale's bits as they are stored, so that nothing waits for the load yet."""
    base, size = ctx.base_of("weight_scales", work), SCALE_BYTES[weight_scale_dtype(ctx)]
    if size == 4:
        return load_word(base + 4 * Int64(index))
    return Int32(global_array(base, Uint8 if size == 1 else Uint16)[index])


def weight_scale_value(ctx: Matmul, bits: Int32) -> Float32:
    dtype = weight_scale_dtype(ctx)
    if dtype == "ue8m0":
        return bits_float(select(bits > 0, bits << FP32_MANTISSA_BITS, _SMALLEST_UE8M0))
    return bits_float(bits) if dtype == "float32" else unpack(dtype, bits)[0]


def load_static_output_scale(ctx: Matmul) -> Float32 | None:
    output = ctx.spec.converted_output
    return global_array(ctx.params.out_scales, Float32)[0] if output and output.scope == "static" else None
