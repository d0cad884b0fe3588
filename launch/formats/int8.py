"""Symmetric INT8 weights, with a scale for each row."""

import torch

from launch.formats.eight_bit import EightBit
from launch.formats.scales import PerChannel


class Int8(EightBit):
    label = "INT8"
    element = "int8"
    dtypes = (torch.int8,)
    input_quants = ("auto", "none")


INT8_CHANNEL = Int8("int8_channel", PerChannel())
