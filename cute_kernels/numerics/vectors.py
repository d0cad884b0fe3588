"""Eight values of a row: as four 16-bit pairs in memory, and as fp32 in registers."""

import functools
from collections.abc import Iterable, Sequence

from cutlass import Float32, Int32, cute

from cute_kernels.primitives.memory import Vector
from cute_kernels.primitives.scalar import fabs, pack, packed_max_magnitude, unpack

Floats = Sequence[Float32]


def widen(dtype: str, words: Vector) -> list[Float32]:
    return [value for word in words for value in unpack(dtype, word)]


def narrow(dtype: str, values: Floats) -> list[Int32]:
    return [pack(dtype, low, high) for low, high in zip(values[::2], values[1::2], strict=True)]


def add(first: Floats, second: Floats) -> list[Float32]:
    return [a + b for a, b in zip(first, second, strict=True)]


def sum_in_order(dtype: str, vectors: Iterable[Vector]) -> list[Int32]:
    """Sums packed 16-bit vectors in fp32, and rounds the result once."""
    return narrow(dtype, functools.reduce(add, [widen(dtype, words) for words in vectors]))


def max_or_nan(a: Float32, b: Float32) -> Float32:
    """Returns the larger value. NaN wins, so that a bad value shows in its scale."""
    return cute.arch.fmax(a, b, nan=True)


def amax(values: Floats) -> Float32:
    return functools.reduce(max_or_nan, map(fabs, values))


def packed_amax(dtype: str, words: Vector) -> Float32:
    """Returns the largest magnitude among pairs of 16-bit values."""
    return amax(unpack(dtype, functools.reduce(functools.partial(packed_max_magnitude, dtype), words)))
