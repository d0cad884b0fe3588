"""Decides whether a block's routing can be fused, and translates its rule."""

from typing import Any, NamedTuple

import torch
from sglang.srt.environ import envs
from sglang.srt.layers.moe.topk import TopK
from sglang.srt.runtime_context import get_exec

from launch.api.router import Router

# These blocks pass their `topk`'s result straight to their experts, so it may as well be the logits. Others
# read or change the ids and weights. The flag says whether the block's logits can also be fp32.
_BLOCKS = {
    "DeepseekV2MoE": True,
    "Glm4MoeSparseMoeBlock": True,
    "GptOssSparseMoeBlock": False,
    "MixtralMoE": False,
    "Qwen2MoeSparseMoeBlock": False,
    "Qwen3MoeSparseMoeBlock": False,
}
_SCORINGS = {"softmax": "softmax", "sigmoid": "sigmoid", "sqrtsoftplus": "sqrt_softplus"}


class Routing(NamedTuple):
    config: Any  # the block's `TopKConfig`
    router: Router
    logit_dtypes: list[torch.dtype]


def _engine_needs_ids(layer: Any) -> bool:
    """Returns whether the engine maps, extends, records or overrides the ids that its router chooses."""
    settings = get_exec()
    return bool(
        layer.moe_ep_size > 1
        or layer.num_fused_shared_experts
        or settings.moe.ep_dispatch_algorithm is not None
        or settings.moe.expert_distribution_recorder_mode is not None
        or settings.features.enable_return_routed_experts
        or envs.SGLANG_SIMULATE_UNIFORM_EXPERTS.get()
        or envs.SGLANG_SIMULATE_ROUND_ROBIN_EXPERTS.get()
    )


def router_of(config: Any, scale: float) -> Router | None:
    """Returns the rule of a `TopKConfig` with its weights times `scale`, or None if it is not one of ours."""
    if config.custom_routing_function or config.apply_routed_scaling_factor_on_output:
        return None
    bias, scoring = config.correction_bias, _SCORINGS.get(config.scoring_func)
    if config.use_grouped_topk and bias is not None:  # the engine then disregards `scoring_func`
        scoring = "sigmoid"
    if scoring is None or (scoring == "softmax" and bias is not None):
        return None
    groups: dict[str, Any] = {}
    if config.use_grouped_topk and config.topk_group < config.num_expert_group:
        groups = {
            "groups": config.num_expert_group,
            "top_groups": config.topk_group,
            "group_scoring": "max" if bias is None else "top2",
        }
    try:
        return Router(
            config.top_k, scoring=scoring, renormalize=config.renormalize, bias=bias, scale=scale, **groups
        )
    except ValueError:  # there are too many groups, say
        return None


def output_scale(layer: Any) -> float:
    """Returns the factor on the layer's output that the engine leaves to its runner."""
    factor = layer.moe_runner_config.routed_scaling_factor
    return 1.0 if factor is None or layer.should_fuse_routed_scaling_factor_in_topk else float(factor)


def routing_of(block: Any, layer: Any) -> Routing | None:
    """Returns how `block` routes tokens to `layer`, or None if the engine must go on choosing the ids."""
    kind = type(block).__name__
    if kind not in _BLOCKS or type(block.topk) is not TopK or _engine_needs_ids(layer):
        return None
    config = block.topk.topk_config
    if (router := router_of(config, output_scale(layer))) is None:
        return None
    return Routing(config, router, [layer.params_dtype, *([torch.float32] if _BLOCKS[kind] else [])])
