"""vLLM's Marlin. Its sort is timed. Repacking the weights, and padding x to their width, are not."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.peers.archives import FOUR_BIT
from benchmarks.peers.contenders import glue, vllm_ops, wheel
from benchmarks.peers.workload import Batch, Call, Weights
from cute_kernels.specs.base import round_up
from launch.formats.base import Stored
from launch.formats.four_bit import pack, unpack

_HIDDEN_STEP, _INTERMEDIATE_STEP = 256, 128  # vLLM pads to multiples of these
_BLOCK_ROWS, _FULL_BLOCK = (8, 16, 32, 48, 64), 0.9  # it takes the first that an average expert fills less
_LOCKS = 4096


@functools.cache
def _helper(suffix: str, name: str, needs: str = "") -> Any:
    """Returns a function of vLLM's repacking in PyTorch, which gives what its CUDA kernel does."""
    file = f"quantization/utils/marlin_utils{suffix}.py"
    return getattr(wheel.definitions(file, f"{name} {needs}", FOUR_BIT, np=np, GPTQ_MARLIN_TILE=16), name)


def _grown(tensor: Tensor, rows: int, columns: int, projections: int) -> Tensor:
    """Returns one expert's tensor with zeros after the rows and columns of each projection."""
    parts = tensor.unflatten(0, (projections, -1))
    return functional.pad(
        parts, (0, columns - parts.shape[2], 0, rows // projections - parts.shape[1])
    ).flatten(0, 1)


def _repack(quant: str | None, matrix: Stored, rows: int, depth: int, projections: int) -> Stored:
    group = 2 * matrix.data.shape[2] // matrix.scales.shape[2]
    order = _helper("_test", "get_weight_perm")(4).to(matrix.data.device)
    permute_scales = _helper("", "marlin_permute_scales", "get_scale_perms")
    scales = matrix.scales.view(torch.float8_e8m0fnu) if quant == "mxfp4" else matrix.scales
    all_codes, all_scales = [], []
    for codes, steps in zip(matrix.data, scales.bfloat16(), strict=True):
        codes = _grown(unpack(codes), rows, depth, projections)
        all_codes.append(pack(_helper("_test", "marlin_permute_weights")(codes.T, depth, rows, order)))
        all_scales.append(
            permute_scales(_grown(steps, rows, depth // group, projections).T, depth, rows, group)
        )
    repacked = Stored(torch.stack(all_codes).view(torch.int32), torch.stack(all_scales))
    if quant == "mxfp4":
        return repacked._replace(
            scales=_helper("_fp4", "mxfp4_marlin_process_scales")(repacked.scales).view(repacked.scales.shape)
        )
    if quant == "nvfp4":  # each expert's largest scale is 448, so vLLM would not rescale them
        encoded, _ = _helper("_fp4", "nvfp4_marlin_process_scales")(repacked.scales, 1.0)
        global_scales = _helper("_fp4", "nvfp4_marlin_process_global_scale")(
            matrix.global_scales, torch.bfloat16
        )
        return repacked._replace(scales=encoded.view(repacked.scales.shape), global_scales=global_scales)
    return repacked


def _padded_sizes(weights: Weights) -> tuple[int, int]:
    _, hidden, row_bytes = weights.w2.shape
    return round_up(hidden, _HIDDEN_STEP), round_up(2 * row_bytes, _INTERMEDIATE_STEP)


@functools.lru_cache(maxsize=1)
def _repacked(weights: Weights) -> tuple[Stored, Stored]:
    (w13, w2), (hidden, intermediate) = weights.matrices, _padded_sizes(weights)
    return (
        _repack(weights.quant, w13, 2 * intermediate, hidden, 2),
        _repack(weights.quant, w2, hidden, intermediate, 1),
    )


def prepare(batch: Batch, weights: Weights) -> Call:
    (x, topk_ids, topk_weights), (w13, w2) = batch, _repacked(weights)
    experts, (hidden, intermediate) = len(weights.w2), _padded_sizes(weights)
    padded_x, locks = functional.pad(x, (0, hidden - x.shape[1])), topk_ids.new_zeros(_LOCKS)
    load = topk_ids.numel() / experts
    block_rows = next((rows for rows in _BLOCK_ROWS if load < _FULL_BLOCK * rows), _BLOCK_ROWS[-1])
    types = wheel.module("scalar_type", FOUR_BIT).scalar_types
    element = types.uint4b8 if weights.quant == "int4" else types.float4_e2m1f

    def gemm(a: Tensor, matrix: Stored, columns: int, blocks: vllm_ops.Blocks) -> Tensor:
        out = a.new_empty(topk_ids.numel(), columns)
        return vllm_ops.operators().moe_wna16_marlin_gemm(
            a, out, matrix.data, None, matrix.scales, matrix.global_scales, None, locks, *blocks,
            topk_weights, moe_block_size=block_rows, top_k=len(out) // len(a), mul_topk_weights=False,
            b_type_id=element.id, size_m=len(a), size_n=columns, size_k=a.shape[1], use_atomic_add=False,
            use_fp32_reduce=True, is_zp_float=False, thread_k=-1, thread_n=-1, blocks_per_sm=-1,
        )  # fmt: skip

    def call() -> Tensor:
        blocks = vllm_ops.sort_into_blocks(topk_ids, experts, block_rows)
        h, _ = glue.swiglu(gemm(padded_x, w13, 2 * intermediate, blocks), None, False)
        return glue.combine(gemm(h, w2, hidden, blocks)[:, : x.shape[1]], None, topk_weights)

    return call
