"""MXFP4: e2m1 weights, with a power of two for each 32."""

import torch
from torch import Tensor

from cute_kernels.specs.formats import FP8_SCALE_CODES
from launch.formats import e2m1, mx
from launch.formats.base import Recipe, RowPairs, Stored
from launch.formats.four_bit import FourBit, pack, unpack


class Mxfp4(FourBit):
    name = "mxfp4"
    element = "e2m1"
    input_quants = ("auto", "none", "fp8")
    scale_dtypes = mx.SCALE_DTYPES
    group_sizes = (mx.GROUP,)

    def check_values(self, name: str, stored: Stored, input_quant: str) -> None:
        """Raises unless FP8 can hold every weight exactly. A group of zeros may have any scale."""
        if input_quant != "fp8":
            return
        exponents = stored.scales.view(torch.uint8)
        least, most = FP8_SCALE_CODES[0], FP8_SCALE_CODES[-1]
        extremes = zip(exponents.amin((1, 2)).tolist(), exponents.amax((1, 2)).tolist(), strict=True)
        for expert in (i for i, (low, high) in enumerate(extremes) if low < least or high > most):
            own = exponents[expert]
            has_weights = (unpack(stored.data[expert].flatten(1)) & 7).view(*own.shape, -1).any(-1).bool()
            if len(outside := own[has_weights & ((own < least) | (own > most))]):
                raise ValueError(
                    f"{name}_scale has 2**{int(outside[0]) - mx.BIAS} in expert {expert}, but with "
                    f"input_quant='fp8' scales must be from 2**{least - mx.BIAS} to 2**{most - mx.BIAS}, "
                    "or weights would be rounded again; leave input_quant out"
                )

    def quantize(self, weights: Tensor, pairs: RowPairs | None, recipe: Recipe, dtype: torch.dtype) -> Stored:
        values, scales = mx.split(weights, e2m1.LARGEST)
        return Stored(pack(e2m1.encode(values)), scales)

    def values(self, codes: Tensor, stored: Stored, pairs: RowPairs | None, dtype: torch.dtype) -> Tensor:
        return e2m1.decode(codes, dtype) * mx.values(stored.scales, dtype)[..., None]


MXFP4 = Mxfp4()
