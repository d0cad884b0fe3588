"""One rank's end of a fused allreduce."""

import ctypes
import itertools
import warnings
import weakref
from typing import Any

import torch
from torch import distributed

from cute_kernels.specs.base import ceil_div
from cute_kernels.specs.comm import MAX_WORLD, UNIT_BYTES, Exchange
from launch.comm import peers
from launch.planning.allreduce import Link, expect_hidden, message_units
from launch.planning.operand import expect_integer
from launch.planning.tactic import GROUP, AllreduceShape
from launch.runtime import driver
from launch.runtime.dispatch import H100
from launch.tuning import selection
from launch.tuning.space import nearby_bucket

_MIB = 2**20
_ONE_SHOT_HEADROOM = 4  # one-shot can be tried on messages this many times its default limit
_LIVING = weakref.WeakValueDictionary[str, "Communicator"]()  # an op takes a name, and not an object
_SERIALS = itertools.count()


def _one_shot_limit(world: int) -> int:
    """Bytes of a message. One-shot sends world - 1 of them, and two-shot under 2, in twice the steps."""
    return 32 * _MIB if world <= 2 else 2 * _MIB if world <= 4 else _MIB // 2


class Communicator:
    """Peer memory for `allreduce`. All ranks of the group build theirs together, on their current GPU.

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
    _table: dict[int, str]
    _buffer_bytes: int
    _no_memory_reason = "it has one rank"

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
        sizes, tables = zip(*peers.gather(group, ((max_tokens, hidden), self._table)), strict=True)
        if len(set(sizes)) > 1:
            raise ValueError(f"the ranks gave different (max_tokens, hidden): {list(sizes)}")
        self._table = tables[0]  # ranks must agree, even if their files do not
        if self.world_size > 1:
            try:
                self._memory = peers.across_group(group, self._buffer_bytes, device)
            except peers.Unshareable as reason:
                self._no_memory_reason = str(reason)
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
        """All ranks on one GPU, for tests. Drive each from a stream of its own.

        Make a call on every rank before the next call on any: loading a kernel waits for the GPU.
        """
        expect_integer("world_size", world_size, 1, MAX_WORLD)
        device = torch.empty(0, device=device).device
        ranks = [cls.__new__(cls) for _ in range(world_size)]
        for rank, communicator in enumerate(ranks):
            communicator._set_up(rank, world_size, max_tokens, hidden, timeout, device)
        memories = peers.on_one_device(world_size, ranks[0]._buffer_bytes, device)
        for communicator, memory in zip(ranks, memories, strict=True):
            communicator._memory = memory
        return ranks

    def strategy(self, tokens: int) -> str:
        """What a call with this many tokens uses: from rank 0's table, or else by the message's size."""
        expect_integer("tokens", tokens, 0)
        return self._default_strategy(tokens, self.hidden) if self.world_size > 1 else "none"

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
        self._links: dict[tuple[int, int, str | None], Link | None] = {}
        self._has_warned = False
        self._name = f"comm{next(_SERIALS)}"
        _LIVING[self._name] = self

        units = message_units(max_tokens, hidden)
        one_shot_tokens = ceil_div(_ONE_SHOT_HEADROOM * _one_shot_limit(world), 2 * hidden)
        one_shot_units = min(units, message_units(one_shot_tokens, hidden))
        extents = [
            Exchange.named(world, "two_shot").extent(units),
            Exchange.named(world, "one_shot").extent(one_shot_units),
        ]
        expect_integer("the buffers' size in 16-byte vectors", 32 * max(extents), 1, 2**30)
        self._buffer_bytes = UNIT_BYTES * max(extents)
        gpu = driver.describe_gpu(device.index) if device.type == "cuda" else H100
        self._table = selection.measured_strategies(gpu, AllreduceShape(world, hidden))

    def _fits(self, strategy: str, tokens: int, hidden: int) -> bool:
        if strategy == GROUP:
            return self._group is not None
        extent = Exchange.named(self.world_size, strategy).extent(message_units(tokens, hidden))
        small = tokens * hidden <= self.max_tokens * self.hidden and UNIT_BYTES * extent <= self._buffer_bytes
        return self._memory is not None and small

    def _default_strategy(self, tokens: int, hidden: int) -> str:
        wishes = ["one_shot"] if 2 * tokens * hidden <= _one_shot_limit(self.world_size) else []
        if bucket := nearby_bucket(ceil_div(tokens * hidden, self.hidden), self._table):
            wishes.insert(0, self._table[bucket])
        return next((wish for wish in [*wishes, "two_shot"] if self._fits(wish, tokens, hidden)), GROUP)

    def _link(self, tokens: int, hidden: int, strategy: str | None) -> Link | None:
        """None if the message goes through the group's `all_reduce`."""
        self._raise_if_failed()
        key = (tokens, hidden, strategy)
        if key not in self._links:
            self._links[key] = self._new_link(*key)
        return self._links[key]

    def _new_link(self, tokens: int, hidden: int, strategy: str | None) -> Link | None:
        expect_hidden("H", hidden)
        chosen = strategy or self._default_strategy(tokens, hidden)
        message = f"a message of {tokens} x {hidden}"
        room = f"buffers for max_tokens={self.max_tokens}, hidden={self.hidden}"
        if not self._fits(chosen, tokens, hidden):
            if strategy == GROUP:
                raise ValueError("strategy='group' needs a group, and a local Communicator has none")
            if self._memory is None:
                raise ValueError(f"strategy={strategy!r} needs peer memory, but {self._no_memory_reason}")
            raise ValueError(f"{message} does not fit {room}" + (f" as {strategy!r}" if strategy else ""))
        if chosen == GROUP or self._memory is None:
            if strategy is None and not self._fits("two_shot", tokens, hidden):
                self._say_once(f"{message} does not fit {room}")
            return None
        exchange, alarm = Exchange.named(self.world_size, chosen), ctypes.addressof(self._memory.alarm)
        timeout_ns = int(1e9 * self._timeout)
        return Link(exchange, self.rank, self._buffer_bytes, alarm, timeout_ns, self._memory.ranks_on_gpu)

    def _group_can_be_captured(self) -> bool:
        return "cuda:nccl" in distributed.get_backend_config(self._group)

    def _sum_by_group(self, total: torch.Tensor) -> None:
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
