"""What comes before the routing: x times a router's weights, and times a shared expert's gate."""

import functools
from typing import NamedTuple

from cute_kernels.specs.base import ceil_div, round_up
from cute_kernels.specs.linear import LinearParams, LinearSpec, LinearTile, LogitsFormat, SpanParams
from launch.arguments.operands import ALIGNMENT, Operand, dtype_name, dtype_name_of
from launch.formats import DENSE
from launch.formats.base import ScaleLayout, Stored
from launch.planning.matmul import Order
from launch.planning.plan import Launch, Plan, Ref, address_of, named
from launch.planning.rows import Rows
from launch.planning.stages.tiled import TiledExperts
from launch.problem.gpu import Gpu
from launch.problem.layer import LayerProblem
from launch.problem.routing import Linear, Logits
from launch.problem.weights import Matrix
from launch.scheduling.schedule import GemmSchedule, LinearSchedule


class Products(NamedTuple):
    """Where the results lie, if the call has them."""

    logits: Ref | int = 0  # fp32 [T, E]
    gates: Ref | int = 0  # fp32 [T]


class _Factors(NamedTuple):
    """What one launch of the kernel for few tokens multiplies x by: the router's rows, the gate, or both."""

    tile: LinearTile
    linear: Linear | None
    gate: Operand | None


def _as_one_expert(given: Operand) -> Operand:
    return given._replace(shape=(1, *given.shape), strides=(0, *given.strides))


@functools.lru_cache(maxsize=1024)
def _as_matrix(linear: Linear) -> Matrix:
    (rows, depth), weight = linear.weight.shape, linear.weight
    data = _as_one_expert(weight if rows > 1 else weight._replace(strides=(depth, 1)))
    bias = _as_one_expert(linear.bias) if linear.bias else None
    return Matrix(Stored(data), DENSE, 1, rows, depth, None, ScaleLayout(), bias, None, None)


def _span(gpu: Gpu, blocks: int, matrix: Matrix | None) -> SpanParams:
    """Returns the memory of a matrix's one expert, or nothing if too little of it would stay in L2."""
    if matrix is None or not 0 < blocks <= gpu.sms:  # with more, memory is not idle
        return SpanParams()
    size = (matrix.rows - 1) * matrix.row_pitch + 2 * matrix.row_words
    if size > gpu.resident_l2_bytes * 3 // 4:
        return SpanParams()
    return SpanParams(named(matrix.data.name), round_up(ceil_div(size, blocks), ALIGNMENT), size)


def _logits_format(problem: LayerProblem) -> LogitsFormat:
    rounds = isinstance(problem.routing, Logits) and problem.routing.router.round_logits
    return problem.linear.weight.dtype_name if problem.linear and rounds else "float32"


def _launch_for_few_tokens(
    gpu: Gpu, problem: LayerProblem, factors: _Factors, x: Rows, products: Products, precedes_decode: bool
) -> Launch:
    tile, linear, gate = factors
    weight, bias = linear or (gate, None)
    assert weight is not None
    matrix = _as_matrix(linear) if linear else None
    spec = LinearSpec(
        tile=tile,
        x_dtype=dtype_name(problem.x.dtype),
        weight_dtype=weight.dtype_name,
        bias_dtype=dtype_name_of(bias),
        logits=_logits_format(problem) if linear else "float32",
        keeps_most_smem=precedes_decode,
    )
    experts = matrix.rows if matrix else 0
    row_tiles = ceil_div(experts + 1 if gate else experts, tile.rows)
    blocks = row_tiles * ceil_div(problem.tokens, tile.tokens)
    apart, weights = problem.shared_apart, problem.weights
    shared = (apart.w13, apart.w2) if apart else (weights.w13.shared, weights.w2.shared)
    params = LinearParams(
        *x,
        tokens=problem.tokens,
        depth=problem.shape.hidden,
        weights=named(weight.name),
        weight_pitch=matrix.row_pitch if matrix else 0,
        experts=experts,
        bias=address_of(bias),
        logits=products.logits,
        gate=address_of(gate),
        gates=products.gates,
        row_tiles=row_tiles,
        own_span=_span(gpu, blocks, matrix),
        shared_w13_span=_span(gpu, blocks, shared[0]),
        shared_w2_span=_span(gpu, blocks, shared[1]),
    )
    return Launch(spec, blocks, params)


def scratch_products(plan: Plan, tokens: int, logits: int, has_gate: bool) -> Products:
    """Returns scratch for so many logits of each token, and for its gate."""
    return Products(
        plan.scratch("logits", 4 * tokens * logits) if logits else 0,
        plan.scratch("gates", 4 * tokens) if has_gate else 0,
    )


def add_linear(plan: Plan, gpu: Gpu, problem: LayerProblem, schedule: LinearSchedule, x: Rows) -> Products:
    linear, gate = problem.linear, problem.shared_gate
    tokens, experts = problem.tokens, problem.shape.experts
    products = scratch_products(plan, tokens, experts if linear else 0, gate is not None)

    def add_for_few_tokens(factors: _Factors) -> None:
        plan.add(_launch_for_few_tokens(gpu, problem, factors, x, products, schedule.precedes_decode))

    if schedule.gate:
        add_for_few_tokens(_Factors(schedule.gate, None, gate))
    if isinstance(schedule.router, LinearTile):
        add_for_few_tokens(_Factors(schedule.router, linear, None if schedule.gate else gate))
    elif linear and isinstance(schedule.router, GemmSchedule):
        assert isinstance(products.logits, Ref)
        gemm = TiledExperts(plan, gpu, Order(tokens), dtype_name(problem.x.dtype))
        gemm.add_logits(
            _as_matrix(linear),
            schedule.router,
            x,
            Rows(products.logits, 4 * experts),
            _logits_format(problem),
        )
    return products
