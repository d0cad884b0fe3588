"""Replaces `primitives.tmem` in this compiler process. Operands are found from the descriptors' bits alone.

A lane or a column that the hardware would refuse is a trap. Products are not asynchronous here.
"""

import cutlass
from cutlass import Float32, Int32, Int64, cute

from cute_kernels.gemm import kernel
from cute_kernels.gemm.context import Context
from cute_kernels.numerics.vectors import widen
from cute_kernels.primitives import memory, scalar, tma, tmem
from cute_kernels.primitives.pipeline import warp_arrive
from cute_kernels.primitives.ptx import ptx
from tests.gpu.emulated import BLOCK_BYTES

grouped_gemm = kernel.grouped_gemm
TRACED = {}


class SpyingContext(Context):
    def __init__(self, spec, params):
        super().__init__(spec, params)
        TRACED["memory"] = params.matmul.smoothing.base


def expect(condition):
    ptx("{ .reg .pred p; setp.eq.b32 p, in0, 0; @p trap; }", Int32(condition))


def cell(address, lane, column):
    lane, column = (address >> 16) + lane, (address & 0xFFFF) + column
    expect((lane < 128) & (column < 512))
    return TRACED["memory"] + Int64(cute.arch.block_idx()[0] * BLOCK_BYTES + 4 * (128 * column + lane))


def allocate(answer, columns):
    memory.store_smem_word(answer, Int32(512 - columns))  # so that going past them traps


def free(address, columns):
    expect(address == 512 - columns)


def row_of(dtype, descriptor, row):
    """The values in 32 bytes of K."""
    start, stride = ((Int32(word) & 0x3FFF) << 4 for word in descriptor)
    places = [start + (row >> 3) * stride + 128 * (row & 7) + byte for byte in (0, 16)]
    words = [word for index in places for word in memory.load_smem_vector(index ^ ((index >> 3) & 0x70))]
    if dtype == "int8":
        return [(word << shift) >> 24 for word in words for shift in (24, 16, 8, 0)]
    if dtype == "e4m3":
        return [scalar.unpack_e4m3(word >> shift) for word in words for shift in (0, 8, 16, 24)]
    return widen(dtype, words)


def multiply_one(dtype, acc, a, b, accumulate, row, column):
    total = sum(x * y for x, y in zip(row_of(dtype, a, row), row_of(dtype, b, column), strict=True))
    kind = "s32" if dtype == "int8" else "f32"
    ptx(
        "{ .reg .pred p; setp.ne.b32 p, in2, 0;"
        f"@p red.relaxed.gpu.global.add.{kind} [in0], in1; @!p st.relaxed.gpu.global.{kind} [in0], in1; }}",
        cell(acc, row, column), total, Int32(accumulate),
    )  # fmt: skip


@cute.jit
def multiply(dtype, acc, a, b, instruction, accumulate):
    rows, columns = (instruction >> 24 & 31) << 4, (instruction >> 17 & 63) << 3
    expect((rows == 128) & (columns > 0) & (columns <= 256) & (columns & 15 == 0))
    for index in cutlass.range(cute.arch.lane_idx(), rows * columns, 32, unroll=1):
        multiply_one(dtype, acc, a, b, accumulate, index & 127, index >> 7)


def commit(barrier):
    memory.fence_device()
    tma.fence_async_proxy()  # unlike the tensor cores, the emulation reads its operands by plain loads
    warp_arrive(barrier)


def load(addresses, columns, dtype):
    warp, lane = cute.arch.thread_idx()[0] >> 5, cute.arch.lane_idx()
    places = [
        (8 * half + (lane >> 2), first + 2 * (lane & 3) + i)
        for first in range(0, columns, 8)
        for half in range(2)
        for i in range(2)
    ]
    for address in addresses:
        expect((address >> 21 == warp & 3) & (address >> 16 & 15 == 0))
    convert = scalar.bits_float if dtype is Float32 else Int32
    return [[convert(memory.load_word_from_l2(cell(a, *place))) for place in places] for a in addresses]


def fence(side):
    memory.fence_device()


kernel.Context = SpyingContext
for function in [allocate, free, fence, multiply, commit, load]:
    setattr(tmem, function.__name__, function)
