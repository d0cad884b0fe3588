"""The experts' activation functions, in fp32. NaN passes through all of them."""

import math
from collections.abc import Sequence

from cutlass import Float32, cute

from cute_kernels.specs.matmul import OAI_ALPHA, SITU_GATE_BOUND, SITU_UP_BOUND, Activation


def _swish(x: Float32, half_argument: Float32) -> Float32:
    """Returns x * sigmoid(2 * half_argument), with one special-function instruction."""
    half = 0.5 * x
    return half + half * cute.math.tanh(half_argument, fastmath=True)


def _gelu(x: Float32) -> Float32:
    half = 0.5 * x
    return half + half * cute.math.erf(x * math.sqrt(0.5))


def _gelu_tanh(x: Float32) -> Float32:
    slope = math.sqrt(2 / math.pi)
    return _swish(x, x * (slope + slope * 0.044715 * (x * x)))


def _relu2(x: Float32) -> Float32:
    positive = cute.arch.fmax(x, 0.0, nan=True)
    return positive * positive


def _silu(x: Float32) -> Float32:
    return _swish(x, 0.5 * x)


def _soft_cap(x: Float32, bound: float) -> Float32:
    return bound * cute.math.tanh(x * (1 / bound), fastmath=True)


_FUNCTIONS = {
    "silu": _silu,
    "swiglu_step": _silu,
    "situ": lambda x: _swish(_soft_cap(x, SITU_GATE_BOUND), 0.5 * x),
    "swiglu_oai": lambda x: _swish(x, 0.5 * OAI_ALPHA * x),
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "relu2": _relu2,
}


def activate(activation: Activation, inputs: Sequence[Float32], limit: Float32) -> Float32:
    """Returns one element of h, from one input or from a gated pair in the order of the weights' rows."""
    function = _FUNCTIONS[activation.name]
    if activation.gate is None:
        return function(*inputs)
    gate, up = inputs if activation.gate == "first" else reversed(inputs)
    if activation.clamped:
        up = cute.arch.fmax(cute.arch.fmin(up, limit, nan=True), -limit, nan=True)
        if activation.name == "swiglu_step":
            return cute.arch.fmin(function(gate), limit, nan=True) * up
        gate = cute.arch.fmin(gate, limit, nan=True)
    if activation.name == "swiglu_oai":
        up += 1.0
    return function(gate) * (_soft_cap(up, SITU_UP_BOUND) if activation.name == "situ" else up)
