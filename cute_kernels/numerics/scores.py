"""A router's scoring functions, in fp32."""

from collections.abc import Callable, Sequence

from cutlass import Float32, cute

from cute_kernels.numerics.topk import from_key, largest, to_key
from cute_kernels.primitives.scalar import pack, unpack
from cute_kernels.primitives.warp import sum_float
from cute_kernels.specs.linear import LogitsFormat
from cute_kernels.specs.routing import LARGEST_LOGIT


def finite_logit(z: Float32) -> Float32:
    """Returns the nearest finite value, and the lowest for NaN, so that every score is finite."""
    return cute.arch.fmin(cute.arch.fmax(z, -LARGEST_LOGIT), LARGEST_LOGIT)


def stored_logit(precision: LogitsFormat, z: Float32) -> Float32:
    """Returns a logit in fp32, with only the bits that this type has."""
    return z if precision == "float32" else unpack(precision, pack(precision, z, z))[0]


def sigmoid(z: Float32) -> Float32:
    return 1.0 / (1.0 + cute.math.exp(-z))


def _sqrt_softplus(z: Float32) -> Float32:
    tail = cute.math.log1p(cute.math.exp(cute.arch.fmin(z, -z)))
    return cute.math.sqrt(cute.arch.fmax(z, 0.0) + tail)


def scoring_function(name: str, logits: Sequence[Float32]) -> Callable[[Float32], Float32]:
    """Returns the map from logit to score, for the token whose logits the warp holds, padded with -inf."""
    if name != "softmax":
        return {"sigmoid": sigmoid, "sqrt_softplus": _sqrt_softplus}[name]
    peak = from_key(largest([to_key(z) for z in logits]))
    inverse = 1.0 / sum_float(sum(cute.math.exp(z - peak) for z in logits))
    return lambda z: cute.math.exp(z - peak) * inverse
