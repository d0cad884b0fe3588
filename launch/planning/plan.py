"""A plan: the launches of one call, with addresses left symbolic."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from cute_kernels.specs.base import KernelSpec, flatten, round_up
from launch.planning.operand import Operands

WORKSPACE = "workspace"
COPIES = "copies"  # of views. They lie apart from the workspace, whose size does not depend on strides.
POOLS = {WORKSPACE, COPIES}
_ALIGNMENT = 256

Outputs = dict[str, tuple[tuple[int, ...], torch.dtype]]  # shapes and types, by name


@dataclass(frozen=True)
class Ref:
    """An address: so many bytes into one of the call's tensors."""

    tensor: str
    offset: int = 0

    def plus(self, size: int) -> "Ref":
        return Ref(self.tensor, self.offset + size)


class Rows(NamedTuple):
    """A 16-bit matrix whose rows can be accessed in 16-byte vectors."""

    base: Ref
    pitch: int  # bytes

    def from_column(self, column: int) -> "Rows":
        return Rows(self.base.plus(2 * column), self.pitch)


class BoxLayout(NamedTuple):
    """A tensor map without its address. Innermost first; the first stride, one element, is implied."""

    sizes: tuple[int, ...]
    pitches: tuple[int, ...]  # bytes
    box: tuple[int, ...]
    fetched: int = 256  # bytes of a row that L2 reads from memory at once: 128 or 256


class TensorMap(NamedTuple):
    base: Ref
    layout: BoxLayout


class Launch(NamedTuple):
    spec: KernelSpec
    blocks: int
    params: tuple[Any, ...]  # a `spec.params`
    maps: tuple[TensorMap, ...] = ()
    overlap: bool = True  # it may start before the previous launch has ended
    cluster: int = 1
    teams: int = 1  # each of `blocks` blocks

    @property
    def values(self) -> list[Any]:
        return flatten(self.params)


@dataclass
class Plan:
    launches: list[Launch] = field(default_factory=list)
    # What the runtime allocates, unless the caller passed a tensor of that name.
    tensors: Outputs = field(default_factory=dict)

    def output(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Ref:
        self.tensors[name] = (shape, dtype)
        return Ref(name)

    def outputs(self, outputs: Outputs) -> dict[str, Ref]:
        return {name: self.output(name, *form) for name, form in outputs.items()}

    def scratch(self, size: int, pool: str = WORKSPACE) -> Ref:
        offset = self.scratch_bytes(pool)
        self.tensors[pool] = ((offset + round_up(size, _ALIGNMENT),), torch.uint8)
        return Ref(pool, offset)

    def scratch_bytes(self, pool: str = WORKSPACE) -> int:
        return self.tensors[pool][0][0] if pool in self.tensors else 0


def optional_ref(operands: Operands, name: str) -> Ref | int:
    return Ref(name) if name in operands else 0
