"""e4m3 weights, with a scale for each 128 x 128 block, each matrix or each row."""

import torch

from launch.formats.eight_bit import EightBit
from launch.formats.scales import PerBlock, PerChannel, PerTensor


class Fp8(EightBit):
    label = "FP8"
    element = "e4m3"
    dtypes = (torch.float8_e4m3fn,)
    input_quants = ("auto", "none", "fp8")


FP8_BLOCK = Fp8("fp8_block", PerBlock())
FP8_TENSOR = Fp8("fp8_tensor", PerTensor(), takes_static_scales=True)
FP8_CHANNEL = Fp8("fp8_channel", PerChannel(), takes_static_scales=True)
