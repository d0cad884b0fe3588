"""Translates vLLM's arguments. Its enum and config are read by their attributes, so vLLM is not needed."""

from typing import Any

import torch
from torch import Tensor

from cute_kernels.specs.matmul import OAI_ALPHA, SITU_GATE_BOUND, SITU_UP_BOUND
from launch.arguments.checks import expect_choice
from launch.formats.recognize import recognize
from launch.problem.weights import DEFAULT_LIMITS, ExpertOptions

_PLAIN = ("silu", "gelu", "gelu_tanh", "relu2")
_ACTIVATIONS: dict[str, ExpertOptions] = {
    **{name: ExpertOptions(name, True) for name in _PLAIN},
    **{f"{name}_no_mul": ExpertOptions(name, False) for name in _PLAIN},
    "gelu_pytorch_tanh": ExpertOptions("gelu_tanh", True),
    "swigluoai": ExpertOptions("swiglu_oai", True, "interleaved", 7.0),
    "swigluoai_uninterleave": ExpertOptions("swiglu_oai", True),
    "swiglustep": ExpertOptions("swiglu_step", True, limit=DEFAULT_LIMITS["swiglu_step"]),
    "situ": ExpertOptions("situ", True),
}
_FOUR_BIT = ("mxfp4", "nvfp4", "int4")  # vLLM has the same names for them
_OAI = {"gemm1_alpha": OAI_ALPHA, "gemm1_beta": 1.0}
_NOT_OAI = {"gemm1_alpha": 1.0, "gemm1_beta": 0.0}


def activation_constants(moe_config: Any) -> dict[str, float | None]:
    """Returns the activation's constants in a `FusedMoEConfig`, under a `FusedMoEQuantConfig`'s names."""
    if getattr(moe_config.activation, "value", None) == "situ":
        bounds = moe_config.activation_situ_beta, moe_config.activation_situ_linear_beta
        if bounds != (SITU_GATE_BOUND, SITU_UP_BOUND):
            raise ValueError(
                f"their situ has the bounds {bounds}, and not {(SITU_GATE_BOUND, SITU_UP_BOUND)}"
            )
    return {
        "gemm1_clamp_limit": moe_config.swiglu_limit,
        "gemm1_alpha": moe_config.swiglu_alpha,
        "gemm1_beta": moe_config.swiglu_beta,
    }


def activation_options(activation: Any, config: Any) -> ExpertOptions:
    """Returns the options for a `MoEActivation`, with the constants that `config` has as `gemm1_...`."""
    name = getattr(activation, "value", activation)
    expect_choice("activation", name, _ACTIVATIONS)
    options, limit = _ACTIVATIONS[name], getattr(config, "gemm1_clamp_limit", None)
    oai = options.activation == "swiglu_oai"
    for field, constant in (_OAI if oai else _NOT_OAI).items():
        value = getattr(config, field, None)
        if value != constant and (value is not None or name == "swigluoai_uninterleave"):
            raise ValueError(f"quant_config.{field}={value}; with {name!r} it must be {constant}")
    if limit is None:
        if name == "swigluoai_uninterleave":
            raise ValueError(f"activation={name!r} needs quant_config.gemm1_clamp_limit")
        return options
    if not oai and name not in ("silu", "swiglustep"):
        raise ValueError(f"quant_config.gemm1_clamp_limit={limit}, but {name!r} takes no limit")
    return options._replace(limit=limit)


def _granularity(config: Any, w1: Tensor) -> str:
    if config.block_shape is not None:
        return "block"
    if config.quant_dtype is None and config.w1_scale is not None:  # a weight-only config does not say
        return "channel" if config.w1_scale.shape[1:2] == w1.shape[1:2] else "tensor"
    return "channel" if config.per_out_ch_quant else "tensor"


def _with_format(options: ExpertOptions, config: Any, w1: Tensor) -> ExpertOptions:
    inputs, weights = config.quant_dtype, config.weight_quant_dtype
    if inputs is None and weights is None:
        return options
    if inputs is None and weights in _FOUR_BIT:
        return options._replace(quant=weights)
    if inputs not in (None, weights) or weights not in (torch.float8_e4m3fn, torch.int8):
        raise ValueError(
            f"quant_config has {weights} weights and {inputs or 'unquantised'} activations; the weights "
            "must be float8_e4m3fn or int8, with the activations the same or unquantised, "
            "or else mxfp4, nvfp4 or int4, with unquantised ones"
        )
    if config.w1_zp is not None or config.w2_zp is not None:
        raise ValueError("quant_config has zero points; 8-bit formats must be symmetric")
    quant = recognize(weights, _granularity(config, w1), config.block_shape)
    if inputs == torch.int8 and not config.per_act_token_quant:
        raise ValueError("INT8 needs a scale for each token")
    return options._replace(quant=quant, input_quant="none" if inputs is None else "auto")


def _scales(config: Any, options: ExpertOptions) -> dict[str, Tensor | None]:
    if options.quant is None:
        return {}
    scales = {"w13_scale": config.w1_scale, "w2_scale": config.w2_scale}
    if options.quant == "fp8_tensor":
        scales = {name: s.flatten(1) if s is not None and s.dim() > 2 else s for name, s in scales.items()}
    if options.format.needs_global_scales:
        scales.update(w13_global_scale=config.g1_alphas, w2_global_scale=config.g2_alphas)
    if options.quant in _FOUR_BIT:
        scales.update(w13_zero_point=config.w1_zp, w2_zero_point=config.w2_zp)
    if options.format.takes_static_scales:  # vLLM finds the others' scales itself, whatever is given
        scales.update(x_scale=config.a1_scale, h_scale=config.a2_scale)
    return scales


def translate(
    w1: Tensor,
    w2: Tensor,
    activation: Any,
    on_input: bool,
    global_num_experts: int,
    expert_map: Tensor | None,
    config: Any,
) -> tuple[dict[str, Any], ExpertOptions]:
    """Returns vLLM's arguments as the tensors and options of an `Experts`."""
    if expert_map is not None and global_num_experts not in (-1, expert_map.shape[0]):
        raise ValueError(f"global_num_experts={global_num_experts}, but expert_map has {len(expert_map)}")
    tensors, options = {"w13": w1, "w2": w2, "expert_map": expert_map}, activation_options(activation, config)
    if on_input:
        options = options._replace(weight_on_input=True)
    if config is None:
        return tensors, options
    if on_input and config.w1_bias is not None:
        raise ValueError(
            "with apply_router_weight_on_input, vLLM also weights w1_bias, and the kernels do not"
        )
    tensors.update(b13=config.w1_bias, b2=config.w2_bias)
    options = _with_format(options, config, w1)
    return tensors | _scales(config, options), options
