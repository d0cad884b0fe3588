"""What FP8 and INT8 have in common: a weight is one byte times a scale."""

import torch
from torch import Tensor
from torch.nn import functional

from cute_kernels.specs.formats import LARGEST_CODE, SMALLEST_AMAX, ActivationFormat, WeightFormat
from launch.arguments.checks import INT32_LIMIT
from launch.arguments.operands import ALIGNMENT, Operand
from launch.formats.base import Cut, Format, RowPairs, ScaleLayout
from launch.formats.scales import Granularity


class EightBit(Format):
    label: str  # in messages
    element: str
    size_multiple = ALIGNMENT

    def __init__(self, name: str, granularity: Granularity, takes_static_scales: bool = False) -> None:
        self.name, self.granularity, self.takes_static_scales = name, granularity, takes_static_scales

    def weight_format(self, dtype: str, scale_dtype: torch.dtype = torch.float32) -> WeightFormat:
        return WeightFormat(self.element, self.granularity.spec(scale_dtype))

    def quantized_input(self, input_quant: str, static: bool = False) -> ActivationFormat | None:
        if input_quant == "none":
            return None
        return ActivationFormat(self.element, "static" if static else self.granularity.input_scope)

    def check_scales(self, data: Operand, scales: Operand, pairs: RowPairs | None) -> ScaleLayout:
        extents = zip(scales.shape, scales.strides, strict=True)
        if sum(max(1, size - 1) * stride for size, stride in extents) >= INT32_LIMIT:
            raise ValueError(
                f"{scales.name} has strides {list(scales.strides)}; it must span fewer than 2**31 elements"
            )
        return self.granularity.check(data, scales, pairs)

    def columns_of_rank(self, whole: int, rank: int, world: int) -> list[range]:
        """Returns unequal shares where no equal ones would keep their alignment and their scale blocks."""
        shares = [self.granularity.deal(whole, other, world) for other in range(world)]
        if not all(map(any, shares)):
            raise ValueError(f"I={whole} is too small to give each of {world} ranks {ALIGNMENT} columns")
        return [span for span in shares[rank] if span]

    def cut_scales(self, cut: Cut, data: Tensor, scales: Tensor) -> Cut | None:
        return self.granularity.cut(cut, data, scales)

    def quantize(self, weights: Tensor, pairs: RowPairs | None, ue8m0: bool) -> tuple[Tensor, Tensor]:
        if ue8m0 and not self.granularity.takes_ue8m0:
            raise ValueError("ue8m0=True needs quant='fp8_block'")
        parts = self.granularity.in_parts(weights, pairs)
        rows, depth = parts.shape[2:]
        height, width = self.granularity.extent(rows, depth)
        padded = functional.pad(parts, (0, -depth % width, 0, -rows % height))
        blocks = padded.unflatten(3, (-1, width)).unflatten(2, (-1, height))

        largest = LARGEST_CODE[self.element]
        scales = blocks.abs().amax((3, 5), keepdim=True).clamp(min=SMALLEST_AMAX) / largest
        if ue8m0:
            scales = scales.log2().ceil().exp2()
        values = (blocks / scales).clamp(-largest, largest).reshape(padded.shape)[:, :, :rows, :depth]
        codes = torch.empty(weights.shape, dtype=self.dtypes[0], device=weights.device)
        self.granularity.in_parts(codes, pairs).copy_(values if codes.is_floating_point() else values.round())
        scales = self.granularity.stored(scales[:, :, :, 0, :, 0].flatten(1, 2))
        return codes, scales.to(torch.float8_e8m0fnu) if ue8m0 else scales

    def dequantize(
        self, data: Tensor, scales: Tensor | None, pairs: RowPairs | None, dtype: torch.dtype
    ) -> Tensor:
        assert scales is not None
        scales = scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales
        return data.to(dtype) * self.granularity.expand(scales.to(dtype), *data.shape, pairs=pairs)
