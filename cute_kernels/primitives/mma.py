"""A warp's matrix instructions, which Hopper and Blackwell share."""

from collections.abc import Sequence
from typing import Any

from cutlass import Float32, Int32

from cute_kernels.primitives.memory import Vector
from cute_kernels.primitives.ptx import ptx

_KINDS = {
    "bfloat16": "m16n8k16.row.col.f32.bf16.bf16.f32",
    "float16": "m16n8k16.row.col.f32.f16.f16.f32",
    "tf32": "m16n8k8.row.col.f32.tf32.tf32.f32",
    "int8": "m16n8k32.row.col.s32.s8.s8.s32",
}
MMA_BYTES = 32  # of K, in one instruction


def ldmatrix_x4(address: Int32) -> Vector:
    """Loads four matrices of eight 16-byte rows from shared memory. Each lane points at one row."""
    code = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {out0, out1, out2, out3}, [in0];"
    return ptx(code, address, returns=(Int32,) * 4)


def zero_acc(dtype: str) -> Sequence[Any]:
    return [Int32(0) if dtype == "int8" else Float32(0.0)] * 4


def mma_sync(dtype: str, a: Vector, b: Vector, acc: Sequence[Any]) -> Sequence[Any]:
    """Returns `acc` plus a 16 x 8 product. A lane has rows `lane // 4` and 8 more, of two columns."""
    return ptx(
        f"mma.sync.aligned.{_KINDS[dtype]} {{out0, out1, out2, out3}},"
        "{in0, in1, in2, in3}, {in4, in5}, {in6, in7, in8, in9};",
        *a, *b, *acc, returns=(type(acc[0]),) * 4,
    )  # fmt: skip
