"""Plans the quantisation of a matrix's input. The prepare stage does that to x, and the experts' to h."""

from typing import NamedTuple

from cute_kernels.specs.base import WARP, ceil_div
from cute_kernels.specs.formats import ActivationFormat
from cute_kernels.specs.matmul import InputScaleParams
from cute_kernels.specs.quantize import CHUNK, QuantizeParams, QuantizeSpec
from launch.planning.plan import Launch, Plan, Ref, named
from launch.planning.rows import QuantizedRows, Rows
from launch.problem.gpu import Gpu
from launch.problem.weights import Matrix

_SM_WARPS = 32  # that quantise at once


class Quantization(NamedTuple):
    """Work for a launch of its own, or for spare blocks of another."""

    spec: QuantizeSpec
    params: QuantizeParams
    warps: int

    def launch(self) -> Launch:
        return Launch(self.spec, ceil_div(WARP * self.warps, self.spec.threads), self.params)


def _target_format(matrix: Matrix) -> ActivationFormat:
    assert matrix.input_format is not None
    return matrix.input_format


def scratch_input(plan: Plan, matrix: Matrix, rows: int, gathered: bool = False) -> QuantizedRows:
    """Reserves so many rows of the matrix's quantised input."""
    name = f"input of {matrix.data.name}"
    codes = plan.scratch(name, rows * matrix.depth)
    if matrix.input_scale:
        return QuantizedRows(codes, matrix.depth, InputScaleParams(named(matrix.input_scale.name)))
    blocks = _target_format(matrix).scales_in_row(matrix.depth)
    # A gather reads one token's scales together, and a sorted tile one block's.
    strides = (blocks, 1) if gathered else (1, rows)
    return QuantizedRows(
        codes, matrix.depth, InputScaleParams(plan.scratch(name, 4 * rows * blocks), *strides)
    )


def quantization(
    gpu: Gpu,
    matrix: Matrix,
    dtype: str,
    source: Rows,
    target: QuantizedRows,
    rows: int,
    *,
    live_rows: Ref | int = 0,
    copies: int = 0,
    row_of_slot: Ref | int = 0,
) -> Quantization:
    """Returns the work of quantising so many rows. The keywords are those of the kernel."""
    spec, parts = QuantizeSpec(dtype, _target_format(matrix), copies), ceil_div(matrix.depth, CHUNK)
    if spec.target.scope == "token":  # each part reads the whole row
        parts = max(1, min(parts, gpu.sms * _SM_WARPS // max(1, rows)))
    params = QuantizeParams(
        *source, rows, live_rows, matrix.depth, parts, target.base, *target.scales, row_of_slot
    )
    return Quantization(spec, params, rows * parts)
