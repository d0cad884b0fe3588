"""Loads the operands of MMAs from shared memory to registers, in any format. Mainloops see only fragments.

A lane gets four consecutive 8-bit weights from `ldmatrix`, where a 16-bit MMA would give it two pairs that
are eight apart. A dot product does not depend on the order of K, so they are used where they land, and
`mma.sync` loads the input in the same order. The input of 4-bit weights arrives in theirs. Nothing is
shuffled between lanes, or repacked in memory.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, pairwise
from typing import NamedTuple

from cutlass import Int32, cute

from cute_kernels.matmul.context import Matmul
from cute_kernels.matmul.groups import StoredGroups, load_groups, word_groups
from cute_kernels.numerics.dequantize import widen_fragments, widen_word
from cute_kernels.numerics.four_bit import decode_word
from cute_kernels.primitives.memory import Vector, load_smem_word, load_smem_words
from cute_kernels.primitives.mma import MMA_BYTES, ldmatrix_x4
from cute_kernels.primitives.scalar import permute_bytes
from cute_kernels.specs.base import VECTOR
from cute_kernels.specs.matmul import SLICE_BYTES, MatmulSpec


class LanePlace(NamedTuple):
    """Where a lane points in eight rows of the input."""

    row: Int32
    chunk: Int32  # of 16 bytes
    byte: Int32 | int  # within the chunk


class GroupPlace(NamedTuple):
    """Where a strip has its group scales."""

    address: Int32
    slice_: Int32  # along K


class StoredStrip(NamedTuple):
    """A lane's part of one slice of 16 weight rows, as it is stored."""

    loads: Iterable[Vector]  # whose words alternate between the two halves
    halves: list[StoredGroups]  # if the weights have group scales


def mma_dtype(spec: MatmulSpec) -> str:
    """Returns the type that `mma.sync` takes. Its FP8 form is made of fp16 MMAs, with more additions."""
    return "float16" if spec.input.element == "e4m3" else spec.input.element


def decoded_dtype(spec: MatmulSpec) -> str:
    """Returns the type that weights with group scales are decoded to. e5m2 has room for the scales."""
    return "e5m2" if spec.input.element == "e4m3" else spec.input.element


def weight_byte(spec: MatmulSpec, lane: Int32) -> Int32:
    """Returns where a lane points, for `ldmatrix`, in a swizzled strip."""
    swizzle = lane & 7 if spec.slice_bytes == SLICE_BYTES else (lane >> 1) & 3
    return (lane & 15) * spec.slice_bytes + 16 * ((lane >> 4) ^ swizzle)


def input_place(spec: MatmulSpec, lane: Int32) -> LanePlace:
    if spec.reorders_input:
        return LanePlace(lane >> 2, (lane >> 1) & 1, 8 * (lane & 1))
    return LanePlace(lane & 7, lane >> 3, 0)


def _halves(ctx: Matmul, groups: GroupPlace) -> list[StoredGroups]:
    return [load_groups(ctx, *groups, half) for half in range(2)] if ctx.spec.weights.by_group else []


def load_strip(ctx: Matmul, address_of: Callable[[int], Int32], groups: GroupPlace) -> StoredStrip:
    """Returns one slice of a strip. Each word is loaded only when it is iterated over.

    `address_of(byte)` is the lane's `weight_byte`, that many bytes into the slice.
    """
    loads = (ldmatrix_x4(address_of(k)) for k in range(0, ctx.spec.slice_bytes, MMA_BYTES))
    return StoredStrip(loads, _halves(ctx, groups))


def in_registers(strip: StoredStrip) -> StoredStrip:
    """Makes all of a strip's loads now, so that its shared memory can be overwritten."""
    return StoredStrip(list(strip.loads), [StoredGroups(*map(list, half)) for half in strip.halves])


def half_pairs(strip: StoredStrip) -> Iterator[Vector]:
    """Yields, for every 16 bytes of the rows, the lane's word in each half. In 4 bits, those are a run."""
    for words in strip.loads:
        yield from (words[first : first + 2] for first in range(0, len(words), 2))


def paired_fragments(halves: list[Vector]) -> Iterator[Vector]:
    """Yields the A operands of one of `half_pairs`, from what its words are decoded to."""
    upper, lower = halves
    yield from ([upper[j], lower[j], upper[j + 1], lower[j + 1]] for j in range(0, len(upper), 2))


def _decoded(ctx: Matmul, strip: StoredStrip) -> Iterator[Vector]:
    dtype, weights = decoded_dtype(ctx.spec), ctx.spec.weights
    halves = [word_groups(ctx, dtype, half) for half in strip.halves]
    for words in half_pairs(strip):
        pairs = zip(words, halves, strict=True)
        yield from paired_fragments(
            [decode_word(weights, dtype, word, next(groups)) for word, groups in pairs]
        )


def strip_fragments(ctx: Matmul, dtype: str, strip: StoredStrip) -> Iterator[Vector]:
    """Yields a strip's A operand for each MMA of `dtype` along its slice."""
    spec = ctx.spec
    element = decoded_dtype(spec) if spec.weights.by_group else spec.weights.element
    for words in _decoded(ctx, strip) if spec.weights.by_group else strip.loads:
        yield from widen_fragments(element, dtype, words)


def a_fragments(
    ctx: Matmul, dtype: str, address_of: Callable[[int], Int32], groups: GroupPlace, ahead: bool = False
) -> Iterator[Vector]:
    """Yields the fragments of `load_strip`.

    With `ahead`, each load is made one early: the assembler moves none across a WGMMA's fence or wait.
    """
    strip = load_strip(ctx, address_of, groups)
    if ahead:
        strip = strip._replace(loads=(words for words, _ in pairwise(chain(strip.loads, [[]]))))
    return strip_fragments(ctx, dtype, strip)


def _loads_in_order(strip: Int32) -> Iterator[Vector]:
    """Yields, for every 16 bytes, the 8-bit codes that a 16-bit MMA expects of the lane in each half."""
    lane = cute.arch.lane_idx()
    own = (lane >> 2) * (SLICE_BYTES + 16) + 2 * (lane & 2)  # with the swizzle of the row's first chunk
    own_halves = 0x5410 + 0x2222 * (lane & 1)
    for byte in range(0, SLICE_BYTES, 16):
        rows = [strip + (own ^ byte) + half * VECTOR * SLICE_BYTES for half in range(2)]
        yield [permute_bytes(load_smem_word(row), load_smem_word(row + 8), own_halves) for row in rows]


def a_fragments_in_order(ctx: Matmul, strip: Int32, groups: GroupPlace) -> Iterator[Vector]:
    """Yields the same for 8-bit weights in the order of K, since WGMMA cannot reorder the input."""
    return strip_fragments(
        ctx, ctx.spec.input.element, StoredStrip(_loads_in_order(strip), _halves(ctx, groups))
    )


def b_words(spec: MatmulSpec, address_of: Callable[[int, int], Int32]) -> Iterator[Vector]:
    """Yields eight rows of the input as they are stored, for the MMAs of `a_fragments`.

    `address_of(index, byte)` is the lane's `input_place`, that many bytes into the index-th of the
    slices that span the same K.
    """
    for index in range(spec.slice_bytes * spec.input_ratio // SLICE_BYTES):
        if spec.reorders_input:
            yield from (load_smem_words(address_of(index, byte)) for byte in range(0, SLICE_BYTES, MMA_BYTES))
            continue
        for byte in range(0, SLICE_BYTES, 2 * MMA_BYTES):
            words = ldmatrix_x4(address_of(index, byte))
            count = 2 if spec.input.element == mma_dtype(spec) else 1  # words that one MMA takes
            yield from (words[first : first + count] for first in range(0, len(words), count))


def b_fragment(spec: MatmulSpec, words: Vector) -> Vector:
    """Returns the B operand that one of the results of `b_words` makes."""
    if spec.input.element == mma_dtype(spec):
        return words
    return widen_word(spec.input.element, mma_dtype(spec), *words)
