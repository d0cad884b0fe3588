"""Converts 8-bit codes to the 16-bit operands of an MMA. Every conversion is exact."""

from collections.abc import Callable

from cutlass import Int32

from cute_kernels.primitives.memory import Vector
from cute_kernels.primitives.scalar import e4m3_to_float16, in_both_halves, packed_operation, permute_bytes


def tiny_e4m3(codes: Int32) -> Vector:
    """Moves each code's bits to their places in a bf16, which then has 2**-120 of its value.

    Hopper has no instruction for this. The two NaN codes become plus and minus 480.
    """
    sign_extended = [permute_bytes(codes, Int32(0), selector) for selector in (0x9180, 0xB3A2)]
    return [(pair << 4) & in_both_halves(0x87F0) for pair in sign_extended]


def _e4m3_to_bfloat16(codes: Int32) -> Vector:
    two_to_the_120 = in_both_halves(0x7B80)
    return [packed_operation("mul", "bfloat16", pair, two_to_the_120) for pair in tiny_e4m3(codes)]


def _int8_to_float16(codes: Int32) -> Vector:
    """Makes each code, plus 128, the low byte of 1024.0, and subtracts 1152."""
    unsigned, high_byte_of_1024 = codes ^ in_both_halves(0x8080), Int32(0x64)
    pairs = [permute_bytes(unsigned, high_byte_of_1024, selector) for selector in (0x4140, 0x4342)]
    return [packed_operation("sub", "float16", pair, in_both_halves(0x6480)) for pair in pairs]


def _int8_to_bfloat16(codes: Int32) -> Vector:
    """Puts a code's low seven bits in the mantissa of 128.0, and subtracts 128, or 256 if it is negative."""
    pairs, bits_of_128 = (
        [permute_bytes(codes, Int32(0), selector) for selector in (0x4140, 0x4342)],
        in_both_halves(0x4300),
    )
    return [
        packed_operation(
            "sub",
            "bfloat16",
            pair & in_both_halves(0x7F) | bits_of_128,
            pair & in_both_halves(0x80) | bits_of_128,
        )
        for pair in pairs
    ]


def _e5m2_to_float16(codes: Int32) -> Vector:
    """Makes each code the high byte of an fp16."""
    return [permute_bytes(codes, Int32(0), selector) for selector in (0x1404, 0x3424)]


_CONVERSIONS: dict[tuple[str, str], Callable[[Int32], Vector]] = {
    ("e4m3", "float16"): e4m3_to_float16,
    ("e4m3", "bfloat16"): _e4m3_to_bfloat16,
    ("e5m2", "float16"): _e5m2_to_float16,
    ("int8", "float16"): _int8_to_float16,
    ("int8", "bfloat16"): _int8_to_bfloat16,
}


def widen_word(element: str, dtype: str, codes: Int32) -> Vector:
    """Returns four codes as two words: the first two values, and then the last two."""
    return _CONVERSIONS[element, dtype](codes)


def widen_fragments(element: str, dtype: str, words: Vector) -> list[Vector]:
    """Returns the A operands of MMAs of `dtype`, from words of codes that alternate between two rows."""
    if element == dtype:
        return [words]
    fragments: list[Vector] = []
    for upper_row, lower_row in zip(words[::2], words[1::2], strict=True):
        upper, lower = (widen_word(element, dtype, word) for word in (upper_row, lower_row))
        fragments.append([upper[0], lower[0], upper[1], lower[1]])
    return fragments
