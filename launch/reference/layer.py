"""Routing, the sort and the experts."""

import itertools
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from cute_kernels.specs.routing import LARGEST_LOGIT
from launch.api.experts import Experts
from launch.api.quantized import Quantized
from launch.api.router import Router
from launch.api.steps import SortedRows
from launch.problem.weights import ExpertOptions
from launch.reference.formats import as_multiplied, matrix_of

_SCORINGS = {
    "softmax": lambda z: z.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrt_softplus": lambda z: functional.softplus(z).sqrt(),
}
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda z: functional.gelu(z, approximate="tanh"),
    "relu2": lambda z: z.relu().square(),
    "swiglu_oai": lambda z: z * torch.sigmoid(1.702 * z),
    "swiglu_step": functional.silu,
    "situ": lambda z: 4 * torch.tanh(z / 4) * torch.sigmoid(z),
}


def _widen(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _deliver(result: Tensor, dtype: torch.dtype, out: Tensor | None) -> Tensor:
    return result.to(dtype) if out is None else out.copy_(result)


def _nan_last(merits: Tensor) -> Tensor:
    return merits.masked_fill(merits.isnan(), -math.inf)


def _ranking(merits: Tensor) -> Tensor:
    return _nan_last(merits).argsort(dim=-1, descending=True, stable=True)


def _logits(x: Tensor | Quantized, router: Router) -> Tensor:
    if router.weight is None or isinstance(x, Quantized):
        raise TypeError("logits is None, so the router needs a weight, and x must not be Quantized")
    wide = _widen(x)
    bias = None if router.weight_bias is None else router.weight_bias.to(wide.dtype)
    logits = functional.linear(wide, router.weight.to(wide.dtype), bias)
    return logits.to(router.weight.dtype).to(wide.dtype) if router.round_logits else logits


def route(logits: Tensor, router: Router) -> tuple[Tensor, Tensor]:
    logits = _nan_last(_widen(logits)).clamp(-LARGEST_LOGIT, LARGEST_LOGIT)
    router._options.check_experts(logits.shape[1])
    scores = _SCORINGS[router.scoring](logits)
    terms = 1 if router.groups == 1 or router.group_scoring == "max" else 2  # of a group's score
    merits = logits if router.bias is None and terms == 1 else scores
    if router.bias is not None:
        merits = merits + router.bias.to(merits.dtype)
    ranking = _ranking(merits)
    if router.groups > 1:
        size = logits.shape[1] // router.groups
        group_merits = _nan_last(merits).unflatten(1, (router.groups, size)).topk(terms).values.sum(-1)
        shut_out = _ranking(group_merits).argsort(-1) >= router._options.top_groups
        ranking = ranking.gather(1, shut_out.gather(1, ranking // size).byte().argsort(dim=-1, stable=True))
    ids = ranking[:, : router.top_k]
    weights = scores.gather(1, ids)
    if router.renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return ids.int(), weights * router.scale


def sort_by_expert(
    topk_ids: Tensor, topk_weights: Tensor, experts: Experts, *, num_tokens: Tensor | None = None
) -> SortedRows:
    (tokens, top_k), local, ids = topk_ids.shape, len(experts.w2), topk_ids.long()
    if (expert_map := experts._tensors.get("expert_map")) is not None:
        known = (ids >= 0) & (ids < len(expert_map))
        ids = torch.where(known, expert_map.long()[ids * known], -1)
    served = (ids >= 0) & (ids < local)
    if num_tokens is not None:
        served &= torch.arange(tokens, device=ids.device)[:, None] < num_tokens
    bins, slots = torch.where(served, ids, local).flatten().sort(stable=True)
    return SortedRows(
        offsets=torch.searchsorted(bins, torch.arange(local + 1, device=ids.device)).int(),
        token_of_row=(slots // top_k).int(),
        weight_of_row=_widen(topk_weights).flatten()[slots],
        row_of_slot=torch.where(served, slots.argsort().view(tokens, top_k), -1).int(),
    )


def _groups(order: SortedRows | Tensor) -> Iterator[tuple[int, slice]]:
    offsets = order.offsets if isinstance(order, SortedRows) else order
    bounds = itertools.pairwise([] if offsets.is_meta else offsets.tolist())
    return ((expert, slice(start, end)) for expert, (start, end) in enumerate(bounds) if end > start)


def _linear(x: Tensor, experts: Experts, name: str, bias: Tensor | None, expert: int) -> Tensor:
    product = x @ matrix_of(experts, name, expert, x.dtype).T
    return product if bias is None else product + bias[expert].to(x.dtype)


def activate(z: Tensor, experts: ExpertOptions) -> Tensor:
    function, limit = _ACTIVATIONS[experts.activation], experts.limit
    if not experts.gated:
        return function(z)
    gate, up = (z[:, ::2], z[:, 1::2]) if experts.layout == "interleaved" else z.chunk(2, -1)
    if experts.layout == "up_gate":
        gate, up = up, gate
    if experts.activation == "situ":
        return function(gate) * 25 * torch.tanh(up / 25)
    if limit is not None and experts.activation == "swiglu_step":
        return function(gate).clamp(max=limit) * up.clamp(-limit, limit)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return function(gate) * (up + 1 if experts.activation == "swiglu_oai" else up)


def grouped_gemm1(
    x: Tensor | Quantized, order: SortedRows | Tensor, experts: Experts, *, out: Tensor | None = None
) -> Tensor:
    wide = as_multiplied(x, experts, experts.x_scale)
    columns = experts._options.format.depth_of(experts.w2)
    h = wide.new_zeros(len(order.token_of_row if isinstance(order, SortedRows) else wide), columns)
    for expert, rows in _groups(order):
        inputs = wide[order.token_of_row[rows]] if isinstance(order, SortedRows) else wide[rows]
        if isinstance(order, SortedRows) and experts.weight_on_input:
            inputs = inputs * order.weight_of_row[rows, None].to(wide.dtype)
        h[rows] = activate(_linear(inputs, experts, "w13", experts.b13, expert), experts._options)
        if experts.h_smooth is not None:
            h[rows] *= experts.h_smooth.expand(len(experts.w2), -1)[expert]
    return _deliver(h, x.dtype, out)


def grouped_gemm2(
    h: Tensor | Quantized,
    order: SortedRows | Tensor,
    experts: Experts,
    *,
    out: Tensor | None = None,
    shared: Tensor | None = None,
) -> Tensor:
    wide = as_multiplied(h, experts, experts.h_scale)
    result = wide.new_zeros(
        len(order.row_of_slot if isinstance(order, SortedRows) else wide), experts.w2.shape[1]
    )
    for expert, rows in _groups(order):
        y = _linear(wide[rows], experts, "w2", experts.b2, expert)
        if not isinstance(order, SortedRows):
            result[rows] = y
            continue
        if not experts.weight_on_input:
            y = y * order.weight_of_row[rows, None].to(wide.dtype)
        result.index_add_(0, order.token_of_row[rows], y)
    return _deliver(result if shared is None else result + shared, h.dtype, out)


def _weighted_sum(
    x: Tensor | Quantized, order: SortedRows, experts: Experts, shared: Tensor | None
) -> Tensor:
    quantizes_h = experts._options.format.quantizes_input(experts.input_quant)
    h = grouped_gemm1(x if quantizes_h or isinstance(x, Quantized) else _widen(x), order, experts)
    return grouped_gemm2(_widen(h), order, experts, shared=shared)


def _shared_choices(
    x: Tensor | Quantized, topk_ids: Tensor, experts: Experts, gate: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns ids and weights for a shared expert: it runs where the token's first choice does."""
    first = topk_ids[:, :1].long()
    ids = torch.zeros_like(first)
    if (expert_map := experts._tensors.get("expert_map")) is not None:
        ids = torch.where(expert_map[first * ((first >= 0) & (first < len(expert_map)))] >= 0, 0, -1)
    if gate is None:
        return ids, torch.ones_like(first, dtype=torch.float32)
    if isinstance(x, Quantized):
        raise TypeError("x is Quantized, but shared_gate multiplies it in 16 bits")
    wide = _widen(x)
    return ids, torch.sigmoid(wide @ gate.to(wide.dtype).reshape(-1, 1))


def _count_choices(expert_load: Tensor, topk_ids: Tensor, num_tokens: Tensor | None) -> None:
    ids = topk_ids if num_tokens is None else topk_ids[: max(0, int(num_tokens))]
    expert_load += ids[(ids >= 0) & (ids < len(expert_load))].bincount(minlength=len(expert_load))


def fused_experts(
    x: Tensor | Quantized,
    topk_ids: Tensor,
    topk_weights: Tensor,
    experts: Experts,
    *,
    out: Tensor | None = None,
    shared: Tensor | None = None,
    num_tokens: Tensor | None = None,
    shared_expert: Experts | None = None,
    shared_gate: Tensor | None = None,
    expert_load: Tensor | None = None,
) -> Tensor:
    if expert_load is not None:
        _count_choices(expert_load, topk_ids, num_tokens)
    if shared_expert is not None:
        choices = _shared_choices(x, topk_ids, experts, shared_gate)
        shared = _weighted_sum(
            x, sort_by_expert(*choices, shared_expert, num_tokens=num_tokens), shared_expert, shared
        )
    order = sort_by_expert(topk_ids, topk_weights, experts, num_tokens=num_tokens)
    return _deliver(_weighted_sum(x, order, experts, shared), x.dtype, out)


def fused_moe(
    x: Tensor | Quantized,
    logits: Tensor | None,
    experts: Experts,
    router: Router,
    *,
    out: Tensor | None = None,
    out_ids: Tensor | None = None,
    out_weights: Tensor | None = None,
    shared: Tensor | None = None,
    num_tokens: Tensor | None = None,
    shared_expert: Experts | None = None,
    shared_gate: Tensor | None = None,
    expert_load: Tensor | None = None,
) -> Tensor:
    ids, weights = route(_logits(x, router) if logits is None else logits, router)
    for report, values in [(out_ids, ids), (out_weights, weights)]:
        if report is not None:
            report.copy_(values)
    return fused_experts(
        x,
        ids,
        weights,
        experts,
        out=out,
        shared=shared,
        num_tokens=num_tokens,
        shared_expert=shared_expert,
        shared_gate=shared_gate,
        expert_load=expert_load,
    )
