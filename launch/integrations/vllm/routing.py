"""Finds whether one of vLLM's routers follows a rule that the kernels can apply themselves."""

from typing import Any, NamedTuple

from torch import Tensor
from vllm.model_executor.layers.fused_moe.config import RoutingMethodType
from vllm.model_executor.layers.fused_moe.router.custom_routing_router import CustomRoutingRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from launch.problem.routing import RouterOptions

_SCORINGS = {"sqrtsoftplus": "sqrt_softplus"}  # those whose names differ


class FusedRouting(NamedTuple):
    options: RouterOptions
    router: Any

    @property
    def bias(self) -> Tensor | None:
        return getattr(self.router, "e_score_correction_bias", None)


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
    return FusedRouting(rule, runner.router)
