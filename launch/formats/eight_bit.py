"""What FP8 and INT8 have in common: a weight is one byte times a scale."""

import torch
from torch import Tensor
from torch.nn import functional

from cute_kernels.specs.formats import LARGEST_CODE, SMALLEST_AMAX, ActivationFormat, WeightFormat
from launch.arguments.operands import ALIGNMENT
from launch.formats.base import Cut, Format, Recipe, RowPairs, ScaleLayout, Stored
from launch.formats.scales import Granularity


class EightBit(Format):
    label: str  # in messages
    element: str
    size_multiple = ALIGNMENT

    def __init__(self, name: str, granularity: Granularity, takes_static_scales: bool = False) -> None:
        self.name, self.granularity, self.takes_static_scales = name, granularity, takes_static_scales
        self.recipe_fields = ("ue8m0",) if granularity.takes_ue8m0 else ()

    def weight_format(self, dtype: str, stored: Stored | None = None) -> WeightFormat:
        scale_dtype = stored.scales.dtype if stored else torch.float32
        return WeightFormat(self.element, self.granularity.spec(scale_dtype))

    def input_format(self, input_quant: str, static: bool = False) -> ActivationFormat | None:
        if input_quant == "none":
            return None
        return ActivationFormat(self.element, "static" if static else self.granularity.input_scope)

    def check_scales(self, stored: Stored, pairs: RowPairs | None) -> ScaleLayout:
        return self.granularity.check(stored.data, stored.scales.expect_int32_span(), pairs)

    def columns_of_rank(self, w2: Stored, rank: int, world: int) -> list[range]:
        """Returns unequal shares where no equal ones would keep their alignment and their scale blocks."""
        whole = self.depth_of(w2.data)
        shares = [self.granularity.deal(whole, other, world) for other in range(world)]
        if not all(map(any, shares)):
            raise ValueError(f"I={whole} is too small to give each of {world} ranks {ALIGNMENT} columns")
        return [span for span in shares[rank] if span]

    def cut(self, cut: Cut, stored: Stored) -> Stored:
        return Stored(cut, self.granularity.cut(cut, stored.data, stored.scales))

    def quantize(self, weights: Tensor, pairs: RowPairs | None, recipe: Recipe, dtype: torch.dtype) -> Stored:
        parts = self.granularity.in_parts(weights, pairs)
        rows, depth = parts.shape[2:]
        height, width = self.granularity.extent(rows, depth)
        padded = functional.pad(parts, (0, -depth % width, 0, -rows % height))
        blocks = padded.unflatten(3, (-1, width)).unflatten(2, (-1, height))

        largest = LARGEST_CODE[self.element]
        scales = blocks.abs().amax((3, 5), keepdim=True).clamp(min=SMALLEST_AMAX) / largest
        if recipe.ue8m0:
            scales = scales.log2().ceil().exp2()
        values = (blocks / scales).clamp(-largest, largest).reshape(padded.shape)[:, :, :rows, :depth]
        codes = torch.empty(weights.shape, dtype=self.dtypes[0], device=weights.device)
        self.granularity.in_parts(codes, pairs).copy_(values if codes.is_floating_point() else values.round())
        scales = self.granularity.stored(scales[:, :, :, 0, :, 0].flatten(1, 2))
        return Stored(codes, scales.to(torch.float8_e8m0fnu) if recipe.ue8m0 else scales)

    def dequantize(self, stored: Stored, pairs: RowPairs | None, dtype: torch.dtype) -> Tensor:
        data, scales = stored.data, stored.scales
        scales = scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales
        return data.to(dtype) * self.granularity.expand(scales.to(dtype), *data.shape, pairs=pairs)
