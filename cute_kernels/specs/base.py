"""The contract between a kernel and the code that compiles and launches it."""

import functools
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar, NamedTuple, Protocol, get_type_hints

WARP = 32
WARPGROUP = 4 * WARP
VECTOR = 8  # 16-bit elements in one 16-byte access
LINE_BYTES = 128  # of L2
SM_REGISTERS = 2**16
SM_SMEM_BYTES = 228 * 1024
RESERVED_SMEM_BYTES = 1024  # which the driver takes for every block

# A kernel's parameters are a NamedTuple of these, or of more such tuples. Its fields hold DSL values on
# the device, and numbers or symbolic addresses in a plan. The tag is the field's `struct` code.
# Throughout, a pitch counts bytes and a stride counts elements.
Address = Annotated[Any, "q"]
Long = Annotated[Any, "q"]
Int = Annotated[Any, "i"]
Float = Annotated[Any, "f"]


class Accesses(NamedTuple):
    """A launch's side of programmatic dependent launch (PDL), as addresses among its parameters.

    Under PDL a kernel starts while earlier ones are still running, and `griddepcontrol.wait` then waits for
    them. A plan refuses a launch that could touch, before that wait, what an unfinished launch writes.
    """

    writes: Sequence[Any]
    before_wait: Sequence[Any] = ()  # what it reads or writes ahead of its wait
    releases_after_wait: bool = False  # its successor starts only once all of its predecessors have ended


class KernelSpec(Protocol):
    """A frozen dataclass whose fields determine a cubin."""

    entry: ClassVar[str]  # "module:function"; it takes the spec, its tensor maps and its `params`
    params: ClassVar[type]
    tensor_maps: ClassVar[int]

    def __hash__(self) -> int: ...

    @property
    def threads(self) -> int:
        """Returns the number of threads in a block."""

    @property
    def blocks_per_sm(self) -> int:
        """Returns how many blocks must fit on one SM, which caps the registers of a thread."""

    @property
    def smem_bytes(self) -> int:
        """Returns the bytes of dynamic shared memory in a block."""

    @property
    def keeps_most_smem(self) -> bool:
        """Returns whether its SMs must be set to their most shared memory, and so to their least L1.

        An SM is otherwise set to what this kernel needs, and another kernel's block may not fit beside it.
        """

    def accesses(self, params: Any, maps: Sequence[Any]) -> Accesses:
        """Returns what a launch touches, given its parameters and the addresses of its tensor maps."""


class SimpleSpec:
    """Supplies the defaults of a kernel that has no tensor maps, and runs on every architecture."""

    tensor_maps: ClassVar[int] = 0
    threads = WARPGROUP
    blocks_per_sm = 1
    keeps_most_smem = False

    @property
    def smem_bytes(self) -> int:
        return 0


def smem_budget(blocks_per_sm: int) -> int:
    """Returns the most bytes of shared memory that each of so many resident blocks can have."""
    return SM_SMEM_BYTES // blocks_per_sm - RESERVED_SMEM_BYTES


def make_params(params: type, value_of: Callable[[str], Any]) -> Any:
    """Returns an instance of `params` in which each value is made from its field's `struct` code."""
    hints = get_type_hints(params, include_extras=True).values()
    return params(
        *(
            value_of(*h.__metadata__) if hasattr(h, "__metadata__") else make_params(h, value_of)
            for h in hints
        )
    )


def flatten(params: tuple[Any, ...]) -> list[Any]:
    """Returns the values of nested parameters, in the order in which the kernel takes them."""
    values = []
    for field in params:
        if isinstance(field, tuple):
            values += flatten(field)
        else:
            values.append(field)
    return values


@functools.cache
def param_codes(params: type) -> list[str]:
    """Returns the `struct` code of each value that the kernel takes."""
    return flatten(make_params(params, str))


@functools.cache
def param_paths(params: type) -> list[str]:
    """Returns the dotted name of each value that the kernel takes, such as "matmul.order.offsets"."""
    paths = []
    for name, hint in get_type_hints(params, include_extras=True).items():
        paths += [name] if hasattr(hint, "__metadata__") else [f"{name}.{path}" for path in param_paths(hint)]
    return paths


def ceil_div(value: Any, step: Any) -> Any:
    """Divides non-negative integers and rounds up, on the host or the device."""
    return (value + (step - 1)) // step


def round_up(value: Any, step: Any) -> Any:
    return ceil_div(value, step) * step
