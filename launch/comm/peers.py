"""Memory that every rank can address."""

import ctypes
import os
import socket
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, distributed

from cute_kernels.specs.comm import BUFFERS, EMPTY, MAX_WORLD, STATE_WORDS
from launch.arguments.names import COMM_STATE, PEERS
from launch.comm import links

_ALLOW_OVERLAP = "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"
_rendezvous_made = 0  # by this process


class Unshareable(Exception):
    """Says why a group's ranks cannot address each other's memory. Every rank raises it, or none."""


class PeerMemory:
    """One rank's buffers, its view of all ranks', and its state."""

    def __init__(
        self,
        addresses: Sequence[int],
        device: torch.device,
        owners: object,
        ranks_on_gpu: int,
        slow_link_reason: str | None = None,
    ) -> None:
        self.slow_link_reason = slow_link_reason  # the same on all ranks
        self.ranks_on_gpu = ranks_on_gpu  # the most that share any one GPU
        self._owners = owners  # keeps the buffers mapped
        self._alarm_word = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
        self.alarm = ctypes.c_int32.from_address(self._alarm_word.data_ptr())
        self.tensors = {
            PEERS: torch.tensor(addresses, dtype=torch.int64, device=device),
            COMM_STATE: torch.zeros(STATE_WORDS, dtype=torch.int32, device=device),
        }
        # Otherwise `torch.compile` would not capture a graph that writes to it.
        torch._dynamo.mark_static_address(self.tensors[COMM_STATE])


def _words(buffer_bytes: int) -> int:
    return BUFFERS * buffer_bytes // 4


def on_one_device(world: int, buffer_bytes: int, device: torch.device) -> list[PeerMemory]:
    buffers = [
        torch.full((_words(buffer_bytes),), EMPTY, dtype=torch.int32, device=device) for _ in range(world)
    ]
    memories = [
        PeerMemory([buffer.data_ptr() for buffer in buffers], device, buffers, world) for _ in range(world)
    ]
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return memories


def gather(group: Any, value: Any) -> list[Any]:
    values = [None] * distributed.get_world_size(group)
    distributed.all_gather_object(values, value, group)
    return values


def has_nccl(group: Any) -> bool:
    """Returns whether NCCL carries the group's GPU tensors. A CUDA graph can capture no other back end."""
    return "cuda:nccl" in distributed.get_backend_config(group)


def _agree(group: Any, obstacle: str | None) -> None:
    """Waits for every rank, and raises on all of them if any has met an obstacle."""
    for rank, reason in enumerate(gather(group, obstacle)):
        if reason:
            raise Unshareable(f"on rank {rank}, {reason}")


def uuid_of(index: int) -> str:
    """Returns what tells a GPU from all others. Its index depends on which are visible to the process."""
    return str(torch.cuda.get_device_properties(index).uuid)


def _obstacle(places: Sequence[tuple[str, str]], device: torch.device) -> str | None:
    """Returns why this rank cannot reach the ranks at these hosts and GPUs, or None."""
    if len(places) > MAX_WORLD:
        return f"the group has more than {MAX_WORLD} ranks"
    visible = {uuid_of(index): index for index in range(torch.cuda.device_count())}
    if len({host for host, _ in places}) > 1:
        return "the group spans several hosts"
    others = {visible[uuid] for _, uuid in places if uuid in visible} - {device.index}
    if not all(torch.cuda.can_device_access_peer(device.index, other) for other in others):
        return "the GPU has no peer access to the others"
    return None


def _count_rendezvous(group: Any) -> None:
    """Counts a rendezvous that is about to start, or raises if it would hang.

    torch (2.11 to 2.13 at least) names a rendezvous's keys in the store by how many the process has made,
    in any group. Ranks whose counts differ would wait for keys that are never set.
    """
    global _rendezvous_made
    counts = gather(group, _rendezvous_made)
    if len(set(counts)) > 1:
        raise Unshareable(
            f"its ranks have shared memory in different numbers of Communicators, {counts}, and torch's "
            "rendezvous would hang: build those of all ranks before those of some"
        )
    _rendezvous_made += 1


@contextmanager
def _any_device_indices() -> Iterator[None]:
    """Lets torch's rendezvous accept equal indices. Under Ray or SLURM, every rank calls its own GPU 0."""
    before = os.environ.get(_ALLOW_OVERLAP)
    try:
        os.environ[_ALLOW_OVERLAP] = "1"
        yield
    finally:
        if before is None:
            os.environ.pop(_ALLOW_OVERLAP, None)
        else:
            os.environ[_ALLOW_OVERLAP] = before


def across_group(group: Any, buffer_bytes: int, device: torch.device) -> PeerMemory:
    """Returns this rank's part of new symmetric memory. All ranks of the group call this together."""
    from torch.distributed import _symmetric_memory as symmetric

    def attempt(step: Any) -> Any:
        result, obstacle = None, None
        try:
            result = step()
        except RuntimeError as error:
            obstacle = f"symmetric memory failed: {str(error).splitlines()[0]}"
        _agree(group, obstacle)
        return result

    own = uuid_of(device.index)
    places = gather(group, (socket.gethostname(), own))
    _agree(group, _obstacle(places, device))
    slow = next(filter(None, gather(group, links.why_slow(own, {uuid for _, uuid in places}))), None)
    buffer: Tensor = attempt(lambda: symmetric.empty(_words(buffer_bytes), dtype=torch.int32, device=device))
    _count_rendezvous(group)
    with _any_device_indices():
        handle = attempt(lambda: symmetric.rendezvous(buffer, group))
    buffer.fill_(EMPTY)
    memory = PeerMemory(handle.buffer_ptrs, device, (buffer, handle), max(Counter(places).values()), slow)
    torch.cuda.synchronize(device)
    _agree(group, None)  # no rank sends before all buffers are empty
    return memory
