"""Shapes, random inputs, and the fp32 reference."""

import statistics
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from launch.profiling.workload import Demand
from launch.tuning.load import popularity

Call = Callable[[], Tensor]


class Shape(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    intermediate: int


SHAPES = {
    "qwen3-30b-a3b": Shape(128, 8, 2048, 768),
    "mixtral-8x7b-tp2": Shape(8, 2, 4096, 7168),
    "deepseek-v3-tp8": Shape(256, 8, 7168, 256),
    "llama4-maverick-tp8": Shape(128, 1, 5120, 1024),
}
TOKENS = [1, 8, 64, 512, 4096, 16384]
TOLERANCE = {"bf16": 1e-2, "fp8": 6e-2}  # relative L2 error; the reference does not quantise activations


class Weights(NamedTuple):
    """bf16, or e4m3 with an fp32 scale for each block of 128 x 128."""

    w13: Tensor
    w2: Tensor
    w13_scale: Tensor | None = None
    w2_scale: Tensor | None = None

    @property
    def fp8(self) -> bool:
        return self.w2_scale is not None


class Batch(NamedTuple):
    x: Tensor  # bf16 [T, H]
    topk_ids: Tensor  # int32 [T, k]
    topk_weights: Tensor  # fp32 [T, k]


def _quantize(w: Tensor) -> tuple[Tensor, Tensor]:
    blocks = w.view(len(w) // 128, 128, -1, 128)
    scale = blocks.abs().amax((1, 3), keepdim=True) / 448
    return (blocks / scale).to(torch.float8_e4m3fn).view(w.shape), scale[:, 0, :, 0]


def _dequantize(w: Tensor, scale: Tensor | None, expert: int) -> Tensor:
    values = w[expert].float()
    if scale is None:
        return values
    blocks = values.view(len(values) // 128, 128, -1, 128)
    return (blocks * scale[expert, :, None, :, None]).view(values.shape)


def make_weights(shape: Shape, form: str, device: str = "cuda") -> Weights:
    def make(n: int, k: int) -> tuple[Tensor, Tensor | None]:
        if form == "bf16":
            w = torch.empty(shape.experts, n, k, dtype=torch.bfloat16, device=device)
            return w.normal_(std=k**-0.5), None
        parts = [_quantize(torch.randn(n, k, device=device) * k**-0.5) for _ in range(shape.experts)]
        return torch.stack([w for w, _ in parts]), torch.stack([scale for _, scale in parts])

    torch.manual_seed(0)
    w13, w13_scale = make(2 * shape.intermediate, shape.hidden)
    w2, w2_scale = make(shape.hidden, shape.intermediate)
    return Weights(w13, w2, w13_scale, w2_scale)


def make_batches(shape: Shape, tokens: int, skewed: bool = False, device: str = "cuda") -> list[Batch]:
    """Returns the batches of one graph, which are the same for every contender."""
    torch.manual_seed(tokens)
    odds = torch.tensor(popularity(shape.experts) if skewed else [1.0] * shape.experts, device=device)
    tour, start, batches = torch.randperm(shape.experts, device=device), 0, []
    for _ in range(32 if tokens <= 8 else 8 if tokens <= 512 else 2):
        hit, rank = torch.multinomial(odds.expand(tokens, -1), shape.top_k).unique(return_inverse=True)
        ids = tour[(start + rank) % shape.experts].int()
        start += len(hit)
        x = torch.randn(tokens, shape.hidden, dtype=torch.bfloat16, device=device)
        batches.append(Batch(x, ids, torch.randn(tokens, shape.top_k, device=device).softmax(-1)))
    return batches


def demand(batches: list[Batch], weights: Weights) -> Demand:
    expert_bytes = sum(tensor[0].nbytes for tensor in weights if tensor is not None)
    hit = statistics.mean(len(batch.topk_ids.unique()) for batch in batches)
    x, ids, _ = batches[0]
    return Demand(hit * expert_bytes + 2 * x.nbytes, 6 * ids.numel() * weights.w2[0].numel())


def reference(batch: Batch, weights: Weights) -> Tensor:
    out = torch.zeros_like(batch.x, dtype=torch.float32)
    for expert in batch.topk_ids.unique().tolist():
        token, slot = torch.where(batch.topk_ids == expert)
        gate, up = (batch.x[token].float() @ _dequantize(weights.w13, weights.w13_scale, expert).T).chunk(
            2, -1
        )
        y = (gate * gate.sigmoid() * up) @ _dequantize(weights.w2, weights.w2_scale, expert).T
        out.index_add_(0, token, y * batch.topk_weights[token, slot, None])
    return out
