"""Plans the 8-bit inputs of quantised GEMMs."""

from typing import NamedTuple

import torch

from cute_kernels.specs.base import ceil_div
from cute_kernels.specs.quantize import CHUNK, Coding, QuantizeParams, QuantizeSpec
from launch.planning.formats import Format
from launch.planning.operand import INT32_LIMIT, Operands, expect_integer
from launch.planning.plan import Launch, Plan, Ref, Rows
from launch.planning.tactic import Gpu, LayerShape

_SM_WARPS = 32  # that quantise at once
_WIDE_ROWS = 8192
_MOST_COPIES = 2  # whose addresses a thread has registers for


class Coded(NamedTuple):
    """A matrix of 8-bit codes, and its scales."""

    base: Ref
    pitch: int
    scales: Ref
    row_stride: int = 0
    block_stride: int = 0


class Quantization(NamedTuple):
    """Work for a launch of its own, or for spare blocks of another."""

    spec: QuantizeSpec
    params: QuantizeParams
    warps: int

    def launch(self) -> Launch:
        return Launch(self.spec, ceil_div(32 * self.warps, self.spec.threads), self.params)


def coding_of(form: Format, operands: Operands, name: str) -> Coding:
    """`name` is "x" or "h"."""
    return form.coding(static=f"{name}_scale" in operands)


def worth_sorting(shape: LayerShape) -> bool:
    """Whether experts are so wide that writing x's codes for each of them costs less than gathering."""
    return shape.w13_rows >= _WIDE_ROWS and shape.top_k <= _MOST_COPIES


def given_codes(form: Format, operands: Operands, name: str, shape: dict[str, int]) -> Coded:
    """An argument that is quantised already."""
    codes, (rows, columns) = operands[name].expect(shape, [form.dtype]), shape.values()
    codes.expect_dense_last().expect_aligned()
    pitch = codes.strides[0] if rows > 1 else columns
    expect_integer(f"the row stride of {name}", pitch, columns, INT32_LIMIT - 1)
    if f"{name}.scales" not in operands:
        if f"{name}_scale" not in operands:
            raise ValueError(f"{name} has no scales, and the experts have no static {name}_scale")
        return Coded(Ref(name), pitch, Ref(f"{name}_scale"))
    blocks = form.coding(static=False).scales_in_row(columns)
    scales = operands[f"{name}.scales"].expect({next(iter(shape)): rows, "blocks": blocks}, [torch.float32])
    return Coded(Ref(name), pitch, Ref(scales.name), *scales.strides)


def scratch_codes(
    plan: Plan, coding: Coding, name: str, rows: int, columns: int, gathered: bool = False
) -> Coded:
    codes, blocks = plan.scratch(rows * columns), coding.scales_in_row(columns)
    if coding.scope == "static":
        return Coded(codes, columns, Ref(f"{name}_scale"))
    # A gather reads one token's scales together, and a sorted tile one block's.
    strides = (blocks, 1) if gathered else (1, rows)
    return Coded(codes, columns, plan.scratch(4 * rows * blocks), *strides)


def quantization(
    gpu: Gpu, spec: QuantizeSpec, source: Rows, target: Coded, rows: int, live_rows: Ref | int = 0
) -> Quantization:
    columns, parts = target.pitch, ceil_div(target.pitch, CHUNK)
    if spec.coding.scope == "token":  # each part reads the whole row
        parts = max(1, min(parts, gpu.sms * _SM_WARPS // max(1, rows)))
    params = QuantizeParams(*source, rows, live_rows, columns, parts, target.base, *target[2:])
    return Quantization(spec, params, rows * parts)
