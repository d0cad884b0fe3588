"""Humming, in the two forms in which vLLM runs it. vLLM's sort is timed, and the repacking is not."""

import functools
import json
from typing import Any

import torch
from torch import Tensor

from benchmarks.peers.archives import FOUR_BIT
from benchmarks.peers.contenders import glue, vllm_ops, wheel
from benchmarks.peers.workload import Batch, Call, Weights
from launch.formats.base import Stored

_MOST_TUNED_ROWS = 65408  # the last entry of the table that vLLM asks Humming for
_PADDING = {"pad_n_to_multiple": 256, "pad_k_to_multiple": 128}
_FP8_BY_TOKEN = {"dtype": "float8e4m3", "quant_mode": "dynamic_token"}


def _humming(name: str) -> Any:
    return wheel.module(f"humming.{name}", FOUR_BIT)


def _as_checkpoint(quant: str | None, matrix: Stored) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Returns the quantisation config and the named tensors of a checkpoint in this format."""
    tensors = {"weight_scale": matrix.scales}
    if quant == "mxfp4":
        return {"quant_method": quant}, tensors | {"weight": matrix.data}
    if quant == "nvfp4":
        tensors |= {"weight": matrix.data, "weight_scale_2": matrix.global_scales}
        return {"quant_method": "modelopt", "quant_algo": quant}, tensors
    config = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "type": "int",
        "num_bits": 4,
        "strategy": "group",
        "group_size": 2 * matrix.data.shape[2] // matrix.scales.shape[2],
    }
    return config, tensors | {"weight_packed": matrix.data.view(torch.int32)}


@functools.lru_cache(maxsize=1)
def _repacked(weights: Weights) -> list[Any]:
    layers = []
    for matrix in weights.matrices:
        (experts, rows, row_bytes), (config, tensors) = (
            matrix.data.shape,
            _as_checkpoint(weights.quant, matrix),
        )
        inputs = dict(_FP8_BY_TOKEN) if weights.input_quant == "fp8" else None
        with matrix.data.device:
            layer = _humming("layer").HummingLayer(
                rows,
                2 * row_bytes,
                config,
                inputs,
                **_PADDING,
                num_experts=experts,
                torch_dtype=torch.bfloat16,
            )
        layer.load_from_tensors(tensors)
        layer.transform()
        layers.append(layer)
    return layers


@functools.cache
def _swiglu() -> dict[str, str]:
    file = wheel.definitions("quantization/utils/humming/activation.py", "_EXP_FTZ _SILU_IMPL", FOUR_BIT)
    return {"activation_type": "binary_split", "activation_impl": f"({file._SILU_IMPL}) * b"}


class _Gemm:
    """One of the layer's GEMMs, with the configuration that Humming picks for so many rows."""

    def __init__(self, layer: Any, rows: int, kind: str) -> None:
        tuning = _humming("tune").get_heuristics_config(
            layer.humming_config, min(rows, _MOST_TUNED_ROWS), gemm_type=kind
        )
        self.layer, self.rows, self.block_rows = layer, rows, tuning["block_shape"][0]
        self.options = {"compute_config": {"gemm_type": kind}, "tuning_config": json.dumps(tuning)}

    def __call__(self, source: Tensor, preparation: dict[str, Any], **order: Any) -> Tensor:
        """Scatters, activates and quantises the rows, as far as that is needed, and multiplies them."""
        rows, _, scales = _humming("forward").may_process_input(
            self.layer.humming_config, source, **preparation
        )
        out = source.new_empty(self.rows, self.layer.shape_n)
        return self.layer(rows, out, scales, valid_shape_m=self.rows, **self.options, **order)


def prepare(batch: Batch, weights: Weights, grouped: bool = False) -> Call:
    """vLLM's default gathers rows by index. With expert parallelism, it groups them first."""
    (x, topk_ids, topk_weights), experts = batch, len(weights.w2)
    kind = "grouped_contiguous" if grouped else "indexed"
    gemm1, gemm2 = (_Gemm(layer, topk_ids.numel(), kind) for layer in _repacked(weights))
    sort_rows = vllm_ops.row_sorter(topk_ids, experts)

    def call_grouped() -> Tensor:
        offsets, row_of_slot = sort_rows()
        h = gemm1(x, {"layout": "scatter", "scatter_idx": row_of_slot}, expert_layout=offsets)
        return glue.combine(gemm2(h, _swiglu(), expert_layout=offsets), row_of_slot, topk_weights)

    def call_indexed() -> Tensor:
        sizes = {gemm1.block_rows, gemm2.block_rows}
        blocks = {size: vllm_ops.sort_into_blocks(topk_ids, experts, size)._asdict() for size in sizes}
        h = gemm1(x, {}, top_k=topk_ids.shape[1], **blocks[gemm1.block_rows])
        return glue.combine(gemm2(h, _swiglu(), **blocks[gemm2.block_rows]), None, topk_weights)

    return call_grouped if grouped else call_indexed
