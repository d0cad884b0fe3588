"""Settles `--moe-runner-backend auto` on a runner whose tensors the kernels can read.

SGLang shapes a layer's tensors, its ids and its scaling for the runner, before any hook sees the layer. The
runner that is chosen here is called only by the layers that the engine keeps.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution

_TRITON_FORMATS = (None, "fp8", "w8a8_fp8", "w8a8_int8", "modelopt_fp8")
_TRITON_INT4_GROUPS = (32, 128)


def _triton_takes(weights: dict[str, Any]) -> bool:
    """Returns whether weights, as compressed-tensors describes them, can be loaded for the Triton runner."""
    form = weights.get("type"), weights.get("num_bits")
    if form == ("int", 4):
        is_plain = weights.get("symmetric", True) and not weights.get("actorder")
        return is_plain and weights.get("group_size") in _TRITON_INT4_GROUPS
    return form == ("float", 8) and weights.get("strategy") in ("tensor", "channel", "block")


def runner_for(model: Any) -> str | None:
    """Returns the runner to load a `ModelConfig` for, or None if its format is not one of ours."""
    if model.is_fp4_experts:
        return None
    if model.quantization in _TRITON_FORMATS:
        return "triton"
    if model.quantization == "mxfp4":  # Triton would expand to 16 bits any layer that the engine keeps
        return "triton" if "GptOssForCausalLM" in model.hf_config.architectures else None
    if model.quantization == "modelopt_fp4":
        return "marlin"
    if model.quantization == "compressed-tensors":
        groups = getattr(model.hf_config, "quantization_config", {}).get("config_groups", {}).values()
        if groups and all(_triton_takes(group.get("weights") or {}) for group in groups):
            return "triton"
    return None


def choose_runner(server_args: Any, apply_model_defaults: Callable[[Any], None]) -> None:
    """Chooses before the model's own defaults do. A runner that the user named is left as it is."""
    settings = resolving_view(server_args)
    has_lora = settings.enable_lora or settings.lora_paths
    is_open = settings.moe_runner_backend == "auto" and settings.moe_a2a_backend == "none" and not has_lora
    if is_open and (runner := runner_for(model_config_of(server_args))):
        declare_resolution(server_args, "cute_moe", moe_runner_backend=runner)
    apply_model_defaults(server_args)
