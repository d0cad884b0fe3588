"""A layer whose experts are on several ranks, for the tokens of one."""

from collections.abc import Sequence

import torch
from torch import Tensor

from launch.api.experts import Experts
from launch.api.quantized import Quantized
from launch.comm.all_to_all import owners_of
from launch.reference.layer import _count_choices, _widen, fused_experts


def _holds(experts: Experts) -> list[bool]:
    expert_map, local = experts._tensors.get("expert_map"), len(experts.w2)
    return [True] * local if expert_map is None else [0 <= index < local for index in expert_map.tolist()]


def all_to_all(
    x: Tensor | Quantized,
    topk_ids: Tensor,
    topk_weights: Tensor,
    ranks: Sequence[Experts],
    *,
    shared: Tensor | None = None,
    num_tokens: Tensor | None = None,
    shared_expert: Experts | None = None,
    shared_gate: Tensor | None = None,
    expert_load: Tensor | None = None,
) -> Tensor:
    """Returns what `fused_experts` with `all_to_all` gives the rank that has these tokens.

    `ranks` has every rank's experts. Each one's sum is rounded as on the wire, and they are added in order.
    """
    owners_of([_holds(experts) for experts in ranks])
    if expert_load is not None:
        _count_choices(expert_load, topk_ids, num_tokens)
    if shared_expert is not None:
        no_choices = torch.full_like(topk_ids, -1), topk_weights, shared_expert
        shared = fused_experts(
            x,
            *no_choices,
            shared=shared,
            num_tokens=num_tokens,
            shared_expert=shared_expert,
            shared_gate=shared_gate,
        )
    terms = [fused_experts(x, topk_ids, topk_weights, experts, num_tokens=num_tokens) for experts in ranks]
    first, *others = map(_widen, terms if shared is None else [*terms, shared])
    return sum(others, first).to(x.dtype)
