"""Multiplies MXFP4 weights by one token, and scales the sums in place of the weights.

One token leaves seven of an MMA's eight columns free, and a slice has eight runs. So column r holds the
input of run r, one load serves the whole slice, and each run's product is read from its own column. A lane
of a quad has two columns, and scales only those two runs. That saves a quarter of the instructions.
"""

from collections.abc import Iterator

from cutlass import Float32, Int32

from cute_kernels.decode.context import Context
from cute_kernels.matmul.fragments import GroupPlace, StoredStrip, half_pairs, paired_fragments
from cute_kernels.matmul.groups import StoredGroups, first_scale
from cute_kernels.numerics.four_bit import boosted, e2m1_to_bfloat16
from cute_kernels.primitives.memory import load_smem_byte
from cute_kernels.primitives.mma import ldmatrix_x4, mma_sync, zero_acc
from cute_kernels.primitives.scalar import FP32_MANTISSA_BITS, bits_float, fma_if
from cute_kernels.specs.formats import RUN

_LANE_RUNS = 2


def input_byte(ctx: Context) -> Int32:
    """Returns where the lane points in the input that spans a slice."""
    return 2 * RUN * (ctx.lane & 7) + 16 * (ctx.lane >> 3)


def own_scales(ctx: Context, groups: GroupPlace) -> list[StoredGroups]:
    """Returns the codes of the lane's scales in each half. Each is loaded only when it is iterated over."""

    def codes(half: int) -> Iterator[Int32]:
        first = first_scale(ctx, *groups, half) + _LANE_RUNS * (ctx.lane & 3)
        yield from (load_smem_byte(first + i) for i in range(_LANE_RUNS))

    return [StoredGroups(codes(half), []) for half in range(2)]


def add_slice(ctx: Context, strip: StoredStrip, total: list[Float32], tokens: Int32) -> list[Float32]:
    """Returns the total of each half, with the lane's runs of one slice added."""
    total, inputs = list(total), [boosted(word) for word in ldmatrix_x4(tokens)]
    scales = [[bits_float(code << FP32_MANTISSA_BITS) for code in half.scales] for half in strip.halves]
    for run, words in enumerate(half_pairs(strip)):
        acc = zero_acc("bfloat16")
        for i, a in enumerate(paired_fragments([list(e2m1_to_bfloat16(word)) for word in words])):
            acc = mma_sync("bfloat16", a, inputs[2 * i : 2 * i + 2], acc)
        owner, column = divmod(run, _LANE_RUNS)
        for half, own in enumerate(scales):
            total[half] = fma_if(ctx.lane & 3 == owner, acc[2 * half + column], own[column], total[half])
    return total
