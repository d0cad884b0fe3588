"""Weights in bf16 or fp16, which have no scales."""

import torch
from torch import Tensor

from cute_kernels.specs.base import VECTOR
from cute_kernels.specs.formats import WeightFormat
from launch.arguments.operands import HALVES
from launch.formats.base import Cut, Format, Recipe, RowPairs, ScaleLayout, Stored


class Dense(Format):
    name = "none"
    dtypes = HALVES
    size_multiple = VECTOR
    input_quants = ("auto", "none")

    def weight_format(self, dtype: str, stored: Stored | None = None) -> WeightFormat:
        return WeightFormat(dtype)

    def input_format(self, input_quant: str, static: bool = False) -> None:
        return None

    def check_scales(self, stored: Stored, pairs: RowPairs | None) -> ScaleLayout:
        data = stored.data
        raise ValueError(f"{stored.scales.name} needs quant, since {data.name} is {data.dtype_name}")

    def columns_of_rank(self, w2: Stored, rank: int, world: int) -> list[range]:
        whole = self.depth_of(w2.data)
        if whole % (self.size_multiple * world):
            raise ValueError(
                f"{world} ranks must split I={whole} into equal multiples of {self.size_multiple}"
            )
        return [range(rank * whole // world, (rank + 1) * whole // world)]

    def cut(self, cut: Cut, stored: Stored) -> Stored:
        return Stored(cut)

    def quantize(self, weights: Tensor, pairs: RowPairs | None, recipe: Recipe, dtype: torch.dtype) -> Stored:
        raise ValueError("16-bit weights have no codes")

    def dequantize(self, stored: Stored, pairs: RowPairs | None, dtype: torch.dtype) -> Tensor:
        return stored.data.to(dtype)


DENSE = Dense()
