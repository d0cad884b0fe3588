"""INT4 as compressed-tensors packs it: a weight is its code, less a zero point, times a 16-bit scale."""

import math

import torch
from torch import Tensor

from launch.arguments.checks import expect_choice
from launch.formats.base import Recipe, RowPairs, ScaleLayout, Stored
from launch.formats.four_bit import FourBit, pack, unpack
from launch.formats.grouped import ZERO_POINT_ROWS

WHOLE_ROW = -1  # as a group's size
_DEFAULT_GROUP = 128
_LARGEST_CODE, _SYMMETRIC_ZERO_POINT = 15, 8


class Int4(FourBit):
    name = "int4"
    element = "int4"
    dtypes = (torch.uint8, torch.int8, torch.int32)  # type: ignore[assignment]
    recipe_fields = ("group_size", "zero_points")
    takes_zero_points = True
    scale_dtypes = {torch.bfloat16: "bfloat16", torch.float16: "float16"}  # noqa: RUF012
    group_sizes = (32, 64, 128)

    def _scale_shapes(self, depth: int) -> list[dict[str, int]]:
        return [*super()._scale_shapes(depth), {"one": 1}, {}]

    def check_scales(self, stored: Stored, pairs: RowPairs | None) -> ScaleLayout:
        scales, depth = stored.scales, self.depth_of(stored.data)
        groups = math.prod(scales.shape[2:])
        if groups != 1 and all(groups * size != depth for size in self.group_sizes):
            raise ValueError(
                f"{scales.name} has shape {list(scales.shape)}, for rows of {depth} weights; a row must have "
                "one scale, or be a multiple of its group, which must be 32, 64 or 128"
            )
        layout = super().check_scales(stored, pairs)
        if stored.zero_points:
            experts, rows = stored.data.shape[:2]
            shape = {"E": experts, "rows / 8": rows // ZERO_POINT_ROWS, "groups": groups}
            stored.zero_points.expect(shape, [torch.int32]).expect_dense_last().expect_int32_span()
        return layout

    def quantize(self, weights: Tensor, pairs: RowPairs | None, recipe: Recipe, dtype: torch.dtype) -> Stored:
        size, depth = _DEFAULT_GROUP if recipe.group_size is None else recipe.group_size, weights.shape[2]
        expect_choice("group_size", size, (*self.group_sizes, WHOLE_ROW))
        if depth % size:
            raise ValueError(f"H and I must be multiples of group_size={size}, and {depth} is not")
        groups = weights.unflatten(2, (-1, depth if size == WHOLE_ROW else size))
        high = groups.amax(3, keepdim=True).clamp(min=0)
        low = groups.amin(3, keepdim=True).clamp(max=0)
        span = high - low if recipe.zero_points else 2 * torch.maximum(high, -low)
        smallest = torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps
        scales = (span / _LARGEST_CODE).clamp(min=max(smallest, torch.finfo(torch.float32).tiny)).to(dtype)
        zero_points = (-low / scales).round().clamp(max=_LARGEST_CODE) if recipe.zero_points else None
        codes = (groups / scales).round() + (_SYMMETRIC_ZERO_POINT if zero_points is None else zero_points)
        data = pack(codes.clamp(0, _LARGEST_CODE).flatten(2))
        if zero_points is not None:
            words = pack(zero_points.squeeze(3).mT).flatten().view(torch.int32)
            zero_points = words.view(len(weights), groups.shape[2], -1).mT.contiguous()
        return Stored(data, scales.squeeze(3), zero_points)

    def values(self, codes: Tensor, stored: Stored, pairs: RowPairs | None, dtype: torch.dtype) -> Tensor:
        offsets: Tensor | int = _SYMMETRIC_ZERO_POINT
        if stored.zero_points is not None:
            offsets = unpack(stored.zero_points.T).T.to(dtype)[..., None]
        return (codes.to(dtype) - offsets) * stored.scales.to(dtype).reshape(len(codes), -1, 1)


INT4 = Int4()
