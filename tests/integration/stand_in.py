"""Plans a call as usual, and then fills its results from the reference, with no GPU."""

import torch

from launch import ExpertOutputs, Experts, Norm, Quantized, Router, SortedRows, reference
from launch.planning.allreduce import NORM_TENSORS, Tail
from launch.planning.formats import SCALES
from launch.runtime.dispatch import dry_run, execute, is_dry

EXPERT_TENSORS = ("w13", "w2", "b13", "b2", "expert_map", *SCALES)
NORM_FIELDS = ("weight", "residual", "bias", "pre_weight", "quant_scale")


def experts_of(given, options):
    return Experts(**{name: given.get(name) for name in EXPERT_TENSORS}, **options.keywords())


def input_of(given, name, options):
    if options.decoded is None:
        return given[name]
    return Quantized(given[name], given.get(f"{name}.scales"), options.decoded)


def order_of(given):
    return SortedRows(*map(given.get, SortedRows._fields)) if "row_of_slot" in given else given["offsets"]


def route(given, router):
    ids, weights = reference.route(given["logits"], Router(**router._asdict(), bias=given.get("bias")))
    return {"topk_ids": ids, "topk_weights": weights}


def sort(given, options):
    choices = given["topk_ids"], given["topk_weights"]
    order = reference.sort_by_expert(*choices, experts_of(given, options), num_tokens=given.get("num_tokens"))
    return order._asdict()


def gemm1(given, options, tactic):
    x, experts = input_of(given, "x", options), experts_of(given, options)
    return {"out": reference.grouped_gemm1(x, order_of(given), experts)}


def gemm2(given, options, tactic):
    h, experts = input_of(given, "h", options), experts_of(given, options)
    return {"out": reference.grouped_gemm2(h, order_of(given), experts, shared=given.get("shared"))}


def allreduce(given, tail):
    """Of one rank alone."""
    x = ExpertOutputs(*map(given.get, ExpertOutputs._fields)) if "rows" in given else given["x"]
    if tail.norm is None:
        return {"out": reference.allreduce([x])}
    tensors = dict(zip(NORM_FIELDS, map(given.get, NORM_TENSORS), strict=False))
    normed = reference.allreduce([x], Norm(**tensors, **tail.norm._asdict()))
    return dict(zip(["out", "residual_out", "quant", "scales"], normed, strict=True))


def layer(given, options, router, tactic, deterministic, tail=None):
    choices = route(given, router) if router else given
    y = reference.fused_experts(
        input_of(given, "x", options),
        choices["topk_ids"],
        choices["topk_weights"],
        experts_of(given, options),
        shared=given.get("shared"),
        num_tokens=given.get("num_tokens"),
    )
    return allreduce(given | {"x": y}, tail or Tail()) | {"out_ids": choices["topk_ids"]}


class StandIn:
    """For `execute`. It appends each call's kernels to `listed`."""

    def __init__(self, listed):
        self.listed = listed

    def __call__(self, planner, tensors, *options):
        if is_dry():
            return execute(planner, tensors, *options)
        names = [name for name, tensor in tensors.items() if tensor is not None]
        with dry_run() as specs:
            results = execute(planner, tensors, *options)
        given = {name: results[name] for name in names}
        self.listed += specs
        with torch.no_grad():
            for name, value in globals()[planner.__name__.removeprefix("plan_")](given, *options).items():
                if results.get(name) is not None:
                    results[name].data.copy_(value)  # as for a kernel, autograd sees no write
        return results
