"""Plans a call as usual, and then fills its results from the reference, with no GPU."""

import torch

from launch import ExpertOutputs, Experts, Norm, Quantized, Router, SortedRows, reference
from launch.arguments.names import SHARED_PREFIX
from launch.ops.flow import dry_run, execute, is_dry
from launch.problem.finalize import NORM_TENSORS
from launch.problem.weights import EXPERT_TENSORS
from launch.reference.layer import _count_choices, _logits
from tests.integration.messages import packed

NORM_FIELDS = ("weight", "residual", "bias", "pre_weight", "quant_scale")
LAYER_REPORTS = ("out_ids", "out_weights", "expert_load")


def experts_of(given, options, prefix=""):
    return Experts(**{name: given.get(prefix + name) for name in EXPERT_TENSORS}, **options._asdict())


def router_of(given, options):
    linear = {name: given.get(f"router_{name}") for name in ["weight", "weight_bias"]}
    return Router(**options._asdict(), bias=given.get("bias"), **linear)


def input_of(given, name, options):
    if options.quantized_from is None:
        return given[name]
    return Quantized(given[name], given.get(f"{name}.scales"), options.quantized_from)


def order_of(given):
    return SortedRows(*map(given.get, SortedRows._fields)) if "row_of_slot" in given else given["offsets"]


def route(given, router):
    ids, weights = reference.route(given["logits"], router_of(given, router))
    return {"topk_ids": ids, "topk_weights": weights}


def sort(given, options):
    choices = given["topk_ids"], given["topk_weights"]
    order = reference.sort_by_expert(*choices, experts_of(given, options), num_tokens=given.get("num_tokens"))
    return order._asdict()


def gemm1(given, options):
    x, experts = input_of(given, "x", options), experts_of(given, options.experts)
    return {"out": reference.grouped_gemm1(x, order_of(given), experts)}


def gemm2(given, options):
    h, experts = input_of(given, "h", options), experts_of(given, options.experts)
    return {"out": reference.grouped_gemm2(h, order_of(given), experts, shared=given.get("shared"))}


def allreduce(given, options):
    """Of one rank alone."""
    x = ExpertOutputs(*map(given.get, ExpertOutputs._fields)) if "rows" in given else given["x"]
    if options.norm is None:
        return {"out": reference.allreduce([x])}
    tensors = dict(zip(NORM_FIELDS, map(given.get, NORM_TENSORS), strict=False))
    normed = reference.allreduce([x], Norm(**tensors, **options.norm._asdict()))
    return dict(zip(["out", "residual_out", "quant", "scales"], normed, strict=True))


def layer(given, options):
    x, experts = input_of(given, "x", options), experts_of(given, options.experts)
    written = {name: given[name].clone() for name in LAYER_REPORTS if name in given}
    keywords = written | {name: given.get(name) for name in ["shared", "num_tokens", "shared_gate"]}
    if options.shared_expert:
        keywords["shared_expert"] = experts_of(given, options.shared_expert, SHARED_PREFIX)
    if options.router:
        y = reference.fused_moe(x, given.get("logits"), experts, router_of(given, options.router), **keywords)
    else:
        y = reference.fused_experts(x, given["topk_ids"], given["topk_weights"], experts, **keywords)
    return allreduce(given | {"x": y}, options) | written


def pack(given, options):
    x, layer = input_of(given, "x", options.layer), options.layer
    ids, weights = given.get("topk_ids"), given.get("topk_weights")
    if layer.router:
        router = router_of(given, layer.router)
        ids, weights = reference.route(given["logits"] if "logits" in given else _logits(x, router), router)
    sent = x, ids, weights, experts_of(given, layer.experts)
    results = packed(*sent, given["owners"], options.capacity, given.get("num_tokens"))
    if "expert_load" in given:
        results["expert_load"] = given["expert_load"].clone()
        _count_choices(results["expert_load"], ids, given.get("num_tokens"))
    gates = torch.ones(len(ids), 1)
    if "shared_gate" in given:
        gates = (x.float() @ given["shared_gate"].float().view(-1, 1)).sigmoid()
    return results | {
        "out_ids": ids,
        "out_weights": weights,
        "shared_ids": 0 * gates,
        "shared_weights": gates,
    }


def replies(given, options):
    rows = torch.cat([given["replies"], given["replies"].new_zeros(1, given["replies"].shape[1])])
    total = rows[given["row_of_slot"]].float().sum(1) + given.get("shared", 0)
    return allreduce(given | {"x": total.to(rows.dtype)}, options)


class StandIn:
    """For `execute`. It appends each call's kernels to `listed`."""

    def __init__(self, listed):
        self.listed = listed

    def __call__(self, check, tensors, options, comm=None):
        if is_dry():
            return execute(check, tensors, options, comm)
        names = [name for name, tensor in tensors.items() if tensor is not None]
        with dry_run() as specs:
            results = execute(check, tensors, options, comm)
        given = {name: results[name] for name in names}
        self.listed += specs
        with torch.no_grad():
            for name, value in globals()[check.__name__.removeprefix("check_")](given, options).items():
                if results.get(name) is not None:
                    results[name].data.copy_(value)  # as for a kernel, autograd sees no write
        return results
