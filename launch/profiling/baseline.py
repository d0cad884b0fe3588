"""The layer as plain PyTorch runs it fastest, on `torch._grouped_mm`. Only the benchmark calls it."""

import torch
from torch import Tensor

from launch.api.experts import Experts
from launch.reference.layer import activate


def grouped_mm_experts(x: Tensor, topk_ids: Tensor, topk_weights: Tensor, experts: Experts) -> Tensor:
    """Runs the layer on ids that are all valid. It sorts on the device, and so can be captured."""
    (tokens, top_k), local = topk_ids.shape, len(experts.w2)
    ids = topk_ids.flatten()
    if experts.expert_map is not None:
        ids = experts.expert_map[ids]
        ids = torch.where(ids < 0, local, ids)
    bins, slots = ids.sort()
    ends = torch.searchsorted(bins, torch.arange(1, local + 1, device=x.device), out_int32=True)
    weights = topk_weights.flatten()[slots, None].to(x.dtype)

    def linear(rows: Tensor, matrices: Tensor, bias: Tensor | None) -> Tensor:
        product = torch._grouped_mm(rows, matrices.mT, ends)
        return product if bias is None else product + bias[bins.clamp(max=local - 1)]

    rows = x[slots // top_k]
    h = activate(
        linear(rows * weights if experts.weight_on_input else rows, experts.w13, experts.b13),
        experts._options,
    )
    y = linear(h, experts.w2, experts.b2)
    if not experts.weight_on_input:
        y *= weights
    if experts.expert_map is not None:
        y.masked_fill_(bins[:, None] == local, 0)
    return torch.empty_like(y).index_copy_(0, slots, y).view(tokens, top_k, -1).sum(1)
