"""Finds whether one of vLLM's routers follows a rule that the kernels can apply themselves."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.config import RoutingMethodType
from vllm.model_executor.layers.fused_moe.router.custom_routing_router import CustomRoutingRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.linear import ReplicatedLinear, UnquantizedLinearMethod

from launch.arguments.names import Tensors
from launch.problem.routing import RouterOptions

_SCORINGS = {"sqrtsoftplus": "sqrt_softplus"}  # those whose names differ


class FusedRouting(NamedTuple):
    options: RouterOptions
    router: Any
    gate: Any  # the router's linear layer, if the kernels can compute it, or else None

    def tensors(self, logits: Tensor | None) -> Tensors:
        """Returns what a call routes by: the logits, or else the gate's parameters as they are now."""
        bias = getattr(self.router, "e_score_correction_bias", None)
        if logits is None:
            return {"bias": bias, "router_weight": self.gate.weight, "router_weight_bias": self.gate.bias}
        return {"bias": bias, "logits": logits}


def _rule_of(router: Any) -> RouterOptions | None:
    kind = type(router)  # a subclass may have any rule
    if kind is CustomRoutingRouter and router.routing_method_type == RoutingMethodType.Llama4:
        return RouterOptions(router.top_k, "sigmoid", renormalize=False)
    if kind not in (FusedTopKRouter, FusedTopKBiasRouter, GroupedTopKRouter):
        return None
    scoring = _SCORINGS.get(router.scoring_func, router.scoring_func)
    rule = RouterOptions(router.top_k, scoring, bool(router.renormalize))
    if kind is FusedTopKRouter:
        return rule
    if router.num_fused_shared_experts:
        return None
    rule = rule._replace(scale=router.routed_scaling_factor)
    if kind is FusedTopKBiasRouter:
        depends_on_token_ids = router._hash_indices_table is not None or router.bias_vl is not None
        return None if depends_on_token_ids else rule
    if router.num_expert_group >= router.global_num_experts:  # vLLM then ignores the groups and the scoring
        return None
    group_scoring = "max" if router.e_score_correction_bias is None else "top2"
    return rule._replace(
        groups=router.num_expert_group, top_groups=router.topk_group, group_scoring=group_scoring
    )


def _has_plain_gate(runner: Any) -> bool:
    """Returns whether the runner makes its logits by an unquantised linear layer of the input's type."""
    gate, moe = runner.gate, runner.moe_config
    return (
        type(gate) in (GateLinear, ReplicatedLinear)  # a subclass may compute anything
        and type(gate.quant_method) is UnquantizedLinearMethod
        and (gate.weight.dtype, gate.weight.shape) == (moe.in_dtype, (moe.num_experts, moe.hidden_dim))
        and getattr(gate, "out_dtype", None) in (None, moe.in_dtype, torch.float32)
        and not gate.skip_bias_add
        and runner.shared_expert_gate is None  # vLLM joins that one to the gate
    )


def _needs_own_choices(layer: Any, runner: Any, engine_config: Any, quant_config: Any) -> bool:
    """Returns whether vLLM uses the ids or the weights for anything but the experts."""
    moe = layer.moe_config
    return (
        type(runner) is not MoERunner
        or runner.router.eplb_state is not None
        or engine_config.aux_output_config.enable_return_routed_experts
        or moe.dp_size * moe.pcp_size * moe.sp_size > 1  # tokens travel between ranks
        or (layer.apply_router_weight_on_input and quant_config.a1_scale is not None)  # it is for weighted x
    )


def fused_routing(layer: Any, engine_config: Any, quant_config: Any) -> FusedRouting | None:
    """Returns how the kernels are to route for this layer, or None if they must take vLLM's choices."""
    runner = engine_config.compilation_config.static_forward_context.get(layer.layer_name)
    if _needs_own_choices(layer, runner, engine_config, quant_config) or not (
        rule := _rule_of(runner.router)
    ):
        return None
    try:
        rule.check()
        rule.check_experts(layer.global_num_experts)
    except ValueError:
        return None
    if engine_config.lora_config or not _has_plain_gate(runner):  # adapters may wrap the gate later
        return FusedRouting(rule, runner.router, None)
    rounds = getattr(runner.gate, "out_dtype", None) != torch.float32
    return FusedRouting(rule._replace(round_logits=rounds), runner.router, runner.gate)
