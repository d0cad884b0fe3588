"""Single instructions on scalars."""

from collections.abc import Sequence
from typing import Any

import cutlass
from cutlass import Boolean, Float32, Int32, Uint32

from cute_kernels.primitives.ptx import ptx

_SUFFIX = {"bfloat16": "bf16", "float16": "f16"}


def select(condition: Boolean, yes: Any, no: Any) -> Any:
    """A branch-free choice, with the type of `yes`."""
    return type(yes)(cutlass.select_(condition, yes, type(yes)(no)))


def divide(value: Any, divisor: Any) -> tuple[Int32, Int32]:
    """Quotient and remainder of non-negative integers, without the cost of Python's sign rules."""
    quotient = Int32(Uint32(value) // Uint32(divisor))
    return quotient, value - quotient * divisor


def divide_up(value: Any, divisor: Any) -> Int32:
    return divide(value + (divisor - 1), divisor)[0]


def pack(dtype: str, low: Float32, high: Float32) -> Int32:
    """Rounds two values to a 16-bit type, into one word."""
    return ptx(f"cvt.rn.{_SUFFIX[dtype]}x2.f32 out0, in1, in0;", low, high, returns=(Int32,))


def unpack(dtype: str, word: Int32) -> Sequence[Float32]:
    convert = f"cvt.f32.{_SUFFIX[dtype]}"
    return ptx(
        f"{{ .reg .b16 low, high; mov.b32 {{low, high}}, in0; {convert} out0, low; {convert} out1, high; }}",
        word, returns=(Float32, Float32),
    )  # fmt: skip


def float_bits(value: Float32) -> Int32:
    return ptx("mov.b32 out0, in0;", value, returns=(Int32,))


def bits_float(bits: Int32) -> Float32:
    return ptx("mov.b32 out0, in0;", bits, returns=(Float32,))
