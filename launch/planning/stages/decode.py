"""The experts' stage as the two decode kernels. They route, sort and quantise for themselves."""

import functools
from typing import Any

from cute_kernels.specs.base import VECTOR, KernelSpec, ceil_div
from cute_kernels.specs.decode import (
    HINT_BYTES,
    HINTS,
    CombineParams,
    DecodeGemm1Spec,
    DecodeGemm2Params,
    DecodeGemm2Spec,
    DecodeParams,
    WeightParams,
    WindowParams,
    fast_divisor,
    grid_params,
)
from cute_kernels.specs.matmul import InputScaleParams
from launch.arguments.checks import INT32_LIMIT
from launch.arguments.operands import dtype_name
from launch.planning.matmul import Order, matmul_params
from launch.planning.plan import Launch, Plan, Ref, named
from launch.planning.rows import ConvertedRows, Rows, scratch_rows, static_scale
from launch.planning.stages.prepare import ChoiceSource
from launch.planning.stages.quantize import scratch_input
from launch.problem.gpu import Gpu
from launch.problem.layer import LayerProblem
from launch.problem.weights import Matrix
from launch.scheduling.decode import row_pitch_in_block
from launch.scheduling.schedule import DecodeSchedule


@functools.lru_cache(maxsize=4096)
def _spec_and_window(kind: Any, matrix: Matrix, dtype: str, **fields: Any) -> tuple[Any, WindowParams]:
    spec = kind(**vars(matrix.decode_spec(dtype)) | fields)
    return spec, spec.window(matrix.row_words)


def _weight_params(matrix: Matrix) -> WeightParams:
    data, (column, half) = matrix.data, matrix.pairs or (1, VECTOR)
    expert, row = data.dtype.itemsize * data.strides[0], matrix.row_pitch
    if column * row >= INT32_LIMIT:
        raise ValueError(
            f"{data.name} has strides {list(data.strides)}; to decode, its rows must be under 1 GiB apart"
        )
    shared = named(matrix.shared.data.name).plus(-matrix.experts * expert) if matrix.shared else 0
    return WeightParams(named(data.name), expert, column * row, half * row, shared)


class DecodeExperts:
    """Adds the two kernels to a plan."""

    def __init__(
        self, plan: Plan, gpu: Gpu, problem: LayerProblem, schedule: DecodeSchedule, choices: ChoiceSource
    ) -> None:
        self._plan, self._problem, self._schedule, self._choices = plan, problem, schedule, choices
        self._dtype = dtype_name(problem.x.dtype)
        self._blocks = gpu.sms
        self._hints = plan.scratch("hints", HINTS * HINT_BYTES)

    def add_gemm1(self, x: Rows | ConvertedRows) -> Rows | ConvertedRows:
        """Returns h as GEMM2 reads it."""
        w13, w2, rows = self._problem.weights.w13, self._problem.weights.w2, self._problem.rows
        output = w2.converted_input(self._dtype) if self._schedule.converts_h else None
        h = (
            scratch_input(self._plan, w2, rows)
            if output
            else scratch_rows(self._plan, "h", rows, w13.columns)
        )
        spec, params = self._describe(
            DecodeGemm1Spec,
            w13,
            x,
            h,
            **self._schedule.gemm1._asdict(),
            gather=True,
            converted_output=output,
        )
        self._plan.add(Launch(spec, self._blocks, params))
        return h

    def add_gemm2_and_sum(self, h: Rows | ConvertedRows, shared: Rows | None, out: Rows) -> None:
        hidden = self._problem.weights.hidden
        fewest_blocks = self._blocks // max(1, self._schedule.teams)  # in a team
        smem_pitch = row_pitch_in_block(hidden, fewest_blocks) if self._schedule.rows_in_smem else 0
        shared_base, shared_pitch = shared or (0, 0)
        combine = CombineParams(0, smem_pitch, shared_base, shared_pitch, *out)
        self._add_gemm2(h, combine, shared=shared is not None)

    def add_gemm2(self, h: Rows | ConvertedRows) -> tuple[Rows, Ref]:
        """Returns the weighted rows and each slot's row, for the next launch to sum."""
        row_of_slot = self._plan.scratch("row_of_slot", 4 * self._problem.rows)
        return self._add_gemm2(h, CombineParams(row_of_slot), combines=False), row_of_slot

    def _add_gemm2(self, h: Rows | ConvertedRows, combine: CombineParams, **fields: Any) -> Rows:
        w2 = self._problem.weights.w2
        rows = scratch_rows(self._plan, "rows", self._problem.rows, w2.columns)
        spec, params = self._describe(
            DecodeGemm2Spec,
            w2,
            h,
            rows,
            **self._schedule.gemm2._asdict(),
            **fields,
        )
        self._plan.add(Launch(spec, self._blocks, DecodeGemm2Params(params, combine)))
        return rows

    def _describe(
        self,
        kind: Any,
        matrix: Matrix,
        x: Rows | ConvertedRows,
        out: Rows | ConvertedRows,
        **fields: Any,
    ) -> tuple[KernelSpec, DecodeParams]:
        spec, window = _spec_and_window(
            kind,
            matrix,
            self._dtype,
            choices=self._choices.spec,
            single_token=self._schedule.teams > 0,
            converts_input=matrix.converted_input(self._dtype) if isinstance(x, Rows) else None,
            **fields,
        )
        matmul = matmul_params(matrix, Order(self._problem.rows), x, out)
        if isinstance(x, Rows):  # the kernel quantises it
            matmul = matmul._replace(x_scales=InputScaleParams(static_scale(self._plan, matrix)))
        grid = grid_params(self._blocks, max(1, self._schedule.teams))
        column_tiles = fast_divisor(ceil_div(matrix.columns, spec.tile_columns))
        return spec, DecodeParams(
            matmul, _weight_params(matrix), self._choices.params, window, grid, column_tiles, self._hints
        )
