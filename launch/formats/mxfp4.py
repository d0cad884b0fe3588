"""MXFP4: e2m1 weights, with a power of two for each 32."""

import torch
from torch import Tensor

from cute_kernels.specs.formats import FP8_SCALE_CODES, SMALLEST_AMAX
from launch.formats import e2m1
from launch.formats.base import Recipe, RowPairs, Stored
from launch.formats.four_bit import FourBit, pack, unpack

_GROUP = 32
_BIAS = 127


class Mxfp4(FourBit):
    name = "mxfp4"
    element = "e2m1"
    input_quants = ("auto", "none", "fp8")
    scale_dtypes = {torch.uint8: "ue8m0", torch.float8_e8m0fnu: "ue8m0"}  # noqa: RUF012
    group_sizes = (_GROUP,)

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
                    f"{name}_scale has 2**{int(outside[0]) - _BIAS} in expert {expert}, but with "
                    f"input_quant='fp8' scales must be from 2**{least - _BIAS} to 2**{most - _BIAS}, "
                    "or weights would be rounded again; leave input_quant out"
                )

    def quantize(self, weights: Tensor, pairs: RowPairs | None, recipe: Recipe, dtype: torch.dtype) -> Stored:
        groups = weights.unflatten(2, (-1, _GROUP))
        peaks = groups.abs().amax(3, keepdim=True).clamp(min=SMALLEST_AMAX)
        exponents = (peaks / e2m1.LARGEST).log2().ceil()
        codes = e2m1.encode(groups / exponents.exp2())
        return Stored(pack(codes.flatten(2)), (exponents.squeeze(3) + _BIAS).to(torch.uint8))

    def values(self, codes: Tensor, stored: Stored, pairs: RowPairs | None, dtype: torch.dtype) -> Tensor:
        return e2m1.decode(codes, dtype) * stored.scales.view(torch.float8_e8m0fnu).to(dtype)[..., None]


MXFP4 = Mxfp4()
