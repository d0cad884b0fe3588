"""Decodes words of eight 4-bit weights, with their scales, as they lie in a checkpoint.

In 16 bits, word j of the result holds weights j and j + 4, since one mask takes both. In e5m2 the order is
unchanged. Either way the input has to be in the order that this gives the MMA: see `interleave.py`.

MXFP8 has MXFP4's scales, and so its words of four weights are decoded here too.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from cutlass import Int32

from cute_kernels.numerics.dequantize import tiny_e4m3
from cute_kernels.primitives import scalar
from cute_kernels.primitives.memory import Vector
from cute_kernels.primitives.scalar import (
    broadcast_half,
    in_both_halves,
    mask_and_set,
    packed_operation,
    permute_bytes,
    shift_right_unsigned,
    word_constant,
)
from cute_kernels.specs.formats import FP8_SCALE_CODES, WeightFormat

_BIAS = 127  # of the exponents of ue8m0, bf16 and fp32
# In bf16, e2m1's bits give 2**-126 of its value. Its scale makes up for half of that, so that large
# scales stay finite and small products normal. Symmetric INT4 is left short by as much.
_BFLOAT16_BOOST = 63
_BFLOAT16_SUBNORMAL_SHIFT = 133  # the least bf16 is 2**-133
_E4M3_SHORTFALL = 120  # e4m3's bits give 2**-120 of its value
_SIGN = 0x8000
_E5M2_BIAS = 15
_E5M2_OFFSET = FP8_SCALE_CODES.start - 2  # a scale's code less this is the e5m2 exponent of its code 1.0
_INTEGER_BASE = {"bfloat16": 0x4300, "float16": 0x6400}  # 128 and 1024, whose last bit counts 1
_SYMMETRIC_ZERO_POINT = 8
_LOW_BYTES, _HIGH_BYTES = 0x4140, 0x4342  # selectors that widen two of a word's bytes to 16 bits


class Group(NamedTuple):
    """What decodes the weights that share a scale."""

    scale: Int32  # in both halves, in the type that is decoded to; or for e5m2, the ue8m0 code
    zero_point: Int32 | None = None  # in the low nibble
    high_scale: Int32 | None = None  # for a byte's high nibble, if it is decoded in place
    offset: Int32 | None = None  # what is then added


def _is_subnormal_int4(weights: WeightFormat, dtype: str) -> bool:
    return weights.element == "int4" and dtype == "bfloat16" and not weights.zero_points


def missing_factor(weights: WeightFormat, dtype: str) -> float:
    """Returns the power of two that weights lack once they are decoded for an input of this type."""
    if dtype == "float16" or not weights.by_group or weights.zero_points:
        return 1.0
    if weights.element == "e4m3":
        return 2.0 ** (_E4M3_SHORTFALL - _BFLOAT16_BOOST)
    return 2.0 ** (_BFLOAT16_BOOST if dtype == "bfloat16" else _E5M2_OFFSET + _E5M2_BIAS - _BIAS)


def _times_power_of_two(dtype: str, pair: Int32, exponent: int) -> Int32:
    bits = (exponent + _BIAS) << 7 if dtype == "bfloat16" else (exponent + _E5M2_BIAS) << 10
    return packed_operation("mul", dtype, pair, in_both_halves(bits))


def boosted(pair: Int32) -> Int32:
    """Returns two bf16 inputs times the power of two that a scale would have given their weights."""
    return _times_power_of_two("bfloat16", pair, _BFLOAT16_BOOST)


def _ue8m0_pairs(dtype: str, word: Int32) -> Iterator[Int32]:
    for selector in (_LOW_BYTES, _HIGH_BYTES):
        codes = permute_bytes(word, Int32(0), selector)
        if dtype == "bfloat16":
            yield codes * (1 << 7) + in_both_halves(_BFLOAT16_BOOST << 7)
        else:
            yield scalar.pack(dtype, *scalar.unpack("bfloat16", codes << 7))


def _e4m3_pair(dtype: str, word: Int32, lane: Int32) -> Int32:
    """Returns the lane's scales of two runs. The first two lanes of a quad have the first of each run's."""
    which = (lane >> 1) & 1
    if dtype == "float16":
        return scalar.e4m3_to_float16(permute_bytes(word, Int32(0), 0x20 + 0x11 * which))[0]
    tiny = permute_bytes(word, Int32(0), 0x4240 + 0x101 * which) * (1 << 4)  # 2**-120 of the scales
    return _times_power_of_two(dtype, _times_power_of_two(dtype, tiny, _E4M3_SHORTFALL), _BFLOAT16_BOOST)


def _scale_pairs(stored: str, dtype: str, word: Int32, lane: Int32) -> Iterable[Int32]:
    if stored == "ue8m0":
        return _ue8m0_pairs(dtype, word)
    if stored == "e4m3":
        return [_e4m3_pair(dtype, word, lane)]
    return [word if stored == dtype else scalar.pack(dtype, *scalar.unpack(stored, word))]


def _subnormal_terms(scales: Int32) -> dict[str, Int32]:
    """Returns the fields of a `Group` that `_subnormal_integers` needs. None of them is rounded."""
    exponent = _BFLOAT16_SUBNORMAL_SHIFT - _BFLOAT16_BOOST
    offset = _SIGN | (_BIAS + 3 - _BFLOAT16_BOOST) << 7  # minus the zero point, which is 2**3
    return {
        "scale": _times_power_of_two("bfloat16", scales, exponent),
        "high_scale": _times_power_of_two("bfloat16", scales, exponent - 4),
        "offset": packed_operation("mul", "bfloat16", scales, in_both_halves(offset)),
    }


def decode_groups(weights: WeightFormat, dtype: str, words: Iterable[Int32], lane: Int32) -> Iterator[Group]:
    """Yields the lane's groups, without zero points, from the words of a row's stored scales."""
    assert weights.scales is not None
    for word in words:
        if dtype == "e5m2":
            yield from (Group(permute_bytes(word, Int32(0), 0x4440 + byte)) for byte in range(4))
            continue
        for pair in _scale_pairs(weights.scales.dtype, dtype, word, lane):
            terms = _subnormal_terms(pair) if _is_subnormal_int4(weights, dtype) else {"scale": pair}
            for half in range(2):
                yield Group(**{name: broadcast_half(term, half) for name, term in terms.items()})


def _subnormal_integers(word: Int32, group: Group) -> Iterator[Int32]:
    """Reads each code where it lies in its byte, since the first 256 bf16 values are evenly spaced.

    One FMA then scales and centres it, with one rounding. No other zero point times a scale is exact.
    """
    for nibbles in (word, word >> 8):
        for mask, scale in [(0x0F, group.scale), (0xF0, group.high_scale)]:
            yield scalar.packed_fma("bfloat16", nibbles & in_both_halves(mask), scale, group.offset)


def _integers(dtype: str, word: Int32, zero_point: Int32 | None) -> Iterator[Int32]:
    """Puts each code in the last bits of a large number, and subtracts the same with the zero point."""
    nibbles, base = in_both_halves(0xF), in_both_halves(_INTEGER_BASE[dtype])
    if zero_point is None:
        offset = in_both_halves(_INTEGER_BASE[dtype] + _SYMMETRIC_ZERO_POINT)
    else:
        offset = broadcast_half(mask_and_set(zero_point, nibbles, base), 0)
    for j in range(4):
        yield packed_operation("sub", dtype, mask_and_set(word >> 4 * j, nibbles, base), offset)


def e2m1_to_bfloat16(word: Int32) -> Iterator[Int32]:
    """Moves the signs of a byte's two codes six bits away from their magnitudes, as bf16 has them."""
    for signs, magnitudes in [(word << 8, word << 2), (word, word >> 6)]:
        both = scalar.select_bits(in_both_halves(0x8800), signs, magnitudes)
        yield from (code & in_both_halves(0x81C0) for code in (both << 4, both))


def _e2m1_to_float16(word: Int32) -> Iterator[Int32]:
    """Moves each code's bits to their places in an fp16, and corrects the exponent's bias by multiplying."""

    def moved(bits: int) -> Int32:
        return word << bits if bits >= 0 else word >> -bits

    for j in range(4):
        magnitudes = moved(9 - 4 * j) & in_both_halves(0x0E00)
        tiny = mask_and_set(moved(12 - 4 * j), in_both_halves(_SIGN), magnitudes)
        yield _times_power_of_two("float16", tiny, 14)


def _e2m1_to_e5m2(word: Int32, scale: Int32) -> Vector:
    """Looks up each magnitude in a table of its eight scaled values, and then adds the signs."""
    exponent_step = 0x04040404  # in each byte
    # With 1.0 at exponent 0, the bytes are 0, 0.5, 1 and 1.5, and then 2, 3, 4 and 6.
    low, high = (
        scale * step + word_constant(unscaled - _E5M2_OFFSET * step)
        for step, unscaled in [(exponent_step & ~0xFF, 0x02000000 - 0x0400), (exponent_step, 0x0A080604)]
    )
    magnitudes, even_on_top = word & 0x77777777, word * (1 << 4)
    return [
        mask_and_set(
            permute_bytes(even_on_top, word, sign_bytes),
            in_both_halves(0x8080),
            permute_bytes(low, high, codes),
        )
        for sign_bytes, codes in [(0x5140, magnitudes), (0x7362, shift_right_unsigned(magnitudes, 16))]
    ]


def decode_word(weights: WeightFormat, dtype: str, word: Int32, group: Group) -> Vector:
    """Returns a word's scaled weights, in words of a 16-bit type or of "e5m2"."""
    if dtype == "e5m2":
        return _e2m1_to_e5m2(word, group.scale)
    if _is_subnormal_int4(weights, dtype):
        return list(_subnormal_integers(word, group))
    pairs: Iterable[Int32]
    if weights.element == "e4m3":
        pairs = tiny_e4m3(word) if dtype == "bfloat16" else scalar.e4m3_to_float16(word)
    elif weights.element == "int4":
        pairs = _integers(dtype, word, group.zero_point)
    else:
        pairs = e2m1_to_bfloat16(word) if dtype == "bfloat16" else _e2m1_to_float16(word)
    return [packed_operation("mul", dtype, pair, group.scale) for pair in pairs]
