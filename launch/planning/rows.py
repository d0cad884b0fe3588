"""Where rows of activations lie. They are used in place, unless vectors cannot reach them: then a copy is."""

import math
from typing import NamedTuple

import torch

from cute_kernels.specs.base import VECTOR
from cute_kernels.specs.matmul import InputScaleParams
from cute_kernels.specs.quantize import LargestScaleParams, LargestScaleSpec
from cute_kernels.specs.rows import CopyParams, CopySpec
from launch.arguments.checks import INT32_LIMIT
from launch.arguments.names import COPIES
from launch.arguments.operands import Operand
from launch.planning.plan import Launch, Plan, Ref, address_of, named
from launch.problem.activations import Input
from launch.problem.weights import Matrix


class Rows(NamedTuple):
    """A 16-bit matrix whose rows can be accessed in 16-byte vectors."""

    base: Ref
    pitch: int

    def from_column(self, column: int) -> "Rows":
        return Rows(self.base.plus(2 * column), self.pitch)


class ConvertedRows(NamedTuple):
    """A matrix in the form in which it is multiplied: as 8-bit codes with scales, or interleaved."""

    base: Ref
    pitch: int
    scales: InputScaleParams


class Output(NamedTuple):
    """Where launches write one of the call's results."""

    rows: Rows
    copy_back: Launch | None = None  # to the caller's view, if `rows` are a packed copy of that

    def finish(self, plan: Plan) -> None:
        """Copies the rows to the caller's view if they are not there. Call it after their writers."""
        if self.copy_back:
            plan.add(self.copy_back)


def scratch_rows(plan: Plan, buffer: str, rows: int, columns: int) -> Rows:
    return Rows(plan.scratch(buffer, 2 * rows * columns), 2 * columns)


def _in_place(matrix: Operand, rows: int) -> Rows | None:
    columns, (row_stride, column_stride) = matrix.shape[1], matrix.strides
    stride = row_stride if rows > 1 else columns
    fits = column_stride == 1 and stride % VECTOR == 0 and columns <= stride < INT32_LIMIT // 2
    return Rows(named(matrix.name), 2 * stride) if fits and not matrix.misalignment else None


def _packed(plan: Plan, matrix: Operand, rows: int) -> Rows:
    columns = matrix.shape[1]
    return Rows(plan.scratch(f"copy of {matrix.name}", 2 * rows * columns, COPIES), 2 * columns)


def readable(plan: Plan, matrix: Operand, rows: int) -> Rows:
    """Returns where launches can read so many rows of a 16-bit argument."""
    if in_place := _in_place(matrix, rows):
        return in_place
    packed, columns = _packed(plan, matrix, rows), matrix.shape[1]
    row_stride, column_stride = matrix.strides
    params = CopyParams(named(matrix.name), row_stride, column_stride, packed.base, columns, 1, columns)
    plan.add(Launch(CopySpec(), rows, params))
    return packed


def readable_if_given(plan: Plan, matrix: Operand | None, rows: int) -> Rows | None:
    return readable(plan, matrix, rows) if matrix else None


def static_scale(plan: Plan, matrix: Matrix) -> Ref | int:
    """Returns the address of the one static scale of a matrix's input, or the null address if it has none.

    If each expert has its own, the first call for a plan adds the launch that finds the largest.
    """
    given = matrix.input_scale
    if given is None or math.prod(given.shape) == 1:
        return address_of(given)
    if given.name not in plan.derived:
        largest = plan.derived[given.name] = plan.scratch(f"largest {given.name}", 4)
        plan.add(
            Launch(LargestScaleSpec(), 1, LargestScaleParams(named(given.name), given.shape[0], largest))
        )
    return plan.derived[given.name]


def readable_input(plan: Plan, given: Input, matrix: Matrix, rows: int) -> Rows | ConvertedRows:
    """Returns where launches can read the input of a matrix."""
    if not given.is_quantized:
        return readable(plan, given.data, rows)
    if given.scales:
        scales = InputScaleParams(named(given.scales.name), *given.scales.strides)
    else:
        scales = InputScaleParams(static_scale(plan, matrix))
    return ConvertedRows(named(given.data.name), given.data.strides[0] if rows > 1 else matrix.depth, scales)


def writable(
    plan: Plan,
    name: str,
    given: Operand | None,
    shape: tuple[int, int],
    dtype: torch.dtype,
    whole: bool = True,
) -> Output:
    """Returns where launches can write a result: all of it, or only some rows if not `whole`."""
    rows, columns = shape
    if given is None:
        return Output(Rows(plan.output(name, shape, dtype), 2 * columns))
    if in_place := _in_place(given, rows):
        return Output(in_place)
    packed = _packed(plan, given, rows) if whole else readable(plan, given, rows)
    row_stride, column_stride = given.strides
    params = CopyParams(packed.base, columns, 1, named(name), row_stride, column_stride, columns)
    return Output(packed, Launch(CopySpec(), rows, params))
