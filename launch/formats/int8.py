"""Symmetric INT8 weights, with a scale for each 128 x 128 block or each row."""

import torch

from launch.formats.eight_bit import EightBit
from launch.formats.scales import PerBlock, PerChannel


class Int8(EightBit):
    label = "INT8"
    element = "int8"
    dtypes = (torch.int8,)
    input_quants = ("auto", "none")


INT8_BLOCK = Int8("int8_block", PerBlock())
INT8_CHANNEL = Int8("int8_channel", PerChannel())
