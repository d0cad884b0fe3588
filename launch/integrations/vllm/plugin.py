"""Installs the plug-in: vLLM then asks it first how to compute each MoE layer."""

import functools
from collections.abc import Callable
from typing import Any

import launch
from launch.integrations.serving.report import summary
from launch.integrations.serving.versions import check_hooks

TESTED_VERSIONS = ["0.36.0"]
_MOE = "vllm.model_executor.layers.fused_moe"
# All that is replaced, and the newest of what is only used.
HOOKS = [
    f"{_MOE}.routed_experts:RoutedExperts._get_quant_method",
    f"{_MOE}.routed_experts:RoutedExperts._load_model_weight_or_group_weight_scale",
    f"{_MOE}.modular_kernel:FusedMoEActivationFormat.PaddedStandard",
    f"{_MOE}.oracle.base:make_moe_kernel",
    f"{_MOE}.router.base_router:get_moe_padding_mask",
    f"{_MOE}.router.gate_linear:GateLinear",
    f"{_MOE}.runner.moe_runner:MoERunner._forward_impl",
    "vllm.config.quantization:user_activation_override",
    "vllm.envs:environment_variables",
    "vllm.model_executor.layers.quantization.online.requantization:skip_checkpoint_backend_selection",
    "vllm.model_executor.model_loader.base_loader:BaseModelLoader.create_model",
    "vllm.model_executor.utils:move_parameter",
]


def _around(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    """Replaces a method by `wrapper`, which takes the original and then its arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def replacement(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(original, *arguments, **keywords)

    setattr(owner, name, replacement)


def _create_and_report(create_model: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    from vllm.logger import init_logger

    from launch.integrations.vllm.gates import hand_over_gates
    from launch.integrations.vllm.selection import outcomes

    model = create_model(*arguments, **keywords)
    hand_over_gates(model)
    init_logger("vllm.cute_moe").info_once("%s", summary(outcomes(model)))
    return model


@functools.cache
def install() -> None:
    """Replaces vLLM's hooks, once in a process. It raises if this version of vLLM lacks any."""
    check_hooks("vllm", TESTED_VERSIONS, HOOKS)
    from vllm import envs
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader

    from launch.integrations.vllm.gates import run_runner
    from launch.integrations.vllm.selection import choose_method

    _around(RoutedExperts, "_get_quant_method", choose_method)
    _around(MoERunner, "_forward_impl", run_runner)
    _around(BaseModelLoader, "create_model", _create_and_report)
    # Back ends pad the hidden size differently, so their compiled graphs must not share a cache entry.
    envs.environment_variables["CUTE_MOE"] = lambda: launch.__version__
