"""Loads the operands of `mma.sync` from shared memory, in any format. Mainloops see only fragments.

A lane gets four consecutive 8-bit weights from `ldmatrix`, where a 16-bit MMA would give it two pairs that
are eight apart. A dot product does not depend on the order of K, so they are used where they land, and the
input is loaded in the same order. Nothing is shuffled between lanes, or repacked in memory.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from cutlass import Int32

from cute_kernels.numerics.dequantize import weight_fragments, widen_word
from cute_kernels.primitives.memory import Vector, load_smem_words
from cute_kernels.primitives.mma import MMA_BYTES, ldmatrix_x4
from cute_kernels.specs.matmul import SLICE_BYTES, MatmulSpec


class LanePlace(NamedTuple):
    """Where a lane points in eight rows of the input."""

    row: Int32
    chunk: Int32  # of 16 bytes
    byte: Int32 | int  # within the chunk


def mma_dtype(spec: MatmulSpec) -> str:
    """Returns the type that the MMA takes. PTX's FP8 form is made of fp16 MMAs too, with more additions."""
    return "float16" if spec.input.element == "e4m3" else spec.input.element


def input_place(spec: MatmulSpec, lane: Int32) -> LanePlace:
    if spec.weight_only:
        return LanePlace(lane >> 2, (lane >> 1) & 1, 8 * (lane & 1))
    return LanePlace(lane & 7, lane >> 3, 0)


def a_fragments(spec: MatmulSpec, address_of: Callable[[int], Int32]) -> Iterator[Vector]:
    """Yields 16 rows of weights, for each MMA along one slice.

    `address_of(byte)` is where the lane points, that many bytes into the slice.
    """
    for byte in range(0, SLICE_BYTES, MMA_BYTES):
        yield from weight_fragments(spec.weights, mma_dtype(spec), ldmatrix_x4(address_of(byte)))


def b_words(spec: MatmulSpec, address_of: Callable[[int, int], Int32]) -> Iterator[Vector]:
    """Yields eight rows of the input as they are stored, for the same MMAs.

    `address_of(index, byte)` is the lane's `input_place`, that many bytes into the index-th of the
    `input_ratio` slices that span the same K.
    """
    if spec.weight_only:
        for index in range(spec.input_ratio):
            for byte in range(0, SLICE_BYTES, MMA_BYTES):
                yield load_smem_words(address_of(index, byte))
        return
    for byte in range(0, SLICE_BYTES, 2 * MMA_BYTES):
        words = ldmatrix_x4(address_of(0, byte))
        count = 2 if spec.input.element == mma_dtype(spec) else 1  # words that one MMA takes
        yield from (words[first : first + count] for first in range(0, len(words), count))


def b_fragment(spec: MatmulSpec, words: Vector) -> Vector:
    """Returns the B operand that one of the results of `b_words` makes."""
    if spec.input.element == mma_dtype(spec):
        return words
    return widen_word(spec.input.element, mma_dtype(spec), *words)
