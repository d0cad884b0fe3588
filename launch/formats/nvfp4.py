"""NVFP4: e2m1 weights, with an e4m3 scale for each 16, and an fp32 one for each projection."""

import torch
from torch import Tensor

from cute_kernels.specs.formats import LARGEST_CODE, SMALLEST_AMAX
from launch.formats import e2m1
from launch.formats.base import Recipe, RowPairs, ScaleLayout, Stored
from launch.formats.four_bit import FourBit, pack
from launch.formats.scales import PerTensor

_GROUP = 16
_GLOBAL = PerTensor()


class Nvfp4(FourBit):
    name = "nvfp4"
    element = "e2m1"
    needs_global_scales = True
    scale_dtypes = {torch.float8_e4m3fn: "e4m3", torch.uint8: "e4m3"}  # noqa: RUF012
    group_sizes = (_GROUP,)

    def check_scales(self, stored: Stored, pairs: RowPairs | None) -> ScaleLayout:
        _GLOBAL.check(
            stored.data, stored.global_scales.expect_dtype([torch.float32]).expect_int32_span(), pairs
        )
        return super().check_scales(stored, pairs)

    def quantize(self, weights: Tensor, pairs: RowPairs | None, recipe: Recipe, dtype: torch.dtype) -> Stored:
        largest = LARGEST_CODE["e4m3"]
        peaks = _GLOBAL.in_parts(weights, pairs).abs().amax((2, 3)).clamp(min=SMALLEST_AMAX)
        global_scales = peaks / (e2m1.LARGEST * largest)
        relative = weights.clone()
        _GLOBAL.in_parts(relative, pairs).div_(global_scales[..., None, None])
        groups = relative.unflatten(2, (-1, _GROUP))
        scales = (groups.abs().amax(3) / e2m1.LARGEST).clamp(max=largest).to(torch.float8_e4m3fn)
        codes = e2m1.encode((groups / scales.float()[..., None]).nan_to_num())
        return Stored(pack(codes.flatten(2)), scales, global_scales=global_scales.squeeze(1))

    def values(self, codes: Tensor, stored: Stored, pairs: RowPairs | None, dtype: torch.dtype) -> Tensor:
        global_scales = _GLOBAL.expand(stored.global_scales.to(dtype), len(codes), 1, pairs=pairs)
        scales = stored.scales.view(torch.float8_e4m3fn).to(dtype) * global_scales
        return e2m1.decode(codes, dtype) * scales[..., None]


NVFP4 = Nvfp4()
