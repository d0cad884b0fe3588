"""What the library needs to know about a format of weights."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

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


class Stored(NamedTuple):
    """All that a checkpoint holds for one matrix: as tensors, as their `Operand`s, or as `Cut`s of them."""

    data: Any
    scales: Any = None
    zero_points: Any = None
    global_scales: Any = None

    @staticmethod
    def names(matrix: str) -> tuple[str, ...]:
        """Returns the fields of `Experts` that hold these for "w13" or "w2"."""
        return matrix, f"{matrix}_scale", f"{matrix}_zero_point", f"{matrix}_global_scale"

    @classmethod
    def among(cls, given: Mapping[str, Any], matrix: str) -> "Stored":
        return cls(*map(given.get, cls.names(matrix)))

    def by_name(self, matrix: str) -> dict[str, Any]:
        return {name: part for name, part in zip(self.names(matrix), self, strict=True) if part is not None}


class Recipe(NamedTuple):
    """The options of `quantize_experts` that only some formats have."""

    ue8m0: bool = False
    group_size: int | None = None  # or -1, for a whole row
    zero_points: bool = False


class Format(ABC):
    """One way to store experts' matrices. A subclass that leaves out any of this cannot be built."""

    name: str
    dtypes: tuple[torch.dtype, ...]  # that `w13` and `w2` may have
    size_multiple: int  # of H and I
    input_quants: tuple[str, ...]  # that `Experts` accepts with it
    recipe_fields: tuple[str, ...] = ()  # that it follows
    takes_static_scales = False
    takes_zero_points = False
    needs_global_scales = False

    def as_matrices(self, data: Operand) -> Operand:
        """Returns `w13` or `w2` with three dimensions, however a checkpoint views its rows."""
        return data

    def depth_of(self, data: Tensor | Operand) -> int:
        """Returns K, the number of weights in a row of `w13` or `w2`."""
        return data.shape[2]

    @abstractmethod
    def weight_format(self, dtype: str, stored: Stored | None = None) -> WeightFormat:
        """Returns how the kernels see these operands, in a call whose 16-bit type is `dtype`.

        With no operands, it returns the variant that takes the most shared memory.
        """

    @abstractmethod
    def input_format(self, input_quant: str, static: bool = False) -> ActivationFormat | None:
        """Returns what x and h are converted to, or None. "bfloat16" stands for the call's 16-bit type."""

    @abstractmethod
    def check_scales(self, stored: Stored, pairs: RowPairs | None) -> ScaleLayout:
        """Checks the operands that go with one matrix, and returns where each row's scales lie."""

    def check_values(self, name: str, stored: Stored, input_quant: str) -> None:  # noqa: B027
        """Raises if the tensors hold values that the kernels would change. It may wait for the device."""

    @abstractmethod
    def columns_of_rank(self, w2: Stored, rank: int, world: int) -> list[range]:
        """Returns which of an expert's intermediate columns a tensor-parallel rank gets."""

    @abstractmethod
    def cut(self, cut: Cut, stored: Stored) -> Stored:
        """Returns the part of each tensor that holds a part of the weights, or None for all of it."""

    @abstractmethod
    def quantize(self, weights: Tensor, pairs: RowPairs | None, recipe: Recipe, dtype: torch.dtype) -> Stored:
        """Returns the tensors of fp32 `[E, rows, K]` weights that had this type, rounded to nearest."""

    @abstractmethod
    def dequantize(self, stored: Stored, pairs: RowPairs | None, dtype: torch.dtype) -> Tensor:
        """Returns the `[rows, K]` values of one expert's matrix. This is the format's specification."""

    def quantizes_input(self, input_quant: str) -> bool:
        target = self.input_format(input_quant)
        return target is not None and target.is_quantized

    def tolerance(self, dtype: torch.dtype, input_quant: str) -> float:
        """Returns the relative error, against the reference, that a row of a right result can have."""
        if self.quantizes_input(input_quant):
            return 6e-2  # a value of h that is near a tie may take the next code
        return 1e-2 if dtype == torch.bfloat16 else 2e-3
