"""Formats, shapes, random inputs, and the fp32 reference."""

import statistics
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from launch.formats import format_named
from launch.formats.base import Recipe, Stored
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

_QWEN3, _KIMI = SHAPES["qwen3-30b-a3b"], Shape(384, 8, 7168, 256)
_MXFP4_SHAPES = {"gpt-oss-120b": Shape(128, 4, 2880, 2880), "deepseek-v4-flash-tp4": Shape(256, 6, 4096, 512)}
_INT4_GROUP_SIZES = {_KIMI: 32, _QWEN3: 128}
_EXACT_INPUT, _FP8_INPUT = 1e-2, 6e-2  # relative L2 errors; the reference does not quantise activations


class Format(NamedTuple):
    shapes: dict[str, Shape]
    tolerance: float
    quant: str | None = None
    input_quant: str = "auto"

    @property
    def multiplies_fp8(self) -> bool:
        return self.quant == "fp8_block" or self.input_quant == "fp8"


FORMATS = {
    "bf16": Format(SHAPES, _EXACT_INPUT),
    "fp8": Format(SHAPES, _FP8_INPUT, "fp8_block"),
    "mxfp4": Format(_MXFP4_SHAPES, _EXACT_INPUT, "mxfp4"),
    "mxfp4_fp8": Format(_MXFP4_SHAPES, _FP8_INPUT, "mxfp4", "fp8"),
    "int4": Format({"kimi-k2.5-tp8": _KIMI, "qwen3-30b-a3b": _QWEN3}, _EXACT_INPUT, "int4"),
    "nvfp4": Format({"qwen3-30b-a3b": _QWEN3}, _EXACT_INPUT, "nvfp4"),
}


class Weights(NamedTuple):
    """The arguments of `Experts`. Block FP8 has fp32 scales, and 4-bit codes are uint8."""

    w13: Tensor
    w2: Tensor
    w13_scale: Tensor | None = None
    w2_scale: Tensor | None = None
    w13_global_scale: Tensor | None = None  # one for gate and up, which is all that the peers take
    w2_global_scale: Tensor | None = None
    quant: str | None = None
    input_quant: str = "auto"

    @property
    def fp8(self) -> bool:
        return self.quant == "fp8_block"

    @property
    def matrices(self) -> tuple[Stored, Stored]:
        return Stored.among(self._asdict(), "w13"), Stored.among(self._asdict(), "w2")


class Batch(NamedTuple):
    x: Tensor  # bf16 [T, H]
    topk_ids: Tensor  # int32 [T, k]
    topk_weights: Tensor  # fp32 [T, k]


def make_weights(shape: Shape, form: str, device: str = "cuda") -> Weights:
    """Returns quantised normal weights. Uniformly drawn codes would make the GPU draw more power."""
    _, _, quant, input_quant = FORMATS[form]
    recipe = Recipe(group_size=_INT4_GROUP_SIZES.get(shape) if quant == "int4" else None)

    def make(name: str, n: int, k: int) -> dict[str, Tensor]:
        if quant is None:
            w = torch.empty(shape.experts, n, k, dtype=torch.bfloat16, device=device)
            return {name: w.normal_(std=k**-0.5)}
        normals = (torch.randn(1, n, k, device=device) * k**-0.5 for _ in range(shape.experts))
        experts = [format_named(quant).quantize(w, None, recipe, torch.bfloat16) for w in normals]
        parts = (None if part[0] is None else torch.cat(part) for part in zip(*experts, strict=True))
        return {key: tensor for key, tensor in Stored(*parts).by_name(name).items() if tensor is not None}

    torch.manual_seed(0)
    w13, w2 = make("w13", 2 * shape.intermediate, shape.hidden), make("w2", shape.hidden, shape.intermediate)
    return Weights(**w13, **w2, quant=quant, input_quant=input_quant)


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
    expert_bytes = sum(tensor[0].nbytes for tensor in weights if isinstance(tensor, Tensor))
    hit = statistics.mean(len(batch.topk_ids.unique()) for batch in batches)
    x, ids, _ = batches[0]
    expert_elements = 3 * weights.w13.shape[1] // 2 * x.shape[1]
    return Demand(hit * expert_bytes + 2 * x.nbytes, 2 * ids.numel() * expert_elements)


def _values(weights: Weights, matrix: Stored, expert: int) -> Tensor:
    own = Stored(*(None if part is None else part[expert] for part in matrix))
    return format_named(weights.quant).dequantize(own, None, torch.float32)


def reference(batch: Batch, weights: Weights) -> Tensor:
    out, (w13, w2) = torch.zeros_like(batch.x, dtype=torch.float32), weights.matrices
    for expert in batch.topk_ids.unique().tolist():
        token, slot = torch.where(batch.topk_ids == expert)
        gate, up = (batch.x[token].float() @ _values(weights, w13, expert).T).chunk(2, -1)
        y = (gate * gate.sigmoid() * up) @ _values(weights, w2, expert).T
        out.index_add_(0, token, y * batch.topk_weights[token, slot, None])
    return out
