"""The first stage: routes the tokens, sorts the choices by expert, and quantises x."""

from typing import NamedTuple

from cute_kernels.specs.base import WARP, ceil_div
from cute_kernels.specs.quantize import QuantizeParams
from cute_kernels.specs.routing import (
    COUNTERS,
    ChoiceParams,
    Choices,
    RouteParams,
    RouteSpec,
    SortParams,
    SortSpec,
)
from launch.arguments.operands import dtype_name, dtype_name_of
from launch.planning.matmul import Order
from launch.planning.plan import Launch, Plan, Ref, address_of, named
from launch.planning.rows import ConvertedRows, Rows
from launch.planning.stages.quantize import Quantization, quantization, scratch_input
from launch.problem.gpu import Gpu
from launch.problem.layer import LayerProblem
from launch.problem.routing import Logits
from launch.problem.steps import SortProblem
from launch.scheduling.schedule import SortSchedule, TiledSchedule
from launch.scheduling.tiled import ONE_LAUNCH_ROWS

_MAX_SORT_BLOCKS = 128  # each block reads every block's histogram
_BLOCK_ROWS = 512  # and half as many while the sort is one launch


class ChoiceSource(NamedTuple):
    """Where a kernel finds each token's experts, or the logits to choose them from."""

    spec: Choices
    params: ChoiceParams


def route_params(routing: Logits, tokens: int, ids: Ref, weights: Ref) -> RouteParams:
    token_stride, expert_stride = routing.logits.strides
    logits, bias = named(routing.logits.name), address_of(routing.bias)
    return RouteParams(tokens, ids, weights, logits, token_stride, expert_stride, bias, routing.router.scale)


def add_route(plan: Plan, routing: Logits, params: RouteParams) -> None:
    plan.add(Launch(RouteSpec(routing.rule), ceil_div(params.tokens, RouteSpec.threads // WARP), params))


def describe_choices(plan: Plan, problem: LayerProblem | SortProblem, routes: bool = True) -> ChoiceSource:
    """Describes the choices to the kernel that reads them.

    Given logits, that kernel `routes` the tokens itself, or else a launch is added here to do so.
    """
    routing, weights, tokens, top_k = problem.routing, problem.weights, problem.tokens, problem.routing.top_k
    rule = None
    if isinstance(routing, Logits):
        ids = named(routing.out_ids.name) if routing.out_ids else plan.scratch("topk_ids", 4 * tokens * top_k)
        route = route_params(routing, tokens, ids, plan.scratch("topk_weights", 4 * tokens * top_k))
        dtypes, strides = ("int32", "float32"), (top_k, 1, top_k, 1)
        if routes:
            rule = routing.rule
        else:
            add_route(plan, routing, route)
    else:
        given_ids, given_weights = routing
        route = RouteParams(tokens, named(given_ids.name), named(given_weights.name))
        dtypes = given_ids.dtype_name, given_weights.dtype_name
        strides = (*given_ids.strides, *given_weights.strides)  # type: ignore[assignment]
    side_dtypes = dtype_name_of(weights.expert_map), dtype_name_of(problem.num_tokens)
    has_padding = problem.padding is not None
    spec = Choices(weights.experts, weights.w2.experts, top_k, *dtypes, *side_dtypes, rule, has_padding)
    sides = address_of(weights.expert_map), address_of(problem.num_tokens), address_of(problem.padding)
    return ChoiceSource(spec, ChoiceParams(route, *strides, *sides))


def _most_sort_blocks(rows: int) -> int:
    """Returns a bound on the sort's blocks that never falls as the rows grow."""
    short = ceil_div(min(rows, ONE_LAUNCH_ROWS), _BLOCK_ROWS // 2)
    return min(_MAX_SORT_BLOCKS, max(1, short, ceil_div(rows, _BLOCK_ROWS)))


def add_sort(
    plan: Plan,
    problem: LayerProblem | SortProblem,
    schedule: SortSchedule,
    order: Order,
    beside: Quantization | None = None,
) -> None:
    """Sorts the choices into `order`. Spare blocks of the sort's first launch do the work `beside`."""
    choices = describe_choices(plan, problem, schedule.routes)
    most_blocks = 1 if schedule.routes else _most_sort_blocks(order.rows)
    block_tokens = max(1, ceil_div(problem.tokens, most_blocks))
    blocks = max(1, ceil_div(problem.tokens, block_tokens))
    first = SortSpec(
        "count" if schedule.counts_first else "whole", choices.spec, beside.spec if beside else None
    )
    params = SortParams(
        choices=choices.params,
        block_tokens=block_tokens,
        histograms=plan.scratch("histograms", 4 * most_blocks * first.bins),
        offsets=order.offsets,
        token_of_row=order.token_of_row,
        weight_of_row=order.weight_of_row,
        row_of_slot=order.row_of_slot,
        counters=order.counters or 0,
        blocks=blocks,
        quantize=beside.params if beside else QuantizeParams(),
    )
    plan.add(Launch(first, blocks + (ceil_div(beside.warps, first.warps) if beside else 0), params))
    if schedule.counts_first:
        plan.add(Launch(SortSpec("place", choices.spec), blocks, params))


def add_sort_and_quantize(
    plan: Plan, gpu: Gpu, problem: LayerProblem, schedule: TiledSchedule, x: Rows | ConvertedRows
) -> tuple[Order, Rows | ConvertedRows]:
    """Prepares a layer for the tiled GEMMs. Returns the rows' order, and x as GEMM1 reads it."""
    w13, tokens, rows, dtype = problem.weights.w13, problem.tokens, problem.rows, dtype_name(problem.x.dtype)
    order = Order(
        rows,
        plan.scratch("offsets", 4 * (w13.experts + 1)),
        plan.scratch("token_of_row", 4 * rows),
        plan.scratch("weight_of_row", 4 * rows),
        plan.scratch("row_of_slot", 4 * rows),
        plan.scratch("counters", 4 * COUNTERS),
    )
    if w13.input_format is None or isinstance(x, ConvertedRows):
        add_sort(plan, problem, schedule.sort, order)
        return order, x
    if schedule.presorts_input:
        add_sort(plan, problem, schedule.sort, order)
        codes, copies = scratch_input(plan, w13, rows), problem.shape.top_k
        work = quantization(gpu, w13, dtype, x, codes, tokens, copies=copies, row_of_slot=order.row_of_slot)
        plan.add(work.launch())
    else:
        codes = scratch_input(plan, w13, tokens, gathered=True)
        add_sort(plan, problem, schedule.sort, order, beside=quantization(gpu, w13, dtype, x, codes, tokens))
    return order, codes
