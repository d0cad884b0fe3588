"""The contract between a kernel and the code that compiles and launches it."""

import functools
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Protocol, get_type_hints

ARCHITECTURES = ("sm_90a", "sm_100a", "sm_103a")
VECTOR = 8  # 16-bit elements in one 16-byte access

# A kernel's parameters are a NamedTuple of these, or of more such tuples. Its fields hold DSL values on
# the device, and numbers or symbolic addresses in a plan. The tag is the field's `struct` code.
Address = Annotated[Any, "q"]
Long = Annotated[Any, "q"]
Int = Annotated[Any, "i"]
Float = Annotated[Any, "f"]


class KernelSpec(Protocol):
    """A frozen dataclass whose fields determine a cubin."""

    entry: ClassVar[str]  # "module:function"; it takes the spec, its tensor maps and its `params`
    params: ClassVar[type]
    tensor_maps: ClassVar[int]

    @property
    def architectures(self) -> tuple[str, ...]:
        """That it compiles for."""

    @property
    def threads(self) -> int:
        """Threads in a block."""

    @property
    def blocks_per_sm(self) -> int:
        """Blocks that must fit on one SM, which caps the registers."""

    @property
    def shared_bytes(self) -> int:
        """Dynamic shared memory of a block."""


class PortableSpec:
    """Defaults for a kernel that needs neither tensor cores nor tensor maps."""

    tensor_maps: ClassVar[int] = 0
    architectures = ARCHITECTURES
    threads = 128
    blocks_per_sm = 1

    @property
    def shared_bytes(self) -> int:
        return 0


def make_params(params: type, value_of: Callable[[str], Any]) -> Any:
    """Gives each field a value, from its `struct` code."""
    hints = get_type_hints(params, include_extras=True).values()
    return params(
        *(
            value_of(*h.__metadata__) if hasattr(h, "__metadata__") else make_params(h, value_of)
            for h in hints
        )
    )


def flatten(params: tuple[Any, ...]) -> list[Any]:
    """The values, in the order in which the kernel takes them."""
    return [leaf for field in params for leaf in (flatten(field) if isinstance(field, tuple) else [field])]


@functools.cache
def param_codes(params: type) -> list[str]:
    return flatten(make_params(params, str))


def ceil_div(value: Any, step: Any) -> Any:
    """For non-negative integers, on the host or the device."""
    return (value + (step - 1)) // step


def round_up(value: Any, step: Any) -> Any:
    return ceil_div(value, step) * step
