"""One rank's end of a fused allreduce."""

import ctypes
import itertools
import warnings
import weakref
from dataclasses import replace
from typing import Any

import torch
from torch import distributed

from cute_kernels.specs.base import WARP, ceil_div
from cute_kernels.specs.comm import MAX_WORLD, UNIT_BYTES, Exchange
from launch.arguments.checks import expect_integer
from launch.comm import peers
from launch.problem.finalize import Ranks, expect_hidden, message_units
from launch.problem.gpu import H100
from launch.problem.shape import AllreduceShape
from launch.runtime import driver
from launch.tuning import selection
from launch.tuning.strategies import default_strategy, one_shot_limit

_ONE_SHOT_HEADROOM = 4  # one-shot can be tried on messages this many times its default limit
_MAX_BUFFER_VECTORS = 2**30
_LIVING = weakref.WeakValueDictionary[str, "Communicator"]()  # an op takes a name, and not an object
_SERIALS = itertools.count()


def _buffer_bytes(world: int, max_tokens: int, hidden: int) -> int:
    units = message_units(max_tokens, hidden)
    one_shot_tokens = ceil_div(_ONE_SHOT_HEADROOM * one_shot_limit(world), 2 * hidden)
    one_shot_units = min(units, message_units(one_shot_tokens, hidden))
    extent = max(
        Exchange.named(world, "two_shot").extent(units),
        Exchange.named(world, "one_shot").extent(one_shot_units),
    )
    expect_integer("the buffers' size in 16-byte vectors", WARP * extent, 1, _MAX_BUFFER_VECTORS)
    return int(UNIT_BYTES * extent)


class Communicator:
    """Holds the peer memory of `allreduce`. All ranks of a group build theirs together, on their current GPU.

    Ranks must then make the same calls in the same order, each on one stream at a time. Keep it
    alive for as long as any graph that uses it.

    Args:
        group: A `torch.distributed` group, or None for the default one.
        max_tokens: With `hidden`, the largest message that the buffers hold. Larger ones go
            through the group's own `all_reduce`.
        hidden: The hidden size.
        timeout: Seconds that a kernel waits for other ranks before it gives up.
    """

    _group: Any
    _memory: peers.PeerMemory | None
    _ranks: Ranks

    def __init__(self, group: Any = None, *, max_tokens: int, hidden: int, timeout: float = 60.0) -> None:
        group = distributed.group.WORLD if group is None else group
        if not distributed.is_initialized():
            raise RuntimeError("Communicator needs torch.distributed.init_process_group to have been called")
        device = torch.device("cuda", torch.cuda.current_device())
        rank, world = distributed.get_rank(group), distributed.get_world_size(group)
        if rank < 0:
            raise ValueError("this process is not a member of the group")
        self._set_up(rank, world, max_tokens, hidden, timeout, device)
        self._group = group
        own = (max_tokens, hidden), self._ranks.measured, driver.describe_gpu(device.index).sms
        sizes, tables, sms = zip(*peers.gather(group, own), strict=True)
        if len(set(sizes)) > 1:
            raise ValueError(f"the ranks gave different (max_tokens, hidden): {list(sizes)}")
        # Ranks must agree on a strategy and a grid, even if their files and their GPUs differ.
        self._ranks = replace(self._ranks, measured=tables[0], fewest_sms=min(sms), has_group=True)
        if self.world_size > 1:
            try:
                self._attach(peers.across_group(group, self._ranks.buffer_bytes, device))
            except peers.Unshareable as reason:
                self._ranks = replace(self._ranks, no_memory_reason=str(reason))
                self._say_once(str(reason))

    @classmethod
    def local(
        cls,
        world_size: int,
        *,
        max_tokens: int,
        hidden: int,
        timeout: float = 60.0,
        device: torch.device | str = "cuda",
    ) -> list["Communicator"]:
        """Returns all ranks on one GPU, for tests. Drive each from a stream of its own.

        Make a call on every rank before the next call on any: loading a kernel waits for the GPU.
        """
        expect_integer("world_size", world_size, 1, MAX_WORLD)
        device = torch.empty(0, device=device).device
        ranks = [cls.__new__(cls) for _ in range(world_size)]
        for rank, communicator in enumerate(ranks):
            communicator._set_up(rank, world_size, max_tokens, hidden, timeout, device)
        memories = peers.on_one_device(world_size, ranks[0]._ranks.buffer_bytes, device)
        for communicator, memory in zip(ranks, memories, strict=True):
            communicator._attach(memory)
        return ranks

    def strategy(self, tokens: int) -> str:
        """Returns what a call with this many tokens uses: from rank 0's table, or else the default."""
        expect_integer("tokens", tokens, 0)
        return default_strategy(self._ranks, tokens, self.hidden) if self.world_size > 1 else "none"

    def check(self) -> None:
        """Waits for the GPU, and raises if any call has given up waiting for another rank."""
        torch.cuda.synchronize(self._device)
        self._raise_if_failed()

    @staticmethod
    def _named(name: str) -> "Communicator":
        if (comm := _LIVING.get(name)) is None:
            raise RuntimeError("the Communicator that this graph was traced with no longer exists")
        return comm

    @property
    def _tensors(self) -> dict[str, torch.Tensor]:
        return self._memory.tensors if self._memory else {}

    def _set_up(
        self, rank: int, world: int, max_tokens: int, hidden: int, timeout: float, device: torch.device
    ) -> None:
        expect_integer("max_tokens", max_tokens, 1)
        expect_hidden("hidden", hidden)
        if not isinstance(timeout, int | float) or not 0 < timeout < 1e9:
            raise ValueError(f"timeout={timeout!r}; it must be a positive, finite number of seconds")
        self.rank, self.world_size, self.max_tokens, self.hidden = rank, world, max_tokens, hidden
        self._timeout, self._device = timeout, device
        self._group = None
        self._memory = None
        self._has_warned = False
        self._name = f"comm{next(_SERIALS)}"
        _LIVING[self._name] = self
        gpu = driver.describe_gpu(device.index) if device.type == "cuda" else H100
        self._ranks = Ranks(
            world=world,
            rank=rank,
            max_tokens=max_tokens,
            hidden=hidden,
            buffer_bytes=_buffer_bytes(world, max_tokens, hidden),
            measured=selection.measured_strategies(gpu, AllreduceShape(world, hidden)),
            no_memory_reason="it has one rank",
            timeout_ns=int(1e9 * timeout),
        )

    def _attach(self, memory: peers.PeerMemory) -> None:
        self._memory, alarm = memory, ctypes.addressof(memory.alarm)
        self._ranks = replace(
            self._ranks, no_memory_reason=None, alarm=alarm, ranks_on_gpu=memory.ranks_on_gpu
        )
        if memory.slow_link_reason and peers.has_nccl(self._group):  # gloo is slower still
            self._ranks = replace(self._ranks, slow_link_reason=memory.slow_link_reason)

    def _group_can_be_captured(self) -> bool:
        return peers.has_nccl(self._group)

    def _sum_by_group(self, total: torch.Tensor, excuse: str | None) -> None:
        if excuse:
            self._say_once(excuse)
        if total.is_cuda and torch.cuda.is_current_stream_capturing() and not self._group_can_be_captured():
            raise RuntimeError(
                "this sum goes through the group's own all_reduce, and a CUDA graph can capture only NCCL's"
            )
        distributed.all_reduce(total, group=self._group)

    def _say_once(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"cute-moe is using the group's own all_reduce, since {reason}", stacklevel=1)

    def _raise_if_failed(self) -> None:
        if self._memory is not None and self._memory.alarm.value:
            raise TimeoutError(
                f"rank {self.rank} of {self.world_size} waited over {self._timeout} s for another rank. "
                "Its results since then are NaN; build a new Communicator on every rank"
            )
