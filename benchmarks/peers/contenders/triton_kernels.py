"""triton_kernels, as vLLM bundles it. The sort is not timed."""

import functools
from typing import Any

from torch import Tensor
from torch.nn import functional

from benchmarks.peers.contenders import glue, wheel
from benchmarks.peers.workload import Batch, Call, Weights


def _tk(name: str) -> Any:
    return wheel.module(f"triton_kernels.{name}")


def _interleaved(tensor: Tensor) -> Tensor:
    return tensor.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)


def _operand(data: Tensor, scales: Tensor | None) -> tuple[Any, Any]:
    """Returns a matrix and its precision config. MXFP4 is swizzled for Hopper, as vLLM does on loading."""
    config, tensor, layouts = _tk("matmul_ogs").PrecisionConfig, _tk("tensor"), _tk("tensor_details.layout")
    if scales is None:
        return data.mT, config()
    codes = tensor.wrap_torch_tensor(data.mT, dtype=tensor.FP4)
    exponents = tensor.wrap_torch_tensor(functional.pad(scales, (0, -scales.shape[2] % 4)).mT)
    swizzled = tensor.convert_layout(exponents, layouts.HopperMXScaleLayout, mx_axis=1, num_warps=8)
    return tensor.convert_layout(codes, layouts.HopperMXValueLayout, mx_axis=1), config(weight_scale=swizzled)


@functools.lru_cache(maxsize=1)
def _repacked(weights: Weights) -> list[tuple[Any, Any]]:
    w13_scale = None if weights.w13_scale is None else _interleaved(weights.w13_scale)
    return [_operand(_interleaved(weights.w13), w13_scale), _operand(weights.w2, weights.w2_scale)]


def prepare(batch: Batch, weights: Weights, split_k: int | None = 1) -> Call:
    """Returns matmul_ogs with a fused gather and activation. vLLM pins split_k to 1; None frees it."""
    (x, topk_ids, topk_weights), experts = batch, len(weights.w2)
    ogs, routing = _tk("matmul_ogs"), _tk("routing")
    layout = glue.sort_slots(topk_ids, experts)
    gammas = topk_weights.flatten()[layout.slot_of_row]
    tiles = routing.compute_expt_data_torch(layout.counts, experts, topk_ids.numel())
    data = routing.RoutingData(gammas, layout.counts, experts, topk_ids.shape[1], tiles)
    gather = routing.GatherIndx(layout.slot_of_row, layout.row_of_slot)
    scatter = routing.ScatterIndx(layout.row_of_slot, layout.slot_of_row)
    act = ogs.FusedActivation(ogs.FnSpecs("silu_mul", glue.interleaved_swiglu, ()), (), 2)
    (up, up_config), (down, down_config) = _repacked(weights)

    def call() -> Tensor:
        ogs.update_opt_flags_constraints({"split_k": split_k})
        h = ogs.matmul_ogs(x, up, None, data, gather, None, up_config, fused_activation=act)
        if data.n_expts_act == 1:
            return ogs.matmul_ogs(h, down, None, data, None, scatter, down_config, gammas=gammas)
        y = ogs.matmul_ogs(h, down, None, data, None, None, down_config)
        return glue.combine(y, layout.row_of_slot, topk_weights)

    return call
