"""Reads an MoE layer's description from a Hugging Face config.json."""

from typing import Any

import torch

from launch.formats import FORMATS
from launch.formats.recognize import recognize

SIZES = ("experts", "top_k", "hidden", "intermediate")
DTYPES = {"bf16": "bfloat16", "fp16": "float16", "bfloat16": "bfloat16", "float16": "float16"}

SIGMOID: dict[str, Any] = {"scoring": "sigmoid", "selection_bias": True}
GPT_OSS: dict[str, Any] = {"activation": "swiglu_oai", "layout": "interleaved", "bias": True}
LLAMA4: dict[str, Any] = {"scoring": "sigmoid", "renormalize": False, "weight_on_input": True}
NEMOTRON: dict[str, Any] = {"activation": "relu2", "gated": False, **SIGMOID}

# What a family's code does without its config saying so, by the start of `model_type`.
_FAMILIES = {
    "gpt_oss": GPT_OSS,
    "llama4": LLAMA4,
    "nemotron_h": NEMOTRON,
    **dict.fromkeys(["deepseek_v3", "glm4_moe", "glm_moe", "kimi_k2"], SIGMOID),
}
# The names that configs use for each field, the most specific first.
_CONFIG_NAMES = {
    "experts": ["n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts"],
    "top_k": ["num_experts_per_tok", "num_experts_per_token", "experts_per_token", "top_k_experts", "moe_k"],
    "hidden": ["moe_latent_size", "hidden_size"],
    "intermediate": ["moe_intermediate_size", "expert_intermediate_size", "intermediate_size"],
    "scoring": ["scoring_func"],
    "renormalize": ["norm_topk_prob"],
    "groups": ["n_group"],
    "top_groups": ["topk_group"],
    "scale": ["routed_scaling_factor"],
    "activation": ["mlp_hidden_act", "hidden_activation", "hidden_act"],
    "limit": ["swiglu_limit"],
}
_CONFIG_SPELLINGS = {
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "sqrtsoftplus": "sqrt_softplus",
}


def _compressed_format(group: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields for one of compressed-tensors' groups, or none if it is not an 8-bit format."""
    weights, inputs = group.get("weights") or {}, group.get("input_activations")
    if weights.get("num_bits") != 8 or (inputs and inputs.get("num_bits") != 8):
        return {}
    dtype = torch.int8 if weights.get("type") == "int" else torch.float8_e4m3fn
    try:
        quant = recognize(dtype, weights.get("strategy"), weights.get("block_structure"))
    except ValueError:
        return {}
    if not inputs:
        return {"quant": quant, "input_quant": "none"}
    return {"quant": quant, "static": FORMATS[quant].takes_static_scales and not inputs.get("dynamic")}


def _format_of(scheme: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields for a `quantization_config`, or none if its experts must be given in 16 bits."""
    fp8 = torch.float8_e4m3fn
    if scheme.get("quant_method") == "fp8":
        if block := scheme.get("weight_block_size"):
            return {"quant": recognize(fp8, "block", block)}
        return {"quant": recognize(fp8, "tensor"), "static": scheme.get("activation_scheme") == "static"}
    if scheme.get("quant_method") == "fbgemm_fp8":
        return {"quant": recognize(fp8, "channel")}
    return next(filter(None, map(_compressed_format, (scheme.get("config_groups") or {}).values())), {})


def fields_of(config: object) -> dict[str, Any]:
    """Returns the fields of the `Model` that a config describes."""
    if not isinstance(config, dict):
        raise ValueError("it does not hold a JSON object")
    config = {**config, **(config.get("text_config") or {})}
    fields: dict[str, Any] = {}
    for field, names in _CONFIG_NAMES.items():
        value = next((config[name] for name in names if config.get(name) is not None), None)
        if value is not None:
            fields[field] = _CONFIG_SPELLINGS.get(value, value) if isinstance(value, str) else value
        elif field in SIZES:
            raise ValueError(f"it has none of {', '.join(names)}")
    if config.get("topk_method") == "noaux_tc":
        fields["selection_bias"] = True
    if fields.get("limit") == 0:
        del fields["limit"]
    for family, implied in _FAMILIES.items():
        if str(config.get("model_type")).startswith(family):
            fields |= implied
    if fields.get("groups", 1) != 1 and not fields.get("selection_bias"):  # as in DeepSeek-V2
        fields["group_scoring"] = "max"
    fields["dtype"] = DTYPES.get(config.get("dtype") or config.get("torch_dtype") or "", "bfloat16")
    return fields | _format_of(config.get("quantization_config") or {})
