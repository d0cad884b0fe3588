"""Short ways to write a matmul's formats in a spec."""

from cute_kernels.specs.formats import ActivationFormat, Scales, WeightFormat
from cute_kernels.specs.matmul import Activation

SILU = Activation("silu", "first", clamped=False)
BY_BLOCK, STATIC = ActivationFormat("e4m3", "block"), ActivationFormat("e4m3", "static")

BLOCK_FP8 = WeightFormat("e4m3", Scales(128, 128))
UE8M0_FP8 = WeightFormat("e4m3", Scales(128, 128, "ue8m0"))
FP8, INT8 = WeightFormat("e4m3", Scales(1, None)), WeightFormat("int8", Scales(1, None))


def operands(dtype="bfloat16", weights=None, weight_only=False):
    """Returns the fields of a `MatmulSpec` that name its types."""
    multiplied = ActivationFormat(dtype)
    if weights and not weight_only:
        multiplied = ActivationFormat(weights.element, "block" if weights.by_block else "token")
    return {"out_dtype": dtype, "weights": weights or WeightFormat(dtype), "input": multiplied}
