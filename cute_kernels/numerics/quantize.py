"""FP8, INT8 and NVFP4 codes of a thread's eight values."""

from cutlass import Float32, Int32, cute

from cute_kernels.numerics.vectors import Floats, larger, largest_magnitude
from cute_kernels.primitives import scalar, target
from cute_kernels.primitives.scalar import float_bits, multiply_add, pack_e4m3, select
from cute_kernels.primitives.warp import reduce_float
from cute_kernels.specs.base import VECTOR
from cute_kernels.specs.quantize import BLOCK, LARGEST, SMALLEST_PEAK, Codes, Coding

_E4M3_MAX, _E2M1_MAX = LARGEST["e4m3"], 6.0
_ROUNDER = 2.0**23  # a sum with it is rounded to an integer, which then lies in the low bits


def _quotients(values: Floats, divisor: Float32, limit: float | None) -> list[Float32]:
    """Rounded as by a true division, and saturating at the limit. The divisor is positive and normal.

    These are the steps of `div.rn`, with the inverse shared, and no branch for extreme exponents.
    """
    inverse = cute.arch.rcp_approx(divisor)
    inverse = multiply_add(multiply_add(-divisor, inverse, 1.0), inverse, inverse)

    def quotient(value: Float32) -> Float32:
        guess = value * inverse
        return multiply_add(-multiply_add(guess, divisor, -value), inverse, guess)

    return [quotient(scalar.limit_size(value, limit * divisor) if limit else value) for value in values]


def dynamic_scale(codes: Codes, peak: Float32) -> Float32:
    """NaN if the peak is not finite."""
    return _quotients([larger(peak, Float32(SMALLEST_PEAK))], Float32(LARGEST[codes]), None)[0]


def block_scale(values: Floats) -> Float32:
    """The FP8 scale of a block that lies in consecutive lanes."""
    return dynamic_scale("e4m3", reduce_float(larger, largest_magnitude(values), lanes=BLOCK // VECTOR))


def _scaled(coding: Coding, values: Floats, scale: Float32) -> list[Float32]:
    """Only a static scale can leave values out of range."""
    return _quotients(values, scale, LARGEST[coding.codes] if coding.scope == "static" else None)


def e4m3_pairs(coding: Coding, values: Floats, scale: Float32) -> list[Int32]:
    """Two codes in the low half of each word."""
    scaled = _scaled(coding, values, scale)
    return [pack_e4m3(low, high) for low, high in zip(scaled[::2], scaled[1::2], strict=True)]


def encode(coding: Coding, values: Floats, scale: Float32) -> list[Int32]:
    """Two words of codes."""
    if coding.codes == "int8":
        scaled = _scaled(coding, values, scale)
        codes = [float_bits(multiply_add(value, 1.0, 1.5 * _ROUNDER)) & 0xFF for value in scaled]
        return [sum(code << (8 * i) for i, code in enumerate(four)) for four in (codes[:4], codes[4:])]
    pairs = e4m3_pairs(coding, values, scale)
    return [pairs[0] | (pairs[1] << 16), pairs[2] | (pairs[3] << 16)]


def _e2m1(value: Float32) -> Int32:
    """Up to 6, the code of x is the least of 2x, x + 2 and x / 2 + 4, rounded to nearest even."""
    size = scalar.magnitude(value)
    low, middle, high = (multiply_add(size, a, _ROUNDER + b) for a, b in [(2.0, 0), (1.0, 2), (0.5, 4)])
    code = float_bits(scalar.smaller(scalar.smaller(low, middle), high))
    return (code & 7) | ((float_bits(value) >> 28) & 8)


def _e2m1_word(values: Floats) -> Int32:
    if target.is_blackwell():
        return scalar.pack_e2m1(values)
    return sum(_e2m1(value) << (4 * i) for i, value in enumerate(values))


def nvfp4(values: Floats, peak: Float32, global_scale: Float32) -> tuple[Int32, Int32]:
    """A word of codes, and the e4m3 scale of the block of 16 whose largest magnitude is `peak`."""
    (exact_scale,) = _quotients([global_scale * peak], Float32(_E2M1_MAX), _E4M3_MAX)
    scale_code = pack_e4m3(exact_scale, Float32(0.0))
    scale = scalar.unpack_e4m3(scale_code)
    codes = _e2m1_word(_quotients([value * global_scale for value in values], scale, _E2M1_MAX))
    return select(scale > 0.0, codes, 0), scale_code
