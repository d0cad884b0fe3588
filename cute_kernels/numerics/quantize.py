"""FP8 and NVFP4 codes of a thread's eight values."""

from cutlass import Float32, Int32, cute

from cute_kernels.numerics.vectors import Floats, larger
from cute_kernels.primitives import scalar
from cute_kernels.primitives.scalar import float_bits, multiply_add, pack_e4m3, select

_E4M3_MAX, _E2M1_MAX = 448.0, 6.0
_SMALLEST_PEAK = 1e-10  # keeps the scale of a zero row, and its inverse, finite
_ROUNDER = 2.0**23  # a sum with it is rounded to an integer, which then lies in the low bits


def _quotients(values: Floats, divisor: Float32, limit: float) -> list[Float32]:
    """Rounded as by a true division, and saturating at the limit. The divisor is positive and normal.

    These are the steps of `div.rn`, with the inverse shared, and no branch for extreme exponents.
    """
    inverse = cute.arch.rcp_approx(divisor)
    inverse = multiply_add(multiply_add(-divisor, inverse, 1.0), inverse, inverse)

    def quotient(value: Float32) -> Float32:
        guess = value * inverse
        return multiply_add(-multiply_add(guess, divisor, -value), inverse, guess)

    return [quotient(scalar.limit_size(value, limit * divisor)) for value in values]


def fp8_scale(peak: Float32) -> Float32:
    return scalar.divide_exactly(larger(peak, Float32(_SMALLEST_PEAK)), _E4M3_MAX)


def fp8_words(values: Floats, scale: Float32) -> list[Int32]:
    scaled = _quotients(values, scale, _E4M3_MAX)
    pairs = [pack_e4m3(low, high) for low, high in zip(scaled[::2], scaled[1::2], strict=True)]
    return [pairs[0] | (pairs[1] << 16), pairs[2] | (pairs[3] << 16)]


def _e2m1(value: Float32) -> Int32:
    """Up to 6, the code of x is the least of 2x, x + 2 and x / 2 + 4, rounded to nearest even."""
    size = scalar.magnitude(value)
    low, middle, high = (multiply_add(size, a, _ROUNDER + b) for a, b in [(2.0, 0), (1.0, 2), (0.5, 4)])
    code = float_bits(scalar.smaller(scalar.smaller(low, middle), high))
    return (code & 7) | ((float_bits(value) >> 28) & 8)


def nvfp4(values: Floats, peak: Float32, global_scale: Float32) -> tuple[Int32, Int32]:
    """A word of codes, and the e4m3 scale of the block of 16 whose largest magnitude is `peak`."""
    (exact_scale,) = _quotients([global_scale * peak], Float32(_E2M1_MAX), _E4M3_MAX)
    scale_code = pack_e4m3(exact_scale, Float32(0.0))
    scale = scalar.unpack_e4m3(scale_code)
    codes = map(_e2m1, _quotients([value * global_scale for value in values], scale, _E2M1_MAX))
    return select(scale > 0.0, sum(code << (4 * i) for i, code in enumerate(codes)), 0), scale_code
