"""The first stage: routes the tokens, sorts the choices by expert, and quantises x."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from cute_kernels.specs.base import WARP, ceil_div
from cute_kernels.specs.quantize import QuantizeParams
from cute_kernels.specs.routing import (
    COUNTERS,
    ChoiceParams,
    Choices,
    RouteParams,
    RouteSpec,
    SharedSlot,
    SortParams,
    SortSpec,
)
from launch.arguments.operands import dtype_name, dtype_name_of
from launch.planning.matmul import Order
from launch.planning.plan import Launch, Plan, Ref, address_of, named
from launch.planning.rows import ConvertedRows, Rows
from launch.planning.stages.linear import Products
from launch.planning.stages.quantize import Quantization, quantization, scratch_input
from launch.problem.gpu import Gpu
from launch.problem.layer import LayerProblem
from launch.problem.routing import GivenChoices, Linear, Logits
from launch.problem.steps import SortProblem
from launch.scheduling.schedule import SortSchedule, TiledSchedule
from launch.scheduling.tiled import ONE_LAUNCH_ROWS

_MAX_SORT_BLOCKS = 128  # each block reads every block's histogram
_BLOCK_ROWS = 512  # and half as many while the sort is one launch


class ChoiceSource(NamedTuple):
    """Where a kernel finds each token's experts, or the logits to choose them from."""

    spec: Choices
    params: ChoiceParams


def route_params(routing: Logits, tokens: int, ids: Ref, weights: Ref, made: Ref | int = 0) -> RouteParams:
    """Returns them for the logits that were given, or that an earlier launch has `made`."""
    source = routing.source
    logits = made if isinstance(source, Linear) else named(source.name)
    token_stride, expert_stride = (routing.experts, 1) if isinstance(source, Linear) else source.strides
    return RouteParams(
        tokens,
        ids,
        weights,
        logits,
        token_stride,
        expert_stride,
        address_of(routing.bias),
        routing.router.scale,
    )


def add_route(plan: Plan, routing: Logits, params: RouteParams) -> None:
    plan.add(Launch(RouteSpec(routing.rule), ceil_div(params.tokens, RouteSpec.threads // WARP), params))


def _choice_source(
    problem: LayerProblem | SortProblem, route: RouteParams, dtypes: tuple[str, str], strides: Sequence[int]
) -> ChoiceSource:
    weights, top_k = problem.weights, problem.routing.top_k
    side_dtypes = dtype_name_of(weights.expert_map), dtype_name_of(problem.num_tokens)
    spec = Choices(weights.experts, weights.w2.experts, top_k, *dtypes, *side_dtypes, rule=None)
    sides = address_of(weights.expert_map), address_of(problem.num_tokens)
    return ChoiceSource(spec, ChoiceParams(route, *strides, *sides))  # type: ignore[call-arg]


def given_choices(problem: LayerProblem | SortProblem, routing: GivenChoices) -> ChoiceSource:
    ids, weights = routing
    route = RouteParams(problem.tokens, named(ids.name), named(weights.name))
    return _choice_source(
        problem, route, (ids.dtype_name, weights.dtype_name), (*ids.strides, *weights.strides)
    )


def _choices_from_logits(
    plan: Plan, problem: LayerProblem, routing: Logits, made: Ref | int, routes: bool
) -> ChoiceSource:
    tokens, top_k = problem.tokens, routing.top_k
    ids, weights = (
        named(given.name) if given else plan.scratch(name, 4 * tokens * top_k)
        for name, given in [("topk_ids", routing.out_ids), ("topk_weights", routing.out_weights)]
    )
    route = route_params(routing, tokens, ids, weights, made)
    spec, params = _choice_source(problem, route, ("int32", "float32"), (top_k, 1, top_k, 1))
    if not routes:
        add_route(plan, routing, route)
    return ChoiceSource(replace(spec, rule=routing.rule) if routes else spec, params)


def describe_choices(plan: Plan, problem: LayerProblem, products: Products, routes: bool) -> ChoiceSource:
    """Describes a layer's choices to the kernels that read them.

    Given logits, such a kernel `routes` the tokens itself, or else a launch is added here to do so.
    """
    if isinstance(problem.routing, Logits):
        spec, params = _choices_from_logits(plan, problem, problem.routing, products.logits, routes)
    else:
        assert isinstance(problem.routing, GivenChoices)
        spec, params = given_choices(problem, problem.routing)
    if problem.padding:
        spec = replace(spec, has_padding=True)
    if problem.shape.shared_expert:
        spec = replace(
            spec,
            local_experts=spec.local_experts + 1,
            top_k=spec.top_k + 1,
            shared_slot=_shared_slot(products.gates),
        )
    return ChoiceSource(
        spec,
        params._replace(
            padding=address_of(problem.padding),
            gates=products.gates,
            expert_load=address_of(problem.expert_load),
        ),
    )


def _shared_slot(gates: Ref | int) -> SharedSlot:
    return "gated" if gates else "plain"


def only_shared_choices(routed: ChoiceSource) -> ChoiceSource:
    """Returns the choices of a shared expert's own launches, from those of the routed experts."""
    spec = replace(
        routed.spec, local_experts=1, top_k=1, rule=None, shared_slot=_shared_slot(routed.params.gates)
    )
    return ChoiceSource(spec, routed.params._replace(expert_load=0))


def _most_sort_blocks(rows: int) -> int:
    """Returns a bound on the sort's blocks that never falls as the rows grow."""
    short = ceil_div(min(rows, ONE_LAUNCH_ROWS), _BLOCK_ROWS // 2)
    return min(_MAX_SORT_BLOCKS, max(1, short, ceil_div(rows, _BLOCK_ROWS)))


def add_sort(
    plan: Plan,
    choices: ChoiceSource,
    schedule: SortSchedule,
    order: Order,
    beside: Quantization | None = None,
) -> None:
    """Sorts the choices into `order`. Spare blocks of the sort's first launch do the work `beside`."""
    tokens = choices.params.route.tokens
    most_blocks = 1 if schedule.routes else _most_sort_blocks(order.rows)
    block_tokens = max(1, ceil_div(tokens, most_blocks))
    blocks = max(1, ceil_div(tokens, block_tokens))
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
    plan: Plan,
    gpu: Gpu,
    problem: LayerProblem,
    schedule: TiledSchedule,
    choices: ChoiceSource,
    x: Rows | ConvertedRows,
) -> tuple[Order, Rows | ConvertedRows]:
    """Prepares a layer for the tiled GEMMs. Returns the rows' order, and x as GEMM1 reads it."""
    w13, tokens, rows, dtype = problem.weights.w13, problem.tokens, problem.rows, dtype_name(problem.x.dtype)
    order = Order(
        rows,
        plan.scratch("offsets", 4 * (w13.all_experts + 1)),
        plan.scratch("token_of_row", 4 * rows),
        plan.scratch("weight_of_row", 4 * rows),
        plan.scratch("row_of_slot", 4 * rows),
        plan.scratch("counters", 4 * COUNTERS),
    )
    if w13.input_format is None or isinstance(x, ConvertedRows):
        add_sort(plan, choices, schedule.sort, order)
        return order, x
    if schedule.presorts_input:
        add_sort(plan, choices, schedule.sort, order)
        codes, copies = scratch_input(plan, w13, rows), problem.shape.slots
        work = quantization(gpu, w13, dtype, x, codes, tokens, copies=copies, row_of_slot=order.row_of_slot)
        plan.add(work.launch())
    else:
        codes = scratch_input(plan, w13, tokens, gathered=True)
        add_sort(plan, choices, schedule.sort, order, beside=quantization(gpu, w13, dtype, x, codes, tokens))
    return order, codes
