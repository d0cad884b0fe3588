"""Decides, as vLLM builds a layer, whether it will be ours. Nothing is loaded or repacked by then."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config_or_none
from vllm.config.quantization import user_activation_override
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection

from launch.api.experts import Experts
from launch.api.layer import fused_experts
from launch.integrations.vllm import methods, schemes
from launch.integrations.vllm.arguments import activation_constants, activation_options
from launch.ops.flow import rehearse
from launch.problem.weights import ExpertOptions
from launch.runtime import driver
from launch.weights.quantize import quantize_experts

_REFUSAL = "cute_moe_refusal"  # the attribute in which a layer keeps why it is not ours, or None


def _check_features(layer: Any, moe: Any) -> None:
    """Raises if the engine's settings ask for something that the kernels do not do."""
    refusals = {
        f"--moe-backend asks for {moe.moe_backend}": moe.moe_backend != "auto",
        "they have LoRA adapters": moe.is_lora_enabled,
        "some of their experts are substituted": moe.require_partial_expert_execution,
        f"the {moe.moe_parallel_config.all2all_backend} all-to-all brings experts of its own": (
            moe.moe_parallel_config.use_moonep_kernels or moe.use_passthrough_all2all
        ),
        "--quantization-config sets their activations' format": (
            user_activation_override("moe", get_current_vllm_config_or_none())[1]
        ),
        "they weight the input of experts that have biases": layer.apply_router_weight_on_input
        and moe.has_bias,
    }
    for reason, applies in refusals.items():
        if applies:
            raise ValueError(reason)


@functools.cache
def _check_sizes(
    options: ExpertOptions, dtype: torch.dtype, experts: int, top_k: int, hidden: int, intermediate: int
) -> None:
    """Raises what a call would, for weights of these sizes."""
    with torch.device("meta"):
        w13 = torch.empty(experts, intermediate * (2 if options.gated else 1), hidden, dtype=dtype)
        w2 = torch.empty(experts, hidden, intermediate, dtype=dtype)
        stand_in = Experts(w13, w2, **options._replace(quant=None)._asdict())
        if options.quant:
            recipe = schemes.SMALLEST_GROUPS.get(options.quant, {})
            stand_in = quantize_experts(stand_in, options.quant, **recipe)
        inputs = torch.empty(1, hidden, dtype=dtype), torch.empty(1, top_k).int(), torch.empty(1, top_k)
    rehearse(driver.current_gpu(), lambda: fused_experts(*inputs, stand_in))


def _our_method(layer: Any, moe: Any, build: Callable[[], Any]) -> Any:
    """Returns vLLM's method for the checkpoint, made to compute with our kernels, or raises the reason."""
    _check_features(layer, moe)
    options = activation_options(moe.activation, SimpleNamespace(**activation_constants(moe)))
    try:
        with skip_checkpoint_backend_selection():  # so it does not matter which others are installed
            method = build()
    except AssertionError:
        raise ValueError("vLLM loads their format only for a back end of its own") from None
    quant = schemes.quant_of(method)
    if envs.VLLM_STRICT_QUANT_SCHEME and schemes.loses_input_quantization(method, quant):
        raise ValueError("VLLM_STRICT_QUANT_SCHEME forbids 16-bit activations for this checkpoint")
    method = methods.adopt(method, quant)
    sizes = method.maybe_roundup_sizes(
        moe.hidden_dim, moe.intermediate_size_per_partition, moe.in_dtype, moe.moe_parallel_config
    )
    _check_sizes(options._replace(quant=quant), moe.in_dtype, moe.num_experts, moe.experts_per_token, *sizes)
    return method


def choose_method(
    stock: Callable[..., Any], layer: Any, prefix: str, quant_config: Any, moe_config: Any
) -> Any:
    """Stands in for `RoutedExperts._get_quant_method`, which is `stock`."""
    build = functools.partial(stock, layer, prefix, quant_config, moe_config)
    try:
        method, refusal = _our_method(layer, moe_config, build), None
    except (TypeError, ValueError, RuntimeError) as reason:
        method, refusal = None, str(reason)
    setattr(layer, _REFUSAL, refusal)
    return build() if method is None else method


def outcomes(model: torch.nn.Module) -> dict[str, str | None]:
    """Returns each MoE layer's name, with the reason why it is not ours, or None if it is."""
    replaced = "the model gives them a method of its own"
    return {
        layer.layer_name: None
        if isinstance(layer.quant_method, methods.Served)
        else getattr(layer, _REFUSAL, None) or replaced
        for layer in list[Any](model.modules())
        if isinstance(layer, RoutedExperts)
    }
