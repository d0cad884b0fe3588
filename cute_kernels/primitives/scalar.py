"""Single instructions on scalars."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Uint32, cute

from cute_kernels.primitives.ptx import ptx

FP32_MANTISSA_BITS = 23
_SUFFIX = {"bfloat16": "bf16", "float16": "f16"}


def select(condition: Boolean, yes: Any, no: Any) -> Any:
    """Chooses without a branch. The result has the type of `yes`."""
    return type(yes)(cutlass.select_(condition, yes, type(yes)(no)))


def divide(value: Any, divisor: Any) -> tuple[Int32, Int32]:
    """Returns the quotient and remainder of non-negative integers, without Python's costly sign rules."""
    quotient = Int32(Uint32(value) // Uint32(divisor))
    return quotient, value - quotient * divisor


def divide_up(value: Any, divisor: Any) -> Int32:
    return divide(value + (divisor - 1), divisor)[0]


class Divisor(NamedTuple):
    """Divides in three instructions, exactly for dividends below both 2**19 and 2**30 / value."""

    value: Int32
    inverse: Int32  # 2**31 over the value, and a little more

    def divide(self, value: Int32) -> tuple[Int32, Int32]:
        quotient = ptx("mul.hi.u32 out0, in0, in1;", 2 * value, self.inverse, returns=(Int32,))
        return quotient, value - quotient * self.value


def divisor(value: Int32) -> Divisor:
    inverse = fma(cute.arch.rcp_approx(Float32(value)), 2.0**31 + 2.0**10, 1.0)
    return Divisor(value, ptx("cvt.rzi.u32.f32 out0, in0;", inverse, returns=(Int32,)))


def pack(dtype: str, low: Float32, high: Float32) -> Int32:
    """Rounds two values to a 16-bit type, into one word."""
    return ptx(f"cvt.rn.{_SUFFIX[dtype]}x2.f32 out0, in1, in0;", low, high, returns=(Int32,))


def unpack(dtype: str, word: Int32) -> Sequence[Float32]:
    if dtype == "bfloat16":  # `cvt` would take three instructions
        return bits_float(word << 16), bits_float(word & -(2**16))
    return ptx(
        "{ .reg .b16 low, high; mov.b32 {low, high}, in0; cvt.f32.f16 out0, low; cvt.f32.f16 out1, high; }",
        word, returns=(Float32, Float32),
    )  # fmt: skip


def float_bits(value: Float32) -> Int32:
    return ptx("mov.b32 out0, in0;", value, returns=(Int32,))


def bits_float(bits: Int32) -> Float32:
    return ptx("mov.b32 out0, in0;", bits, returns=(Float32,))


def pack_e4m3(low: Float32, high: Float32) -> Int32:
    """Rounds two values to FP8, saturating, into the low half of a word."""
    return ptx(
        "{ .reg .b16 pair; cvt.rn.satfinite.e4m3x2.f32 pair, in1, in0; cvt.u32.u16 out0, pair; }",
        low, high, returns=(Int32,),
    )  # fmt: skip


def pack_e2m1(values: Sequence[Float32]) -> Int32:
    """Rounds eight values to FP4, saturating. The first takes the lowest bits. It needs Blackwell."""
    pairs = "".join(f"cvt.rn.satfinite.e2m1x2.f32 b{i}, in{2 * i + 1}, in{2 * i};" for i in range(4))
    code = f"{{ .reg .b8 b0, b1, b2, b3; {pairs} mov.b32 out0, {{b0, b1, b2, b3}}; }}"
    return ptx(code, *values, returns=(Int32,))


def unpack_e4m3(code: Int32) -> Float32:
    """Returns the value of the FP8 code in a word's lowest byte."""
    halves = ptx(
        "{ .reg .b16 pair; cvt.u16.u32 pair, in0; cvt.rn.f16x2.e4m3x2 out0, pair; }", code, returns=(Int32,)
    )
    return unpack("float16", halves)[0]


def fma(a: Float32, b: Float32 | float, c: Float32 | float) -> Float32:
    """Returns a * b + c, rounded once. It is inline PTX, as the DSL's own `fma` makes an FP8 GEMM spill."""
    return ptx("fma.rn.f32 out0, in0, in1, in2;", a, Float32(b), Float32(c), returns=(Float32,))


def fma_if(wanted: Boolean, a: Float32, b: Float32, c: Float32) -> Float32:
    """Returns a * b + c if that is `wanted`, and else c."""
    code = "{ .reg .pred p; setp.ne.b32 p, in3, 0; mov.b32 out0, in2; @p fma.rn.f32 out0, in0, in1, out0; }"
    return ptx(code, a, b, c, Int32(wanted), returns=(Float32,))


def clamp_magnitude(value: Float32, limit: Float32) -> Float32:
    """Clamps a value to plus or minus a positive limit. NaN stays NaN."""
    return ptx("min.NaN.xorsign.abs.f32 out0, in0, in1;", value, limit, returns=(Float32,))


def packed_max_magnitude(dtype: str, a: Int32, b: Int32) -> Int32:
    """Returns, in each half of two packed words, the larger magnitude with any sign. NaN wins."""
    return ptx(f"max.NaN.xorsign.abs.{_SUFFIX[dtype]}x2 out0, in0, in1;", a, b, returns=(Int32,))


def fabs(value: Float32) -> Float32:
    return ptx("abs.f32 out0, in0;", value, returns=(Float32,))


def fmin(a: Float32, b: Float32) -> Float32:
    return ptx("min.f32 out0, in0, in1;", a, b, returns=(Float32,))


def permute_bytes(low: Int32, high: Int32, selector: Int32 | int) -> Int32:
    """Returns the bytes that the selector's four nibbles pick from the two words. Adding 8 picks the sign."""
    return ptx("prmt.b32 out0, in0, in1, in2;", low, high, Int32(selector), returns=(Int32,))


def select_bits(mask: Int32, a: Int32, b: Int32) -> Int32:
    """Returns the bits of `a` where the mask is set, and those of `b` elsewhere."""
    return ptx("lop3.b32 out0, in0, in1, in2, 0xE4;", a, b, mask, returns=(Int32,))


def mask_and_set(word: Int32, mask: Int32, bits: Int32) -> Int32:
    """Returns `word & mask | bits` in one instruction. Given two constants, the compiler would take two."""
    return ptx("lop3.b32 out0, in0, in1, in2, 0xEA;", word, mask, bits, returns=(Int32,))


def funnel_shift_right(low: Int32, high: Int32, bits: Int32) -> Int32:
    """Returns the word that starts so many bits, modulo 32, into the two."""
    return ptx("shf.r.wrap.b32 out0, in0, in1, in2;", low, high, bits, returns=(Int32,))


def shift_right_unsigned(word: Int32, bits: Int32 | int) -> Int32:
    return Int32(Uint32(word) >> Uint32(bits))


def word_constant(bits: int) -> Int32:
    """Returns the word with the low 32 of these bits."""
    return Int32((bits + 2**31) % 2**32 - 2**31)


def in_both_halves(half: int) -> Int32:
    """Returns a word that has these 16 bits in both of its halves."""
    return word_constant(half * 0x10001)


def broadcast_half(word: Int32, half: int) -> Int32:
    """Returns a word with one of this word's halves in both. Packed arithmetic does that at no cost."""
    code = f"{{ .reg .b16 h0, h1; mov.b32 {{h0, h1}}, in0; mov.b32 out0, {{h{half}, h{half}}}; }}"
    return ptx(code, word, returns=(Int32,))


def packed_operation(operation: str, dtype: str, a: Int32, b: Int32) -> Int32:
    """Applies "mul" or "sub" to both 16-bit halves of two words."""
    code = f"{{ .reg .b32 b; mov.b32 b, in1; {operation}.rn.{_SUFFIX[dtype]}x2 out0, in0, b; }}"
    return ptx(code, a, b, returns=(Int32,))  # by way of a register, since `b` may be a constant


def packed_fma(dtype: str, a: Int32, b: Int32, c: Int32) -> Int32:
    return ptx(f"fma.rn.{_SUFFIX[dtype]}x2 out0, in0, in1, in2;", a, b, c, returns=(Int32,))


def e4m3_to_float16(codes: Int32) -> Sequence[Int32]:
    """Returns four FP8 codes as two pairs of fp16."""
    return ptx(
        "{ .reg .b16 low, high; mov.b32 {low, high}, in0;"
        "cvt.rn.f16x2.e4m3x2 out0, low; cvt.rn.f16x2.e4m3x2 out1, high; }",
        codes, returns=(Int32, Int32),
    )  # fmt: skip
