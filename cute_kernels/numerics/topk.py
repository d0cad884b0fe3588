"""Top-k across a warp. Candidate `32 * i + lane` is the lane's i-th key.

Keys are integers that order as their floats do, because a warp reduces integers in one instruction.
"""

import functools
import math
from collections.abc import Sequence

import cutlass
from cutlass import Float32, Int32, cute

from cute_kernels.primitives.scalar import bits_float, float_bits, select
from cute_kernels.primitives.warp import count_lanes, reduce_int

EXCLUDED = -(2**31)  # below the key of every float


def _flip_negative(bits: Int32) -> Int32:
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


def to_key(value: Float32) -> Int32:
    """Returns a float's key. NaN ranks as -inf, and -0.0 as 0.0."""
    return _flip_negative(float_bits(cute.arch.fmax(value, -math.inf) + 0.0))


def from_key(key: Int32) -> Float32:
    return bits_float(_flip_negative(key))


def largest(keys: Sequence[Int32]) -> Int32:
    return reduce_int("max", functools.reduce(cutlass.max, keys))


def sum_of_best_two(keys: Sequence[Int32]) -> Float32:
    best, second = Int32(EXCLUDED), Int32(EXCLUDED)
    for key in keys:
        best, second = cutlass.max(best, key), cutlass.max(second, cutlass.min(best, key))
    top = largest([best])
    runner_up = largest([select(best == top, second, best)])
    return from_key(top) + from_key(select(count_lanes(best == top) > 1, top, runner_up))


@cute.jit
def top_k(candidates: Sequence[Int32], k: int) -> Int32:
    """Returns, in each lane j below k, the index of the j-th largest key. Ties go to the lowest index."""
    lane = cute.arch.lane_idx()
    keys = list(candidates)
    chosen = Int32(0)
    for choice in range(k):
        top = largest(keys)
        index = Int32(2**30)
        for i in cutlass.range_constexpr(len(keys) - 1, -1, -1):
            index = select(keys[i] == top, 32 * i + lane, index)
        index = reduce_int("min", index)
        for i in cutlass.range_constexpr(len(keys)):
            keys[i] = select(index != 32 * i + lane, keys[i], EXCLUDED)
        chosen = select(lane == choice, index, chosen)
    return chosen
