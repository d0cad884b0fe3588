"""One rank's end of an all-to-all: who holds which expert, and the process group that carries the rows."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

from cute_kernels.specs.pack import MAX_RANKS
from launch.arguments.checks import expect_flag, expect_integer
from launch.arguments.names import COMM_STATE
from launch.comm.peers import gather, has_nccl
from launch.problem.all_to_all import Capacity, Message
from launch.runtime.constants import int32_constant

_LIVING = weakref.WeakValueDictionary[str, "AllToAll"]()  # an op takes a name, and not an object
_SERIALS = itertools.count()


class Sizes(NamedTuple):
    """The messages of one call."""

    sent: list[int]  # to each rank
    received: list[int]  # from each rank
    tokens: int  # of all ranks together, or their capacity if that is not known


class _Offer(NamedTuple):
    """What a rank tells the others at its first call."""

    settings: str
    holds: tuple[bool, ...]  # for each expert


def owners_of(holdings: Sequence[Sequence[bool]]) -> tuple[int, ...]:
    """Returns each expert's rank, given each rank's flags. It raises unless there is exactly one."""
    if len(lengths := {len(holds) for holds in holdings}) > 1:
        raise ValueError(f"the ranks' expert_maps have different lengths: {sorted(lengths)}")
    holders = [list(itertools.compress(itertools.count(), flags)) for flags in zip(*holdings, strict=True)]
    for expert, ranks in enumerate(holders):
        if not ranks:
            raise ValueError(f"no rank's expert_map holds expert {expert}; all_to_all needs one that does")
        if len(ranks) > 1:
            raise ValueError(
                f"ranks {ranks} all hold expert {expert}, but all_to_all needs exactly one that does: give "
                "each rank an expert_map or an expert_mask, and each copy of an expert an id of its own"
            )
    return tuple(rank for (rank,) in holders)


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class AllToAll:
    """Takes each token to the ranks that hold its experts, and brings their sums back.

    Every rank of a group builds one, with its GPU current, and then makes the same calls in the same order.
    The first call, or `MoeLayer.warm_up`, exchanges the ranks' expert maps. From then on it serves every
    layer whose experts are on the same ranks.

    Args:
        group: A `torch.distributed` group, or None for the default one.
        max_tokens: The most tokens that any one rank brings to a call.
        exact: If False, every rank sends `max_tokens` rows to every other, so a call never waits for the
            device and a graph can capture it. If True, only the rows that are needed travel, and each call
            waits once, for their counts.
    """

    def __init__(self, group: Any = None, *, max_tokens: int, exact: bool = False) -> None:
        if not distributed.is_initialized():
            raise RuntimeError("AllToAll needs torch.distributed.init_process_group to have been called")
        group = distributed.group.WORLD if group is None else group
        if (rank := distributed.get_rank(group)) < 0:
            raise ValueError("this process is not a member of the group")
        device = "cuda" if torch.cuda.is_available() else "cpu"
        self._set_up(group, rank, Capacity(distributed.get_world_size(group), max_tokens, exact), device)

    @classmethod
    def _for_rehearsal(cls, capacity: Capacity) -> "AllToAll":
        """Returns one that has no group, for calls that only list their kernels."""
        rehearsal = cls.__new__(cls)
        rehearsal._set_up(None, 0, capacity, "meta")
        return rehearsal

    def _set_up(self, group: Any, rank: int, capacity: Capacity, device: str) -> None:
        expect_integer("max_tokens", capacity.max_tokens, 1)
        expect_flag("exact", capacity.exact)
        expect_integer("the group's size", capacity.world, 1, MAX_RANKS)
        self.rank, (self.world_size, self.max_tokens, self.exact) = rank, capacity
        self._group, self._capacity = group, capacity
        self._holds: tuple[bool, ...] = ()
        self._owners: Tensor | None = None
        self._checked_maps = weakref.WeakKeyDictionary[Any, set[tuple[Any, ...]]]()  # by their storage
        # Every traced call claims to write this, so that `torch.compile` neither drops nor reorders one.
        self._tensors = {COMM_STATE: torch.zeros(1, dtype=torch.int32, device=device)}
        torch._dynamo.mark_static_address(self._tensors[COMM_STATE])
        self._name = f"all_to_all{next(_SERIALS)}"
        _LIVING[self._name] = self

    @staticmethod
    def _named(name: str) -> "AllToAll":
        if (all_to_all := _LIVING.get(name)) is None:
            raise RuntimeError("the AllToAll that this graph was traced with no longer exists")
        return all_to_all

    def _check_capture(self, device: torch.device) -> None:
        if not _is_capturing(device):
            return
        if self.exact:
            raise RuntimeError(
                "all_to_all has exact=True, which waits for the device, so no graph can capture it"
            )
        if not has_nccl(self._group):
            raise RuntimeError("all_to_all's group has no NCCL, and a CUDA graph can capture only NCCL")

    def _owners_for(self, expert_map: Tensor | None, w2: Tensor, message: Message) -> Tensor:
        """Returns each expert's rank. A map is read when it is first seen, and again after it is written."""
        if expert_map is None:
            return self._agree((True,) * len(w2), message, w2.device)
        version = None if expert_map.is_inference() else expert_map._version
        state = expert_map.storage_offset(), len(expert_map), len(w2), version
        checked = self._checked_maps.setdefault(expert_map.untyped_storage(), set())
        if self._owners is not None and state in checked:
            return self._owners
        self._expect_no_capture(w2.device)
        owners = self._agree(tuple(0 <= index < len(w2) for index in expert_map.tolist()), message, w2.device)
        checked.add(state)
        return owners

    @staticmethod
    def _expect_no_capture(device: torch.device) -> None:
        if _is_capturing(device):
            raise RuntimeError(
                "all_to_all has yet to read this layer's expert_map, which a CUDA graph cannot capture; "
                "make one call outside the graph first"
            )

    def _agree(self, holds: tuple[bool, ...], message: Message, device: torch.device) -> Tensor:
        """Exchanges the first layer's maps. No later one is sent, so the ranks cannot fall out of step."""
        if self._owners is None:
            self._expect_no_capture(device)
            settings = f"max_tokens={self.max_tokens}, exact={bool(self.exact)} and {message}"
            offers = gather(self._group, _Offer(settings, holds))
            for rank, offer in enumerate(offers):
                if offer.settings != offers[0].settings:
                    raise ValueError(
                        f"all_to_all has {offers[0].settings} on rank 0, but {offer.settings} on rank {rank}"
                    )
            self._owners = int32_constant(owners_of([offer.holds for offer in offers]), device)
            self._holds = holds
        if holds != self._holds:
            raise ValueError(
                f"expert_map gives rank {self.rank} other experts than it had at all_to_all's first call; "
                "build an AllToAll for each placement of the experts"
            )
        return self._owners

    def _sizes(self, counts: Tensor | None) -> Sizes:
        """Returns the sizes of a call. Given its `counts`, it trades them and waits for the device."""
        if counts is None:
            full = [self.max_tokens] * self.world_size
            return Sizes(full, full, self._capacity.all_tokens)
        theirs = torch.empty_like(counts)
        distributed.all_to_all_single(theirs, counts, group=self._group)
        sent, _, received, tokens = torch.cat([counts, theirs], 1).T.tolist()
        return Sizes(sent, received, sum(tokens))

    def _trade(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Sends so many of the rows to each rank in turn, and returns those that arrive, in rank order."""
        theirs = rows.new_empty(sum(received), rows.shape[1])
        distributed.all_to_all_single(theirs, rows[: sum(sent)], received, sent, group=self._group)
        return theirs
