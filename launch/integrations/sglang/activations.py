"""Translates the activation in a `MoeRunnerConfig`."""

from typing import Any

from cute_kernels.specs.matmul import OAI_ALPHA, SITU_GATE_BOUND, SITU_UP_BOUND
from launch.problem.weights import ExpertOptions

_PLAIN = ("silu", "gelu", "gelu_tanh", "relu2")
_MODIFIERS = ("gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit", "swiglu_limit")
# SGLang passes situ's two bounds in these fields. Without the first it assumes ours; without the second, up
# has no bound.
_SITU_DEFAULTS = {"gemm1_alpha": SITU_GATE_BOUND}
_SITU_BOUNDS = {"gemm1_alpha": SITU_GATE_BOUND, "gemm1_clamp_limit": SITU_UP_BOUND}


def activation_of(config: Any) -> ExpertOptions:
    """Returns the options of 16-bit experts with this activation, or raises if the kernels lack it."""
    given = {name: getattr(config, name) for name in _MODIFIERS if getattr(config, name) is not None}
    options = ExpertOptions(
        config.activation, config.is_gated, weight_on_input=config.apply_router_weight_on_input
    )
    if config.activation in _PLAIN and not given:
        return options
    if config.activation == "silu" and config.is_gated:
        if given.keys() == {"swiglu_limit"}:
            return options._replace(limit=config.swiglu_limit)
        if given.keys() == {"gemm1_clamp_limit"}:
            return options._replace(activation="swiglu_step", limit=config.gemm1_clamp_limit)
        is_oai = config.gemm1_alpha == OAI_ALPHA and config.gemm1_beta in (None, 1.0)
        if is_oai and config.gemm1_clamp_limit is not None:
            layout = "interleaved" if config.gate_up_interleaved else "gate_up"
            return options._replace(activation="swiglu_oai", layout=layout, limit=config.gemm1_clamp_limit)
    if config.activation == "situ" and config.is_gated:
        bounds = _SITU_DEFAULTS | given
        if bounds == _SITU_BOUNDS:
            return options
    modifiers = "".join(f", {name}={value}" for name, value in given.items())
    raise ValueError(f"the kernels lack activation={config.activation!r}{modifiers}")
