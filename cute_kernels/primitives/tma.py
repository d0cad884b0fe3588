"""Tiled loads and stores by the tensor memory accelerator."""

from collections.abc import Sequence

from cutlass import Boolean, Int32, Int64, cute
from cutlass.experimental.cuda import TensorMap

from cute_kernels.primitives.memory import EVICT_FIRST, EVICT_NORMAL
from cute_kernels.primitives.ptx import ptx
from cute_kernels.primitives.scalar import select


def l2_policy(read_once: Boolean) -> Int64:
    return select(read_once, Int64(EVICT_FIRST), EVICT_NORMAL)


def map_address(tensor_map: TensorMap) -> Int64:
    return Int64(tensor_map.get_ptr().toint())


def prefetch_map(tensor_map: TensorMap) -> None:
    ptx("prefetch.tensormap [in0];", map_address(tensor_map))


def load_box(
    target: Int32,
    tensor_map: Int64,
    coordinates: Sequence[Int32 | int],
    barrier: cute.Pointer,
    policy: Int64 | int = EVICT_NORMAL,
) -> None:
    """Starts loading one box, by a map's address. Elements outside the tensor arrive as zeros, and count."""
    places = ", ".join(f"in{4 + i}" for i in range(len(coordinates)))
    ptx(
        f"cp.async.bulk.tensor.{len(coordinates)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
        f".L2::cache_hint [in0], [in1, {{{places}}}], [in2], in3;",
        target, tensor_map, barrier.toint(), Int64(policy), *map(Int32, coordinates),
    )  # fmt: skip


def fence_async_proxy() -> None:
    """Orders the thread's reads and writes of shared memory before later ones by TMA or the tensor cores."""
    ptx("fence.proxy.async.shared::cta;")


def fence_global_async_proxy() -> None:
    """Lets the thread's later TMA loads read the writes to global memory that it has seen."""
    ptx("fence.proxy.async.global;")


def fence_warp_async_proxy() -> None:
    """Lets TMA or a tensor core read the writes that the lanes have seen. A whole warp calls this."""
    fence_async_proxy()
    cute.arch.sync_warp()


def store_box(source: Int32, tensor_map: TensorMap, origin: tuple[Int32, Int32]) -> None:
    """Starts storing one box, without its elements that are outside the matrix."""
    ptx(
        "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [in1, {in2, in3}], [in0];",
        source, map_address(tensor_map), *origin,
    )  # fmt: skip


def commit_stores() -> None:
    ptx("cp.async.bulk.commit_group;")


def wait_until_read() -> None:
    """Waits until the sources of the thread's committed stores may be overwritten."""
    ptx("cp.async.bulk.wait_group.read 0;")


def wait_until_stored() -> None:
    ptx("cp.async.bulk.wait_group 0;")
