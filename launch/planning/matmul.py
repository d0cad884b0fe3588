"""Describes a matrix, and the rows that it multiplies, to whichever kernel runs it."""

import functools
from typing import NamedTuple

from cute_kernels.specs.matmul import (
    BiasParams,
    InputScaleParams,
    MatmulParams,
    OrderParams,
    SmoothingParams,
    WeightScaleParams,
)
from launch.planning.plan import Ref, address_of, named
from launch.planning.rows import QuantizedRows, Rows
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


@functools.lru_cache(maxsize=1024)
def _side_params(matrix: Matrix, first_column: int) -> tuple[BiasParams, WeightScaleParams, SmoothingParams]:
    """Returns the parameters of the matrix's smaller tensors, for the output columns from the first on."""
    column_step, pair_step = matrix.pairs or (1, 0)
    bias, scales, smoothing = BiasParams(0, 0, column_step, pair_step), WeightScaleParams(), SmoothingParams()
    if given := matrix.bias:
        base = named(given.name).plus(first_column * column_step * given.dtype.itemsize)
        bias = BiasParams(base, given.strides[0], column_step, pair_step)
    if (given := matrix.scales) and (extent := matrix.spec("bfloat16").weights.scales):
        layout = matrix.scale_layout
        first_scale = first_column * layout.column_step // extent.rows * layout.row_stride
        scales = WeightScaleParams(named(given.name).plus(first_scale * given.dtype.itemsize), *layout)
    if given := matrix.smoothing:
        smoothing = SmoothingParams(named(given.name), given.strides[0] if len(given.shape) == 2 else 0)
    return bias, scales, smoothing


def matmul_params(
    matrix: Matrix, order: Order, x: Rows | QuantizedRows, out: Rows | QuantizedRows, slab: Slab | None = None
) -> MatmulParams:
    bias, weight_scales, smoothing = _side_params(matrix, slab.first if slab else 0)
    return MatmulParams(
        order=OrderParams(order.offsets, order.token_of_row, order.weight_of_row),
        x=x.base,
        x_pitch=x.pitch,
        bias=bias,
        out=out.base,
        out_pitch=out.pitch,
        experts=matrix.experts,
        rows=order.rows,
        columns=slab.columns if slab else matrix.columns,
        depth=matrix.row_words,
        limit=matrix.limit,
        x_scales=x.scales
        if isinstance(x, QuantizedRows)
        else InputScaleParams(address_of(matrix.input_scale)),
        weight_scales=weight_scales,
        smoothing=smoothing,
        out_scales=out.scales.base if isinstance(out, QuantizedRows) else 0,
    )
