"""Weights in bf16 or fp16, which have no scales."""

import torch
from torch import Tensor

from cute_kernels.specs.base import VECTOR
from cute_kernels.specs.formats import WeightFormat
from launch.arguments.operands import HALVES, Operand
from launch.formats.base import Cut, Format, RowPairs, ScaleLayout


class Dense(Format):
    name = "none"
    dtypes = HALVES
    size_multiple = VECTOR
    input_quants = ("auto", "none")

    def weight_format(self, dtype: str, scale_dtype: torch.dtype = torch.float32) -> WeightFormat:
        return WeightFormat(dtype)

    def quantized_input(self, input_quant: str, static: bool = False) -> None:
        return None

    def check_scales(self, data: Operand, scales: Operand, pairs: RowPairs | None) -> ScaleLayout:
        raise ValueError(f"{scales.name} needs quant, since {data.name} is {data.dtype_name}")

    def columns_of_rank(self, whole: int, rank: int, world: int) -> list[range]:
        if whole % (self.size_multiple * world):
            raise ValueError(
                f"{world} ranks must split I={whole} into equal multiples of {self.size_multiple}"
            )
        return [range(rank * whole // world, (rank + 1) * whole // world)]

    def cut_scales(self, cut: Cut, data: Tensor, scales: Tensor) -> None:
        return None

    def quantize(self, weights: Tensor, pairs: RowPairs | None, ue8m0: bool) -> tuple[Tensor, Tensor]:
        raise ValueError("16-bit weights have no codes")

    def dequantize(
        self, data: Tensor, scales: Tensor | None, pairs: RowPairs | None, dtype: torch.dtype
    ) -> Tensor:
        return data.to(dtype)


DENSE = Dense()
