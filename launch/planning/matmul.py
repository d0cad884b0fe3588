"""Describes a matrix, and the rows that it multiplies, to whichever kernel runs it."""

import functools
from typing import NamedTuple, cast

from cute_kernels.specs.matmul import (
    BiasParams,
    GlobalScaleParams,
    InputScaleParams,
    MatmulParams,
    OrderParams,
    SharedExpertParams,
    SmoothingParams,
    WeightScaleParams,
    ZeroPointParams,
)
from launch.arguments.operands import Operand
from launch.formats.grouped import ZERO_POINT_ROWS
from launch.planning.plan import Ref, named
from launch.planning.rows import ConvertedRows, Rows
from launch.problem.weights import Matrix


class Order(NamedTuple):
    """Where the sort's results lie. Rows that arrive sorted have only offsets."""

    rows: int
    offsets: Ref | int = 0
    token_of_row: Ref | int = 0
    weight_of_row: Ref | int = 0
    row_of_slot: Ref | int = 0
    counters: Ref | None = None  # zeroed by the sort: an int32 for each GEMM launch that follows it


class Slab(NamedTuple):
    """The output columns of one launch."""

    number: int
    first: int
    columns: int


def slabs_of(columns: int, width: int) -> list[Slab]:
    return [Slab(i, first, min(width, columns - first)) for i, first in enumerate(range(0, columns, width))]


class _SideParams(NamedTuple):
    """The parameters of a matrix's smaller tensors."""

    bias: BiasParams
    scales: WeightScaleParams = WeightScaleParams()
    smoothing: SmoothingParams = SmoothingParams()
    zero_points: ZeroPointParams = ZeroPointParams()
    global_scales: GlobalScaleParams = GlobalScaleParams()


def _element(given: Operand, index: int) -> Ref:
    return named(given.name).plus(index * given.dtype.itemsize)


@functools.lru_cache(maxsize=1024)
def _side_params(matrix: Matrix, first_column: int) -> _SideParams:
    """Returns them for the output columns from the first on."""
    column_step, pair_step = matrix.pairs or (1, 0)
    params, first_row = _SideParams(BiasParams(0, 0, column_step, pair_step)), first_column * column_step
    if given := matrix.bias:
        params = _SideParams(BiasParams(_element(given, first_row), given.strides[0], column_step, pair_step))
    if (given := matrix.stored.scales) and (extent := matrix.spec("bfloat16").weights.scales):
        layout = matrix.scale_layout
        first_scale = first_column * layout.column_step // extent.rows * layout.row_stride
        params = params._replace(scales=WeightScaleParams(_element(given, first_scale), *layout))
    if given := matrix.smoothing:
        expert_stride = given.strides[0] if len(given.shape) == 2 else 0
        params = params._replace(smoothing=SmoothingParams(named(given.name), expert_stride))
    if given := matrix.stored.zero_points:
        base = _element(given, first_row // ZERO_POINT_ROWS * given.strides[1])
        params = params._replace(zero_points=ZeroPointParams(base, *given.strides[:2]))
    if given := matrix.stored.global_scales:
        pair_stride = given.strides[1] if given.shape[1:] == (2,) else 0
        params = params._replace(
            global_scales=GlobalScaleParams(named(given.name), given.strides[0], pair_stride)
        )
    return params


@functools.lru_cache(maxsize=1024)
def _shared_params(matrix: Matrix, first_column: int) -> SharedExpertParams:
    if (shared := matrix.shared) is None:
        return SharedExpertParams()
    routed, own = _side_params(matrix, first_column), _side_params(shared, first_column)

    def base(field: str, given: Operand | None) -> Ref | int:
        if given is None:
            return 0
        routed_bytes = matrix.experts * getattr(routed, field).expert_stride * given.dtype.itemsize
        return cast(Ref, getattr(own, field).base).plus(-routed_bytes)

    return SharedExpertParams(
        weight_scales=base("scales", shared.stored.scales),
        zero_points=base("zero_points", shared.stored.zero_points),
        global_scales=base("global_scales", shared.stored.global_scales),
        bias=base("bias", shared.bias),
        smoothing=base("smoothing", shared.smoothing),
    )


def matmul_params(
    matrix: Matrix, order: Order, x: Rows | ConvertedRows, out: Rows | ConvertedRows, slab: Slab | None = None
) -> MatmulParams:
    bias, weight_scales, smoothing, zero_points, global_scales = _side_params(
        matrix, slab.first if slab else 0
    )
    return MatmulParams(
        order=OrderParams(order.offsets, order.token_of_row, order.weight_of_row),
        x=x.base,
        x_pitch=x.pitch,
        bias=bias,
        out=out.base,
        out_pitch=out.pitch,
        experts=matrix.all_experts,
        rows=order.rows,
        columns=slab.columns if slab else matrix.columns,
        depth=matrix.row_words,
        limit=matrix.limit,
        x_scales=x.scales if isinstance(x, ConvertedRows) else InputScaleParams(),
        weight_scales=weight_scales,
        smoothing=smoothing,
        out_scales=out.scales.base if isinstance(out, ConvertedRows) else 0,
        zero_points=zero_points,
        global_scales=global_scales,
        shared_expert=_shared_params(matrix, slab.first if slab else 0),
    )
