"""Chooses each token's experts and their weights."""

import math
from collections.abc import Callable

import cutlass
from cutlass import Float32, Int32, Int64, cute

from cute_kernels.numerics.scores import finite_logit, scoring_function
from cute_kernels.numerics.topk import EXCLUDED, largest, sum_of_best_two, to_key, top_k
from cute_kernels.primitives.memory import global_array
from cute_kernels.primitives.ptx import keep_parameters
from cute_kernels.primitives.scalar import divide, select
from cute_kernels.primitives.warp import reduce_int, sum_float, warp_index
from cute_kernels.specs.routing import RouteParams, RouteSpec, RoutingRule


def _keep_best_groups(rule: RoutingRule, keys: list[Int32]) -> list[Int32]:
    lane, size = cute.arch.lane_idx(), rule.experts // rule.groups
    group_of = [divide(32 * i + lane, size)[0] for i in range(len(keys))]
    group_key = Int32(EXCLUDED)  # lane g holds group g's
    for group in range(rule.groups):
        spanned = range(group * size // 32, ((group + 1) * size - 1) // 32 + 1)
        members = [select(group_of[i] == group, keys[i], EXCLUDED) for i in spanned]
        key = largest(members) if rule.group_scoring == "max" else to_key(sum_of_best_two(members))
        group_key = select(lane == group, key, group_key)
    best = top_k([group_key], rule.top_groups)
    kept = reduce_int("add", select(lane < rule.top_groups, Int32(1) << best, 0))
    return [select((kept >> (g & 31)) & 1 == 1, key, EXCLUDED) for g, key in zip(group_of, keys, strict=True)]


def choose(rule: RoutingRule, params: RouteParams, token: Int32) -> tuple[Int32, Callable[[], Float32]]:
    """Returns, in each lane j below top_k, the token's j-th expert and a function that gives its weight."""
    lane = cute.arch.lane_idx()
    row = global_array(params.logits, rule.logits_dtype) + Int64(token) * params.logits_token_stride

    def logit(expert: Int32) -> Float32:
        return finite_logit(Float32(row[Int64(expert) * params.logits_expert_stride]))

    starts = range(0, rule.experts, 32)
    exists = [start + lane < rule.experts for start in starts]
    experts = [cutlass.min(start + lane, rule.experts - 1) for start in starts]
    logits = [select(real, logit(e), -math.inf) for real, e in zip(exists, experts, strict=True)]
    score = scoring_function(rule.scoring, logits)

    # Scores rise with logits, and logits neither saturate nor underflow into ties.
    only_order_matters = rule.bias_dtype is None and (rule.groups == 1 or rule.group_scoring == "max")
    selection_scores = logits if only_order_matters else [score(z) for z in logits]
    if rule.bias_dtype is not None:
        bias = global_array(params.bias, rule.bias_dtype)
        selection_scores = [
            selection_score + Float32(bias[e])
            for selection_score, e in zip(selection_scores, experts, strict=True)
        ]
    keys = [
        select(real, to_key(selection_score), EXCLUDED)
        for real, selection_score in zip(exists, selection_scores, strict=True)
    ]
    if rule.groups > 1:
        keys = _keep_best_groups(rule, keys)

    expert = top_k(keys, rule.top_k)

    def weigh() -> Float32:
        weight = select(lane < rule.top_k, score(logit(expert)), 0.0)
        return (weight / (sum_float(weight) + 1e-20) if rule.renormalize else weight) * params.scale

    return expert, weigh


@cute.jit
def route_token(rule: RoutingRule, params: RouteParams, token: Int32) -> None:
    """Writes the token's int32 ids and fp32 weights, best first. One warp calls this."""
    expert, weigh = choose(rule, params, token)
    lane, weight = cute.arch.lane_idx(), weigh()
    if lane < rule.top_k:
        global_array(params.ids, Int32)[token * rule.top_k + lane] = expert
        global_array(params.weights, Float32)[token * rule.top_k + lane] = weight


@cute.kernel
def route(spec: cutlass.Constexpr[RouteSpec], params: RouteParams) -> None:
    keep_parameters(params)
    cute.arch.griddepcontrol_launch_dependents()
    cute.arch.griddepcontrol_wait()
    token = cute.arch.block_idx()[0] * (spec.threads // 32) + warp_index()
    if token < params.tokens:
        route_token(spec.rule, params, token)
