"""Eight values of a row: as four 16-bit pairs in memory, and as fp32 in registers."""

import functools
from collections.abc import Iterable, Sequence

from cutlass import Float32, Int32, cute

from cute_kernels.primitives.memory import Vector
from cute_kernels.primitives.scalar import larger_sizes, magnitude, pack, unpack

Floats = Sequence[Float32]


def widen(dtype: str, words: Vector) -> list[Float32]:
    return [value for word in words for value in unpack(dtype, word)]


def narrow(dtype: str, values: Floats) -> list[Int32]:
    return [pack(dtype, low, high) for low, high in zip(values[::2], values[1::2], strict=True)]


def add(first: Floats, second: Floats) -> list[Float32]:
    return [a + b for a, b in zip(first, second, strict=True)]


def sum_in_order(dtype: str, vectors: Iterable[Vector]) -> list[Int32]:
    """Summed in fp32, and rounded once."""
    return narrow(dtype, functools.reduce(add, [widen(dtype, words) for words in vectors]))


def larger(a: Float32, b: Float32) -> Float32:
    """NaN wins, so that a bad value shows in its scale."""
    return cute.arch.fmax(a, b, nan=True)


def largest_magnitude(values: Floats) -> Float32:
    return functools.reduce(larger, map(magnitude, values))


def largest_packed(dtype: str, words: Vector) -> Float32:
    """The largest magnitude among 16-bit pairs."""
    return largest_magnitude(unpack(dtype, functools.reduce(functools.partial(larger_sizes, dtype), words)))
