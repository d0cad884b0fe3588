"""A warp's matrix instructions, which Hopper and Blackwell share."""

from collections.abc import Sequence
from typing import Any

from cutlass import Float32, Int32

from cute_kernels.primitives.memory import Vector
from cute_kernels.primitives.ptx import ptx

_KINDS = {
    "bfloat16": "m16n8k16.row.col.f32.bf16.bf16.f32",
    "float16": "m16n8k16.row.col.f32.f16.f16.f32",
    "int8": "m16n8k32.row.col.s32.s8.s8.s32",
}
MMA_BYTES = 32  # of K, in one instruction


def load_fragments(address: Int32) -> Vector:
    """Four matrices of eight 16-byte rows, from shared memory. Each lane points at one row."""
    code = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {out0, out1, out2, out3}, [in0];"
    return ptx(code, address, returns=(Int32,) * 4)


def zero_sums(dtype: str) -> Sequence[Any]:
    return [Int32(0) if dtype == "int8" else Float32(0.0)] * 4


def widen_word(codes: Int32) -> Vector:
    """Four FP8 codes as two pairs of fp16."""
    return ptx(
        "{ .reg .b16 low, high; mov.b32 {low, high}, in0;"
        "cvt.rn.f16x2.e4m3x2 out0, low; cvt.rn.f16x2.e4m3x2 out1, high; }",
        codes, returns=(Int32, Int32),
    )  # fmt: skip


def widen_codes(fragments: Vector) -> list[Vector]:
    """16 rows of FP8 as two such sets in fp16. K is shuffled, so the other operand must be widened too."""
    pairs = zip(fragments[::2], fragments[1::2], strict=True)
    return [[word for words in zip(*map(widen_word, pair), strict=True) for word in words] for pair in pairs]


def multiply(dtype: str, a: Vector, b: Vector, sums: Sequence[Any]) -> Sequence[Any]:
    """Adds 16 rows times 8. A lane has rows `lane // 4` and 8 more, each of two adjacent columns."""
    if dtype == "e4m3":  # PTX's own form is made of these too, with more additions
        for rows, codes in zip(widen_codes(a), b, strict=True):
            sums = multiply("float16", rows, widen_word(codes), sums)
        return sums
    return ptx(
        f"mma.sync.aligned.{_KINDS[dtype]} {{out0, out1, out2, out3}},"
        "{in0, in1, in2, in3}, {in4, in5}, {in6, in7, in8, in9};",
        *a, *b, *sums, returns=(type(sums[0]),) * 4,
    )  # fmt: skip
