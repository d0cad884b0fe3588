"""How Blackwell's tensor cores are told about their operands. It is arithmetic on the host or the device."""

from typing import Any, NamedTuple

COLUMNS = 512  # of tensor memory. Each has 128 lanes of 32 bits.
ROWS = 128  # the M of an MMA, whose row i has its accumulators in lane i


class Kind(NamedTuple):
    name: str
    operands: int
    accumulator: int
    saturates: bool = False


KINDS = {
    "float16": Kind("f16", 0, 1),
    "bfloat16": Kind("f16", 1, 1),
    "e4m3": Kind("f8f6f4", 0, 1),
    "int8": Kind("i8", 1, 2, saturates=True),
}


def instruction(dtype: str, width: Any) -> Any:
    """Returns the instruction descriptor for dense operands with K contiguous, and an N of `width`."""
    kind = KINDS[dtype]
    types = kind.saturates << 3 | kind.accumulator << 4 | kind.operands << 7 | kind.operands << 10
    return types | ROWS // 16 << 24 | width >> 3 << 17


def operand(address: Any, offset: int) -> tuple[Any, int]:
    """Returns the two words for rows of 128 bytes in the 128-byte swizzle, 1024 bytes to every eight."""
    return ((address & 0x3FFFF) >> 4 | 1 << 16) + (offset >> 4), 1024 >> 4 | 1 << 14 | 2 << 29


def place(lane: Any, column: Any) -> Any:
    """Returns what is added to an address in tensor memory to reach that lane and column."""
    return (lane << 16) + column


def strip(warp: Any, mma: Any) -> Any:
    """Returns which 16 lanes, and so rows, are a warp's `mma`-th. It can reach only its own quarter."""
    return 2 * warp + mma


def allocation(columns: int) -> int:
    """Returns the columns to allocate: a power of two, and at least 32."""
    return max(32, 1 << (columns - 1).bit_length())
