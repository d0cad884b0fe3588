"""Inputs to time a layer on: routed evenly or as a trained model routes, and never meeting cached weights."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from launch.api.experts import Experts
from launch.formats.base import Stored
from launch.profiling.models import Model
from launch.profiling.timer import Call, Ceilings
from launch.tuning.load import popularity

_COLD_BYTES = 256 * 2**20  # read between two reads of the same weights: several times any L2
_GRAPH_BYTES = 2**31  # of weights in one graph, so that its launch is a negligible part of its time
_MOST_BATCHES = 32


class Batch(NamedTuple):
    x: Tensor
    topk_ids: Tensor
    topk_weights: Tensor
    experts: Experts


class Demand(NamedTuple):
    """What an average call cannot avoid: the hit experts, x and the output moved once, and its arithmetic."""

    bytes: float
    flops: float

    def floor_us(self, ceilings: Ceilings) -> float:
        return max(self.bytes / ceilings.read_tbps, self.flops / ceilings.matmul_tflops) / 1e6


def _expert_bytes(experts: Experts) -> int:
    """Returns the bytes of one expert's matrices, with their scales."""
    parts = (part for name in ("w13", "w2") for part in Stored.among(experts._tensors, name))
    return sum(part[0].nbytes for part in parts if part is not None)


def _row_flops(model: Model) -> int:
    """Returns the arithmetic of one token in one expert."""
    return 2 * model.hidden * (model.shape.w13_rows + model.intermediate)


@functools.lru_cache(maxsize=1)
def _weight_sets(model: Model, device: str) -> list[Experts]:
    first = model.make_experts(device)
    copies = min(_MOST_BATCHES, math.ceil(_COLD_BYTES / (len(first.w2) * _expert_bytes(first))))
    return [first, *(model.make_experts(device) for _ in range(copies - 1))]


def _draw_ids(model: Model, tokens: int, skewed: bool, device: str) -> Tensor:
    """Returns distinct experts for each token, drawn in proportion to their popularity."""
    odds = torch.tensor(popularity(model.experts) if skewed else [1.0] * model.experts, device=device)
    if model.ep == 1:
        odds = odds[torch.randperm(model.experts, device=device)]
    else:  # dealt back and forth, so that this rank's load is an average one
        local = model.experts // model.ep
        hands = torch.arange(model.experts, device=device).view(local, model.ep)
        hands[1::2] = hands[1::2].flip(1)
        odds = odds[hands.T.roll(model.ep // 2, 0).flatten()]
    return torch.multinomial(odds.expand(tokens, -1), model.top_k)


class Workload:
    def __init__(self, model: Model, tokens: int, skews: Sequence[bool], device: str = "cuda") -> None:
        """Draws the batches. `skews` says of each in turn whether its routing is skewed, or uniform."""
        torch.manual_seed(tokens)
        sets = _weight_sets(model, device)
        local, expert_bytes = len(sets[0].w2), _expert_bytes(sets[0])
        most_bytes = expert_bytes * min(local, tokens * model.top_k / model.ep)
        count = max(2, len(sets), min(_MOST_BATCHES, math.ceil(_GRAPH_BYTES / most_bytes)))

        self.batches: list[Batch] = []
        hit = rows = 0
        for index in range(count):
            ids = _draw_ids(model, tokens, skews[index % len(skews)], device)
            # Renumber the hit experts to follow those of the last batch, so they take turns.
            held = ids < local
            distinct, rank = ids[held].unique(return_inverse=True)
            ids[held] = (hit + rank) % local
            hit, rows = hit + len(distinct), rows + len(rank)
            x = torch.randn(tokens, model.hidden, dtype=getattr(torch, model.dtype), device=device)
            weights = torch.randn(tokens, model.top_k, device=device).softmax(-1)
            self.batches.append(Batch(x, ids.int(), weights, sets[index % len(sets)]))
        self.shared = [model.make_shared(device) for _ in self.batches]  # each batch's keywords
        moved = hit / count * expert_bytes + 4 * tokens * model.hidden
        flops = rows / count * _row_flops(model)
        if model.shared_model:  # under expert parallelism, the ranks share its tokens
            moved += _expert_bytes(self.shared[0]["shared_expert"])
            flops += tokens / model.ep * _row_flops(model.shared_model)
        self.demand = Demand(moved, flops)

    def calls(self, layer: Callable[..., object], **options: object) -> list[Call]:
        """Returns a call of `layer`, which takes the arguments of `fused_experts`, for each batch."""
        batches = zip(self.batches, self.shared, strict=True)
        return [functools.partial(layer, *batch, **shared, **options) for batch, shared in batches]
