"""Short ways to write a matmul's formats in a spec."""

from cute_kernels.specs.formats import ActivationFormat, Scales, WeightFormat
from cute_kernels.specs.matmul import Activation

SILU = Activation("silu", "first", clamped=False)
BY_BLOCK, STATIC = ActivationFormat("e4m3", "block"), ActivationFormat("e4m3", "static")
INTERLEAVED = ActivationFormat("bfloat16", interleaved=True)
FP8_INTERLEAVED = ActivationFormat("e4m3", "token", interleaved=True)

BLOCK_FP8 = WeightFormat("e4m3", Scales(128, 128))
UE8M0_FP8 = WeightFormat("e4m3", Scales(128, 128, "ue8m0"))
FP8, INT8 = WeightFormat("e4m3", Scales(1, None)), WeightFormat("int8", Scales(1, None))
BLOCK_INT8 = WeightFormat("int8", Scales(128, 128, "bfloat16"))
MXFP8 = WeightFormat("e4m3", Scales(1, 32, "ue8m0", alignment=4))
MXFP4 = WeightFormat("e2m1", Scales(1, 32, "ue8m0", alignment=1))
NVFP4 = WeightFormat("e2m1", Scales(1, 16, "e4m3", alignment=8), global_scale=True)
INT4 = WeightFormat("int4", Scales(1, 128, "float16", alignment=4), zero_points=True)
SYMMETRIC_INT4 = WeightFormat("int4", Scales(1, 32, "bfloat16", alignment=8))


def operands(dtype="bfloat16", weights=None, weight_only=False):
    """Returns the fields of a `MatmulSpec` that name its types."""
    is_four_bit = weights is not None and weights.bits == 4
    multiplied = ActivationFormat(dtype, interleaved=is_four_bit)
    if is_four_bit and not weight_only:
        multiplied = FP8_INTERLEAVED
    elif weights and not weight_only:
        multiplied = ActivationFormat(weights.element, "block" if weights.by_block else "token")
    return {"out_dtype": dtype, "weights": weights or WeightFormat(dtype), "input": multiplied}
