"""What the library needs to know about a format of weights."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from cute_kernels.specs.formats import ActivationFormat, WeightFormat
from launch.arguments.operands import Operand


class RowPairs(NamedTuple):
    """Where a gated matrix has the two rows, gate and up, that make one column of its output."""

    column_step: int  # rows from one column's first to the next column's
    pair_step: int  # rows from a column's first to its second

    @property
    def is_interleaved(self) -> bool:
        return self.column_step == 2


class ScaleLayout(NamedTuple):
    """The fields of `WeightScaleParams` that follow its address."""

    expert_stride: int = 0
    row_stride: int = 0
    block_stride: int = 0
    column_step: int = 0
    pair_step: int = 0


class Cut(NamedTuple):
    """The part of a tensor that one rank gets: the same spans from each of `halves` parts of a dimension."""

    dim: int
    spans: list[range]
    halves: int = 1


class Format(ABC):
    """One way to store experts' matrices. A subclass that leaves out any of this cannot be built."""

    name: str
    dtypes: tuple[torch.dtype, ...]  # that `w13` and `w2` may have
    size_multiple: int  # of H and I
    input_quants: tuple[str, ...]  # that `Experts` accepts with it
    takes_static_scales = False

    @abstractmethod
    def weight_format(self, dtype: str, scale_dtype: torch.dtype = torch.float32) -> WeightFormat:
        """Returns how the kernels see the weights, in a call whose 16-bit type is `dtype`."""

    @abstractmethod
    def quantized_input(self, input_quant: str, static: bool = False) -> ActivationFormat | None:
        """Returns what x and h are quantised to, or None if they are multiplied in 16 bits."""

    @abstractmethod
    def check_scales(self, data: Operand, scales: Operand, pairs: RowPairs | None) -> ScaleLayout:
        """Checks one matrix's scales, and returns where each row's lie."""

    @abstractmethod
    def columns_of_rank(self, whole: int, rank: int, world: int) -> list[range]:
        """Returns which of an expert's `whole` intermediate columns a tensor-parallel rank gets."""

    @abstractmethod
    def cut_scales(self, cut: Cut, data: Tensor, scales: Tensor) -> Cut | None:
        """Returns the part of the scales that goes with a part of the matrices, or None for all of them."""

    @abstractmethod
    def quantize(self, weights: Tensor, pairs: RowPairs | None, ue8m0: bool) -> tuple[Tensor, Tensor]:
        """Returns the codes and scales of fp32 `[E, rows, K]` weights, rounded to nearest."""

    @abstractmethod
    def dequantize(
        self, data: Tensor, scales: Tensor | None, pairs: RowPairs | None, dtype: torch.dtype
    ) -> Tensor:
        """Returns the `[rows, K]` values of one expert's matrix. This is the format's specification."""

    def tolerance(self, dtype: torch.dtype, input_quant: str) -> float:
        """Returns the relative error, against the reference, that a row of a right result can have."""
        if self.quantized_input(input_quant):
            return 6e-2  # a value of h that is near a tie may take the next code
        return 1e-2 if dtype == torch.bfloat16 else 2e-3
