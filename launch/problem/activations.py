"""Checks the rows that a call reads and writes."""

from typing import NamedTuple

import torch

from launch.arguments.checks import INT32_LIMIT, expect_choice, expect_integer
from launch.arguments.operands import HALVES, Operand, Operands, Sizes
from launch.formats import DENSE
from launch.problem.weights import Matrix


class Input(NamedTuple):
    """The rows that a matrix multiplies: x or h."""

    data: Operand
    dtype: torch.dtype  # the call's 16-bit type
    is_quantized: bool = False
    scales: Operand | None = None  # of quantised rows, unless the matrix's static scale serves


def _check_codes(operands: Operands, name: str, sizes: Sizes, matrix: Matrix, dtype: torch.dtype) -> Input:
    if matrix.input_format and matrix.input_format.interleaved:
        raise TypeError(f"{name} is Quantized, but 4-bit experts take it in 16 bits, to reorder it")
    if matrix.input_format is None:
        reason = "are not" if matrix.format is DENSE else "leave it in 16 bits, as input_quant='none' does"
        raise TypeError(f"{name} is Quantized, but the experts {reason}")
    expect_choice(f"{name}.dtype", dtype, HALVES)
    codes = operands[name].expect(sizes, matrix.format.dtypes).expect_dense_last().expect_aligned()
    *outer, columns = codes.shape
    if outer[-1] > 1:
        expect_integer(f"the row stride of {name}", codes.strides[-2], columns, INT32_LIMIT - 1)
    shape = dict(zip(sizes, outer, strict=False)) | {"blocks": matrix.input_format.scales_in_row(columns)}
    scales = operands.optional(f"{name}.scales", shape, [torch.float32])
    if scales is None and matrix.input_scale is None:
        raise ValueError(f"{name} has no scales, and the experts have no static {name}_scale")
    return Input(codes, dtype, True, scales)


def check_input(
    operands: Operands, name: str, sizes: Sizes, matrix: Matrix, quantized_from: torch.dtype | None
) -> Input:
    """Checks x or h. If it is a `Quantized`, `quantized_from` is the type that its codes stand for."""
    if quantized_from is not None:
        return _check_codes(operands, name, sizes, matrix, quantized_from)
    given = operands[name]
    if matrix.takes_codes and given.dtype == matrix.data.dtype:
        raise TypeError(f"{name} is {given.dtype_name}; pass it with its scales, as a launch.Quantized")
    given.expect(sizes, [matrix.data.dtype] if matrix.format is DENSE else HALVES)
    return Input(given, given.dtype)


def check_output(operands: Operands, name: str, sizes: Sizes, dtype: torch.dtype) -> Operand | None:
    """Returns the tensor that the caller wants written, or None if the call is to allocate one."""
    out = operands.optional(name, sizes, [dtype])
    return out.expect_distinct_elements() if out else None
