"""FlashInfer's `cute_dsl_fused_moe_bf16`. All of it is timed: the sort, the zeroing and both GEMMs."""

import functools
import importlib
import json
import math
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from benchmarks.peers import archives
from benchmarks.peers.flashinfer.upstream import (
    GEMMS,
    MODES,
    MOE,
    SMS,
    Tactic,
    import_layer,
    read_winners,
    symbol,
    tuples,
    upstream,
)
from benchmarks.peers.workload import SHAPES, TOKENS, Batch, Call, Shape, Weights


@functools.cache
def load() -> dict[str, Any]:
    """Points FlashInfer's host code at the prebuilt kernels."""
    device = torch.cuda.get_device_properties(torch.cuda.current_device())
    if (device.major, device.multi_processor_count) != (9, SMS):
        raise RuntimeError(f"the kernels were compiled for sm90 with {SMS} SMs")
    root = archives.unpacked("flashinfer")
    accept = SimpleNamespace(can_implement=lambda *_, **__: True)  # Checked when staged.
    compiler_side = mock.Mock(
        Sm90ContiguousGatherGroupedGemmActFusionKernel=accept,
        Sm90ContiguousGroupedGemmFinalizeFusionKernel=accept,
        TORCH_TO_CUTLASS_DTYPE={torch.bfloat16: None},
        get_max_active_clusters=lambda size: SMS // size,
    )
    hopper = [f"{MOE}.hopper.{name}" for name in ["utils", *GEMMS.values()]]
    absent = ["cutlass", "cutlass.cute", "flashinfer.cute_dsl.utils", *hopper]
    import_layer(root, dict.fromkeys(absent, compiler_side))
    library = importlib.import_module("tvm_ffi").load_module(str(root / "kernels.so"))
    upstream("moe_utils")._get_moe_utils_module = lambda: library
    for gemm, file in GEMMS.items():
        lookup = lambda gemm=gemm, **options: library[symbol(gemm, options)]  # noqa: E731
        setattr(upstream(f"sm90_{file}"), f"_get_compiled_{gemm}_kernel", lookup)
    return json.loads((root / "facts.json").read_text())


@functools.lru_cache(maxsize=1)  # Tensors hash by identity: one repacked copy serves all batches.
def _interleaved(w13: Tensor) -> Tensor:
    return upstream(f"sm90_{GEMMS['gather']}").interleave_up_gate_sm90(w13)


def _winner(shape: Shape, tokens: int, mode: str) -> Tactic:
    """Returns the tactic of the nearest token count that was tuned."""
    winners = read_winners()
    name = next((name for name, known in SHAPES.items() if known == shape), None)
    tuned = [count for count in TOKENS if f"{name} {count} {mode}" in winners]
    if not tuned:
        raise LookupError(f"there is no {mode} tactic for {shape}: tune it first")
    return winners[f"{name} {min(tuned, key=lambda count: abs(math.log(count / tokens)))} {mode}"]


def prepare(batch: Batch, weights: Weights, mode: str = "fused", tactic: Tactic = None) -> Call:
    load()
    (experts, hidden, intermediate), (tokens, top_k) = weights.w2.shape, batch.topk_ids.shape
    return functools.partial(
        upstream("sm90_fused_moe").cute_dsl_fused_moe_bf16,
        *(*batch, _interleaved(weights.w13), weights.w2, experts, top_k),
        use_fused_finalize=MODES[mode],
        tactic=tuples(tactic or _winner(Shape(experts, top_k, hidden, intermediate), tokens, mode)),
    )
