"""A plan: the launches of one call, with addresses left symbolic."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from cute_kernels.specs.base import KernelSpec, round_up
from launch.arguments.names import WORKSPACE, Outputs
from launch.arguments.operands import Operand

_SCRATCH_ALIGNMENT = 256


@dataclass(slots=True, unsafe_hash=True)  # it is never changed, but a frozen one is slow to build
class Ref:
    """An address: so many bytes into one of the call's tensors."""

    tensor: str
    offset: int
    buffer: str  # what it points into: the tensor, or a named part of scratch

    def plus(self, size: int) -> "Ref":
        return Ref(self.tensor, self.offset + size, self.buffer)


def named(tensor: str) -> Ref:
    """Returns the address of one of the call's tensors."""
    return Ref(tensor, 0, tensor)


def address_of(operand: Operand | None) -> Ref | int:
    """Returns an argument's address, or the null address if it was not given."""
    return named(operand.name) if operand else 0


class BoxLayout(NamedTuple):
    """A tensor map of 16-bit words, without its address. Dimensions go from the innermost out."""

    sizes: tuple[int, ...]
    pitches: tuple[int, ...]  # of all dimensions but the innermost
    box: tuple[int, ...]  # its rows are as wide as its swizzle
    fetched: int = 256  # bytes of a row that L2 reads from memory at once: 128 or 256


class TensorMap(NamedTuple):
    base: Ref
    layout: BoxLayout


class Launch(NamedTuple):
    spec: KernelSpec
    blocks: int
    params: tuple[Any, ...]  # a `spec.params`
    maps: tuple[TensorMap, ...] = ()
    pdl: bool = True  # it may start before the previous launch has ended
    cluster: int = 1


class GroupSum(NamedTuple):
    """A point between two launches at which the process group sums a tensor over the ranks."""

    launches_before: int
    tensor: str
    excuse: str | None  # why the fused sum is not used, if the user has yet to hear it


class PdlError(AssertionError):
    """A planner has made a launch that could race with an earlier one."""


def _buffers(addresses: Sequence[Ref | int]) -> set[str]:
    return {address.buffer for address in addresses if isinstance(address, Ref)}


class Plan:
    def __init__(self, unfinished: set[str] | None = None) -> None:
        """Starts a plan. `unfinished` names what earlier work may still be writing, if that is known."""
        self.launches: list[Launch] = []
        self.tensors: Outputs = {}  # which the runtime allocates, unless the caller passed them
        self.derived: dict[str, Ref] = {}  # what launches have made of some of the arguments, by their names
        self.group_sum: GroupSum | None = None
        # What may still be being written when the next launch starts. None stands for anything at all,
        # since the work ahead of this call is unknown.
        self._unfinished = unfinished

    @property
    def follows_unknown_work(self) -> bool:
        """Returns whether the next launch could start before the work ahead of this call has ended."""
        return self._unfinished is None

    def add(self, launch: Launch) -> None:
        """Appends a launch, after checking its `Accesses` against those of the launches before it."""
        if launch.blocks == 0:
            return
        writes, before_wait, releases_after_wait = launch.spec.accesses(
            launch.params, [m.base for m in launch.maps]
        )
        unfinished = self._unfinished if launch.pdl else set()
        if before_wait:
            early = _buffers(before_wait)
            if raced := early if unfinished is None else early & unfinished:
                raise PdlError(
                    f"{launch.spec.entry} touches {sorted(raced)} before their writer has surely ended"
                )
        if releases_after_wait:
            unfinished = set()
        self._unfinished = None if unfinished is None else unfinished | _buffers(writes)
        self.launches.append(launch)

    def add_group_sum(self, tensor: str, excuse: str | None) -> None:
        self.group_sum = GroupSum(len(self.launches), tensor, excuse)
        self._unfinished = None

    def output(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Ref:
        self.tensors[name] = (shape, dtype)
        return named(name)

    def outputs(self, outputs: Outputs) -> dict[str, Ref]:
        return {name: self.output(name, *form) for name, form in outputs.items()}

    def scratch(self, buffer: str, size: int, pool: str = WORKSPACE) -> Ref:
        """Reserves so many bytes of a pool. `buffer` names them to the check of PDL."""
        offset = self.scratch_bytes(pool)
        self.tensors[pool] = ((offset + round_up(size, _SCRATCH_ALIGNMENT),), torch.uint8)
        return Ref(pool, offset, buffer)

    def scratch_bytes(self, pool: str = WORKSPACE) -> int:
        return self.tensors[pool][0][0] if pool in self.tensors else 0
