"""MXFP8: e4m3 weights, with a power of two for each 32. The activations stay in 16 bits."""

import torch
from torch import Tensor

from cute_kernels.specs.formats import LARGEST_CODE
from launch.formats import mx
from launch.formats.base import Recipe, RowPairs, Stored
from launch.formats.grouped import Grouped


class Mxfp8(Grouped):
    name = "mxfp8"
    element = "e4m3"
    dtypes = (torch.float8_e4m3fn,)
    scale_dtypes = mx.SCALE_DTYPES
    group_sizes = (mx.GROUP,)

    def input_format(self, input_quant: str, static: bool = False) -> None:
        return None

    def quantize(self, weights: Tensor, pairs: RowPairs | None, recipe: Recipe, dtype: torch.dtype) -> Stored:
        values, scales = mx.split(weights, LARGEST_CODE[self.element])
        return Stored(values.to(torch.float8_e4m3fn), scales)

    def dequantize(self, stored: Stored, pairs: RowPairs | None, dtype: torch.dtype) -> Tensor:
        return stored.data.to(dtype) * mx.values(stored.scales, dtype).repeat_interleave(mx.GROUP, 1)


MXFP8 = Mxfp8()
