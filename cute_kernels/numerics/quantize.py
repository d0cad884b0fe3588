"""Quantises a thread's eight values to FP8, INT8 or NVFP4."""

from cutlass import Float32, Int32, cute

from cute_kernels.numerics.interleave import interleave_codes
from cute_kernels.numerics.vectors import Floats, amax, max_or_nan
from cute_kernels.primitives import scalar
from cute_kernels.primitives.scalar import float_bits, fma, pack_e4m3, select
from cute_kernels.primitives.target import is_blackwell
from cute_kernels.primitives.warp import reduce_float
from cute_kernels.specs.base import VECTOR
from cute_kernels.specs.formats import LARGEST_CODE, SCALE_BLOCK, SMALLEST_AMAX, ActivationFormat

_E4M3_MAX, _E2M1_MAX = LARGEST_CODE["e4m3"], 6.0
_ROUNDER = 2.0**23  # a sum with it is rounded to an integer, which then lies in the low bits


def _quotients(values: Floats, divisor: Float32, limit: float | None) -> list[Float32]:
    """Divides by a positive, normal divisor, rounding as a true division does and saturating at the limit.

    These are the steps of `div.rn`, with the inverse shared, and no branch for extreme exponents.
    """
    inverse = cute.arch.rcp_approx(divisor)
    inverse = fma(fma(-divisor, inverse, 1.0), inverse, inverse)

    def quotient(value: Float32) -> Float32:
        guess = value * inverse
        return fma(-fma(guess, divisor, -value), inverse, guess)

    return [quotient(scalar.clamp_magnitude(value, limit * divisor) if limit else value) for value in values]


def dynamic_scale(element: str, peak: Float32) -> Float32:
    """Returns the scale that maps the largest magnitude to the largest code, or NaN if that is not finite."""
    return _quotients([max_or_nan(peak, Float32(SMALLEST_AMAX))], Float32(LARGEST_CODE[element]), None)[0]


def block_scale(element: str, values: Floats) -> Float32:
    """Returns the scale of a block that lies in consecutive lanes."""
    return dynamic_scale(element, reduce_float(max_or_nan, amax(values), lanes=SCALE_BLOCK // VECTOR))


def _scaled(target: ActivationFormat, values: Floats, scale: Float32) -> list[Float32]:
    """Returns the values over the scale. Only a static scale can leave them out of range."""
    return _quotients(values, scale, LARGEST_CODE[target.element] if target.scope == "static" else None)


def code_pairs(target: ActivationFormat, values: Floats, scale: Float32) -> list[Int32]:
    """Returns a word for every two values, with their codes in its low half."""
    scaled = _scaled(target, values, scale)
    if target.element == "int8":
        codes = [float_bits(fma(value, 1.0, 1.5 * _ROUNDER)) & 0xFF for value in scaled]
        return [low | (high << 8) for low, high in zip(codes[::2], codes[1::2], strict=True)]
    return [pack_e4m3(low, high) for low, high in zip(scaled[::2], scaled[1::2], strict=True)]


def e4m3_in_bfloat16(target: ActivationFormat, values: Floats, scale: Float32) -> list[Int32]:
    """Returns a word for every two values, with the values of their codes in bf16."""
    halves = (scalar.e4m3_to_float16(pair)[0] for pair in code_pairs(target, values, scale))
    return [scalar.pack("bfloat16", *scalar.unpack("float16", pair)) for pair in halves]


def quantize_vector(target: ActivationFormat, values: Floats, scale: Float32) -> list[Int32]:
    """Returns the codes of eight values, as two words. If they are interleaved, a whole warp calls this."""
    pairs = code_pairs(target, values, scale)
    words = [pairs[0] | (pairs[1] << 16), pairs[2] | (pairs[3] << 16)]
    return list(interleave_codes(words)) if target.interleaved else words


def _e2m1(value: Float32) -> Int32:
    """Returns a value's code. Up to 6 it is the least of 2x, x + 2 and x / 2 + 4, rounded to nearest even."""
    size = scalar.fabs(value)
    low, middle, high = (fma(size, a, _ROUNDER + b) for a, b in [(2.0, 0), (1.0, 2), (0.5, 4)])
    code = float_bits(scalar.fmin(scalar.fmin(low, middle), high))
    return (code & 7) | ((float_bits(value) >> 28) & 8)


def _e2m1_word(values: Floats) -> Int32:
    if is_blackwell():
        return scalar.pack_e2m1(values)
    return sum(_e2m1(value) << (4 * i) for i, value in enumerate(values))


def nvfp4(values: Floats, peak: Float32, global_scale: Float32) -> tuple[Int32, Int32]:
    """Returns a word of codes, and the e4m3 scale of the block of 16 whose largest magnitude is `peak`."""
    (exact_scale,) = _quotients([global_scale * peak], Float32(_E2M1_MAX), _E4M3_MAX)
    scale_code = pack_e4m3(exact_scale, Float32(0.0))
    scale = scalar.unpack_e4m3(scale_code)
    codes = _e2m1_word(_quotients([value * global_scale for value in values], scale, _E2M1_MAX))
    return select(scale > 0.0, codes, 0), scale_code
