"""Blackwell's tensor memory, and the MMAs that write it. A whole warp calls each of these."""

from collections.abc import Sequence
from typing import Any

from cutlass import Boolean, Int32, cute

from cute_kernels.primitives.ptx import ptx
from cute_kernels.specs import tcgen05


def allocate(answer: Int32, columns: int) -> None:
    """Allocates columns, and writes their address to shared memory. The block may not allocate again."""
    ptx(f"tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [in0], {columns};", answer)
    ptx("tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;")


def free(address: Int32, columns: int) -> None:
    ptx(f"tcgen05.dealloc.cta_group::1.sync.aligned.b32 in0, {columns};", address)


def fence(side: str) -> None:
    """Orders tensor memory's operations "before" or "after" a barrier."""
    ptx(f"tcgen05.fence::{side}_thread_sync;")


@cute.jit
def multiply(
    dtype: str, acc: Int32, a: Sequence[Any], b: Sequence[Any], instruction: Int32, accumulate: Boolean | bool
) -> None:
    """Starts the product of 32 bytes of K, which overwrites `acc` unless it is to `accumulate`."""
    with cute.arch.elect_one():
        ptx(
            "{ .reg .b64 a, b; .reg .pred p; mov.b64 a, {in1, in2}; mov.b64 b, {in3, in4};"
            "setp.ne.b32 p, in6, 0;"
            f"tcgen05.mma.cta_group::1.kind::{tcgen05.KINDS[dtype].name} [in0], a, b, in5, p; }}",
            acc, Int32(a[0]), Int32(a[1]), Int32(b[0]), Int32(b[1]), instruction, Int32(accumulate),
        )  # fmt: skip


@cute.jit
def commit(barrier: cute.Pointer) -> None:
    """Arrives once the warp's products so far are done. The same lane is elected every time."""
    with cute.arch.elect_one():
        ptx("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [in0];", barrier.toint())


def load(addresses: Sequence[Int32], columns: int, dtype: Any) -> list[Sequence[Any]]:
    """Returns 16 lanes from each address, laid out as `mma.sync` lays out its accumulators.

    The wait is in the same statement, so that no use of a value can be moved ahead of it.
    """
    count, code = columns // 2, ""
    for i in range(len(addresses)):
        values = ", ".join(f"out{i * count + n}" for n in range(count))
        code += f"tcgen05.ld.sync.aligned.16x256b.x{columns // 8}.b32 {{{values}}}, [in{i}];"
    values = ptx(
        code + "tcgen05.wait::ld.sync.aligned;", *addresses, returns=(dtype,) * count * len(addresses)
    )
    return [values[i : i + count] for i in range(0, len(values), count)]
