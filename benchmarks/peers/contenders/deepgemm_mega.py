"""DeepGEMM's one-kernel expert-parallel layer on one rank, as vLLM calls it. All of it is timed."""

import functools
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from benchmarks.peers.contenders import wheel
from benchmarks.peers.workload import Batch, Call, Weights


@functools.lru_cache(maxsize=1)  # Tensors hash by identity: one repacked copy serves all batches.
def _mega_weights(w13: Tensor, w13_scale: Tensor, w2: Tensor, w2_scale: Tensor) -> Any:
    pairs = [(w13, w13_scale), (w2, w2_scale)]
    return wheel.module("deep_gemm").transform_weights_for_mega_moe(*pairs, arch_major=9)


@functools.lru_cache(maxsize=1)
def _mega_buffer(*sizes: int) -> Any:
    one_rank = SimpleNamespace(size=lambda: 1, rank=lambda: 0, barrier=lambda: None)
    return wheel.module("deep_gemm").SymmBuffer(one_rank, *sizes, mma_type="fp8xfp8")


@functools.cache
def _mega_prepare() -> Any:
    return wheel.definitions(
        "fused_moe/prepare_megamoe.py",
        "_quantize_fp8_groups _pack_bytes _shared_sf_row _store_topk _eplb_kernel_args "
        "_prepare_megamoe_inputs_kernel prepare_megamoe_inputs",
        _resolve_hidden_quant=lambda *_: (128, False),  # Hopper: one fp32 scale per 128 values.
        kMxfp8Dynamic=object(),
        QuantKey=object,
        EplbLayerState=object,
    ).prepare_megamoe_inputs


def prepare(batch: Batch, weights: Weights) -> Call:
    (x, topk_ids, topk_weights), (w13, w2, w13_scale, w2_scale) = batch, weights[:4]
    dg, stage, (tokens, top_k) = wheel.module("deep_gemm"), _mega_prepare(), topk_ids.shape
    buffer = _mega_buffer(len(w2), tokens, top_k, x.shape[1], w13.shape[1] // 2)
    staged = [t[:tokens] for t in (buffer.x, buffer.x_sf, buffer.topk_idx, buffer.topk_weights)]
    repacked = _mega_weights(w13, w13_scale, w2, w2_scale)

    def call() -> Tensor:
        dg.set_pdl(True)
        y = torch.empty_like(x)
        stage(x, topk_weights, topk_ids, *staged)
        dg.fp8_fp4_mega_moe(y, *repacked, buffer)
        return y

    return call
