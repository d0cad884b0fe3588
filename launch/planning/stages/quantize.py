"""Plans quantising or interleaving a matrix's input: x in the prepare stage, and h in the experts'."""

from dataclasses import replace
from typing import NamedTuple

from cute_kernels.specs.base import WARP, ceil_div
from cute_kernels.specs.formats import ActivationFormat
from cute_kernels.specs.matmul import InputScaleParams
from cute_kernels.specs.quantize import CHUNK, QuantizeParams, QuantizeSpec
from launch.planning.plan import Launch, Plan, Ref
from launch.planning.rows import ConvertedRows, Rows, static_scale
from launch.problem.gpu import Gpu
from launch.problem.weights import Matrix

_SM_WARPS = 32  # that quantise at once


class Quantization(NamedTuple):
    """Work for a launch of its own, or for spare blocks of another."""

    spec: QuantizeSpec
    params: QuantizeParams
    warps: int

    def for_sparse_rows(self) -> "Quantization":
        """Returns the same work for rows that are mostly padding: a warp for each, which looks first."""
        return Quantization(
            replace(self.spec, is_sparse=True), self.params._replace(parts=1), self.params.rows
        )

    def launch(self) -> Launch:
        return Launch(self.spec, ceil_div(WARP * self.warps, self.spec.threads), self.params)


def _target_format(matrix: Matrix, dtype: str = "bfloat16") -> ActivationFormat:
    target = matrix.converted_input(dtype)
    assert target is not None
    return target


def scratch_input(plan: Plan, matrix: Matrix, rows: int, gathered: bool = False) -> ConvertedRows:
    """Reserves so many rows of the matrix's converted input."""
    name, target = f"input of {matrix.data.name}", _target_format(matrix)
    pitch = matrix.depth * target.bits // 8
    codes = plan.scratch(name, rows * pitch)
    if not target.has_dynamic_scales:
        return ConvertedRows(codes, pitch, InputScaleParams(static_scale(plan, matrix)))
    blocks = target.scales_in_row(matrix.depth)
    # A gather reads one token's scales together, and a sorted tile one block's.
    strides = (blocks, 1) if gathered else (1, rows)
    return ConvertedRows(codes, pitch, InputScaleParams(plan.scratch(name, 4 * rows * blocks), *strides))


def quantization(
    gpu: Gpu,
    matrix: Matrix,
    dtype: str,
    source: Rows,
    target: ConvertedRows,
    rows: int,
    *,
    live_rows: Ref | int = 0,
    copies: int = 0,
    row_of_slot: Ref | int = 0,
) -> Quantization:
    """Returns the work of quantising so many rows. The keywords are those of the kernel."""
    spec, parts = QuantizeSpec(dtype, _target_format(matrix, dtype), copies), ceil_div(matrix.depth, CHUNK)
    if spec.target.scope == "token":  # each part reads the whole row
        parts = max(1, min(parts, gpu.sms * _SM_WARPS // max(1, rows)))
    params = QuantizeParams(
        *source, rows, live_rows, matrix.depth, parts, target.base, *target.scales, row_of_slot
    )
    return Quantization(spec, params, rows * parts)
