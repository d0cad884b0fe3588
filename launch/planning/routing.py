"""Plans routing and the sort by expert."""

import dataclasses
import math
from typing import NamedTuple

import torch

from cute_kernels.specs.base import ceil_div
from cute_kernels.specs.quantize import QuantizeParams
from cute_kernels.specs.routing import (
    GROUP_SCORINGS,
    MAX_EXPERTS,
    MAX_GROUPS,
    MAX_TOP_K,
    SCORINGS,
    ChoiceParams,
    Choices,
    RouteParams,
    RouteSpec,
    RoutingRule,
    SortParams,
    SortSpec,
)
from launch.planning.codes import Quantization
from launch.planning.operand import (
    FLOATS,
    INT32_LIMIT,
    INTEGERS,
    Operands,
    expect_choice,
    expect_integer,
    expect_scalar,
    optional_dtype,
)
from launch.planning.plan import Launch, Outputs, Plan, Ref, optional_ref
from launch.planning.tactic import LayerShape

_MAX_SORT_BLOCKS = 128  # each block reads every block's histogram
_ONE_LAUNCH_SLOTS = 8192  # up to here, counting them all in every block is faster than a second launch
_BLOCK_SLOTS = 512
_MAX_SLOTS = INT32_LIMIT // 2


class RouterOptions(NamedTuple):
    """The fields of `Router` that are not tensors."""

    top_k: int
    scoring: str
    renormalize: bool
    groups: int
    top_groups: int
    scale: float
    group_scoring: str

    def check(self) -> None:
        expect_integer("top_k", self.top_k, 1, MAX_TOP_K)
        expect_choice("scoring", self.scoring, SCORINGS)
        expect_choice("renormalize", self.renormalize, (True, False))
        expect_integer("groups", self.groups, 1, MAX_GROUPS)
        expect_integer("top_groups", self.top_groups, 1, self.groups)
        expect_choice("group_scoring", self.group_scoring, GROUP_SCORINGS)
        if not isinstance(self.scale, int | float) or not math.isfinite(self.scale):
            raise ValueError(f"scale={self.scale!r}; it must be a finite number")

    def check_experts(self, experts: int) -> None:
        expect_integer("the number of experts in logits", experts, 1, MAX_EXPERTS)
        size, remainder = divmod(experts, self.groups)
        smallest = 2 if self.group_scoring == "top2" else 1
        if self.groups > 1 and (remainder or size < smallest):
            raise ValueError(
                f"groups={self.groups} must split {experts} experts into equal groups of {smallest} or more"
            )
        if self.top_k > size * self.top_groups:
            raise ValueError(f"top_k={self.top_k}, but only {size * self.top_groups} experts can be chosen")


class Sorted(NamedTuple):
    """Where the sort's results lie. Input that arrives sorted has only offsets."""

    rows: int
    offsets: Ref
    token_of_row: Ref | None = None
    weight_of_row: Ref | None = None
    row_of_slot: Ref | None = None
    counters: Ref | None = None  # zeroed by the sort: an int32 for each GEMM launch that follows it


def count_slots(tokens: int, top_k: int) -> int:
    expect_integer("tokens * top_k", tokens * top_k, 0, _MAX_SLOTS)
    return tokens * top_k


def check_logits(
    operands: Operands, router: RouterOptions, tokens: int | None = None, experts: int | None = None
) -> RoutingRule:
    router.check()
    logits = operands["logits"].expect({"T": tokens, "E": experts}, FLOATS)
    tokens, experts = logits.shape
    router.check_experts(experts)
    count_slots(tokens, router.top_k)
    if "bias" in operands:
        operands["bias"].expect({"E": experts}, FLOATS).expect_dense_last()
    return RoutingRule(
        experts=experts,
        top_k=router.top_k,
        scoring=router.scoring,
        renormalize=bool(router.renormalize),
        groups=router.groups,
        top_groups=router.top_groups,
        logits_dtype=logits.dtype_name,
        bias_dtype=optional_dtype(operands, "bias"),
        group_scoring=router.group_scoring,
    )


def check_choices(operands: Operands, tokens: int | None = None) -> tuple[int, int]:
    """Checks `topk_ids` and `topk_weights`, and returns their shape."""
    tokens, top_k = operands["topk_ids"].expect({"T": tokens, "top_k": None}, INTEGERS).shape
    operands["topk_weights"].expect({"T": tokens, "top_k": top_k}, FLOATS)
    return tokens, top_k


def _route_params(operands: Operands, router: RouterOptions, ids: Ref, weights: Ref) -> RouteParams:
    logits = operands["logits"]
    token_stride, expert_stride = logits.strides
    bias = optional_ref(operands, "bias")
    return RouteParams(
        logits.shape[0], ids, weights, Ref("logits"), token_stride, expert_stride, bias, router.scale
    )


def _route_launch(rule: RoutingRule, params: RouteParams) -> Launch:
    return Launch(RouteSpec(rule), ceil_div(params.tokens, RouteSpec.threads // 32), params)


def route_outputs(tokens: int, top_k: int) -> Outputs:
    return {"topk_ids": ((tokens, top_k), torch.int32), "topk_weights": ((tokens, top_k), torch.float32)}


def sort_outputs(local_experts: int, tokens: int, top_k: int) -> Outputs:
    return {
        "offsets": ((local_experts + 1,), torch.int32),
        "token_of_row": ((tokens * top_k,), torch.int32),
        "weight_of_row": ((tokens * top_k,), torch.float32),
        "row_of_slot": ((tokens, top_k), torch.int32),
    }


def add_route(plan: Plan, operands: Operands, router: RouterOptions) -> None:
    rule = check_logits(operands, router)
    ids, weights = plan.outputs(route_outputs(operands["logits"].shape[0], router.top_k)).values()
    plan.launches.append(_route_launch(rule, _route_params(operands, router, ids, weights)))


def sort_blocks(slots: int) -> int:
    """The most blocks that the sort takes. It never falls as the slots grow."""
    short = ceil_div(min(slots, _ONE_LAUNCH_SLOTS), _BLOCK_SLOTS // 2)
    return min(_MAX_SORT_BLOCKS, max(1, short, ceil_div(slots, _BLOCK_SLOTS)))


def _chosen_ids(operands: Operands, tokens: int, top_k: int) -> Ref | None:
    if "out_ids" not in operands:
        return None
    operands["out_ids"].expect({"T": tokens, "top_k": top_k}, [torch.int32]).expect_contiguous()
    return Ref("out_ids")


def plan_choices(
    plan: Plan, operands: Operands, shape: LayerShape, router: RouterOptions | None, tokens: int
) -> tuple[Choices, ChoiceParams]:
    """The given ones or, with a router, those that will be made from the logits."""
    top_k, slots = shape.top_k, tokens * shape.top_k
    if router is None:
        rule, ids, weights = None, operands["topk_ids"], operands["topk_weights"]
        choices = RouteParams(tokens, Ref(ids.name), Ref(weights.name))
        dtypes, strides = (ids.dtype_name, weights.dtype_name), (*ids.strides, *weights.strides)
    else:
        rule = check_logits(operands, router, tokens, shape.experts)
        chosen = _chosen_ids(operands, tokens, top_k) or plan.scratch(4 * slots)
        choices = _route_params(operands, router, chosen, plan.scratch(4 * slots))
        dtypes, strides = ("int32", "float32"), (top_k, 1, top_k, 1)
    if "num_tokens" in operands:
        expect_scalar(operands["num_tokens"], INTEGERS)
    spec = Choices(
        experts=shape.experts,
        local_experts=shape.local_experts,
        top_k=top_k,
        ids_dtype=dtypes[0],
        weights_dtype=dtypes[1],
        map_dtype=optional_dtype(operands, "expert_map"),
        live_tokens_dtype=optional_dtype(operands, "num_tokens"),
        rule=rule,
    )
    sides = [optional_ref(operands, name) for name in ["expert_map", "num_tokens"]]
    return spec, ChoiceParams._make([choices, *strides, *sides])


def add_sort(
    plan: Plan,
    operands: Operands,
    shape: LayerShape,
    router: RouterOptions | None,
    result: Sorted,
    beside: Quantization | None = None,
) -> None:
    """Sorts the choices. The sort's first launch also does the work `beside`."""
    tokens = result.rows // shape.top_k
    choices, choice_params = plan_choices(plan, operands, shape, router, tokens)
    if choices.rule and tokens > SortSpec.warps:  # a warp routes one token at a time
        plan.launches.append(_route_launch(choices.rule, choice_params.route))
        choices = dataclasses.replace(choices, rule=None)
    most_blocks = 1 if choices.rule else sort_blocks(result.rows)
    block_tokens = max(1, ceil_div(tokens, most_blocks))
    blocks = max(1, ceil_div(tokens, block_tokens))
    spec = SortSpec("whole", choices)
    params = SortParams(
        choices=choice_params,
        block_tokens=block_tokens,
        histograms=plan.scratch(4 * most_blocks * spec.bins),
        offsets=result.offsets,
        token_of_row=result.token_of_row,
        weight_of_row=result.weight_of_row,
        row_of_slot=result.row_of_slot,
        counters=result.counters or 0,
        blocks=blocks,
        quantize=beside.params if beside else QuantizeParams(),
    )
    phases = [SortSpec("count", choices), SortSpec("place", choices)]
    if result.rows <= _ONE_LAUNCH_SLOTS:
        phases = [spec]
    first, *rest = (Launch(phase, blocks, params) for phase in phases)
    if beside:
        spare = ceil_div(beside.warps, spec.warps)
        first = Launch(dataclasses.replace(phases[0], quantize=beside.spec), blocks + spare, params)
    plan.launches += [first, *rest]
