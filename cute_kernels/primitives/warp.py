"""Operations in which all 32 lanes of a warp take part."""

import operator
from collections.abc import Callable

from cutlass import Boolean, Float32, Int32, cute

from cute_kernels.primitives.ptx import ptx
from cute_kernels.primitives.scalar import select


def warp_index() -> Int32:
    """Returns the warp's place in its block, which the compiler then knows to be the same in every lane."""
    return cute.arch.make_warp_uniform(cute.arch.thread_idx()[0] >> 5)


def keep_in_register(value: Int32) -> Int32:
    """Returns the same value, which the assembler keeps in a register since it cannot derive it again."""
    return cute.arch.shuffle_sync(value, cute.arch.lane_idx())


def named_barrier(threads: int) -> None:
    """Waits for so many threads, whose warps may call this in different branches."""
    ptx(f"barrier.sync 1, {threads};")


def count_lanes(condition: Boolean) -> Int32:
    return cute.arch.popc(cute.arch.vote_ballot_sync(condition))


def match_any(value: Int32) -> Int32:
    return ptx("match.any.sync.b32 out0, in0, 0xffffffff;", value, returns=(Int32,))


def reduce_int(operation: str, value: Int32) -> Int32:
    """Returns the "min", "max" or "add" of all lanes' values."""
    return ptx(f"redux.sync.{operation}.s32 out0, in0, 0xffffffff;", value, returns=(Int32,))


def reduce_float(combine: Callable[[Float32, Float32], Float32], value: Float32, lanes: int = 32) -> Float32:
    """Combines the values of each aligned run of `lanes` lanes, and returns the result to all of them."""
    for distance in (16, 8, 4, 2, 1):
        if distance < lanes:
            value = combine(value, cute.arch.shuffle_sync_bfly(value, distance))
    return value


def sum_float(value: Float32, lanes: int = 32) -> Float32:
    return reduce_float(operator.add, value, lanes)


def exclusive_prefix_sum(value: Int32) -> Int32:
    lane, total = cute.arch.lane_idx(), value
    for distance in (1, 2, 4, 8, 16):
        lower = cute.arch.shuffle_sync(total, lane - distance)
        total += select(lane >= distance, lower, 0)
    return total - value
