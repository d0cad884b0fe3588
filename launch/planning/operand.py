"""A tensor argument as the planner sees it, and the checks that every kind of argument shares."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch

HALVES = (torch.bfloat16, torch.float16)
FLOATS = (torch.float32, *HALVES)
INTEGERS = (torch.int32, torch.int64)
INT32_LIMIT = 2**31


class Operand(NamedTuple):
    """All about a tensor but its address and its values."""

    name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    misalignment: int  # bytes past a multiple of 16

    @property
    def dtype_name(self) -> str:
        return dtype_name(self.dtype)

    def expect_dtype(self, dtypes: Collection[torch.dtype]) -> "Operand":
        if self.dtype not in dtypes:
            wanted = " or ".join(map(dtype_name, dtypes))
            raise TypeError(f"{self.name} is {self.dtype_name}; it must be {wanted}")
        return self

    def expect(self, shape: Mapping[str, int | None], dtypes: Collection[torch.dtype]) -> "Operand":
        """`shape` names each dimension, with its size, or None where any will do."""
        self.expect_dtype(dtypes)
        sizes = zip(self.shape, shape.values(), strict=False)
        if len(self.shape) != len(shape) or any(want not in (None, size) for size, want in sizes):
            wanted = ", ".join(name if size is None else f"{name}={size}" for name, size in shape.items())
            raise ValueError(f"{self.name} has shape {list(self.shape)}; it must be [{wanted}]")
        return self

    def expect_dense_last(self) -> "Operand":
        if self.shape[-1] > 1 and self.strides[-1] != 1:
            raise ValueError(
                f"{self.name} has strides {list(self.strides)}; its last dimension must be contiguous"
            )
        return self

    def expect_contiguous(self) -> "Operand":
        """Of a matrix."""
        if self.shape[0] > 1 and self.strides[0] != self.shape[1]:
            raise ValueError(f"{self.name} has strides {list(self.strides)}; it must be contiguous")
        return self.expect_dense_last()

    def expect_aligned(self) -> "Operand":
        """Every row starts on a multiple of 16 bytes."""
        outer = [stride for size, stride in zip(self.shape[:-1], self.strides, strict=False) if size > 1]
        if self.misalignment or any(stride * self.dtype.itemsize % 16 for stride in outer):
            raise ValueError(
                f"{self.name} has strides {list(self.strides)} and starts {self.misalignment} bytes past "
                "a multiple of 16; every row must start on one"
            )
        return self


Operands = Mapping[str, Operand]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_traced() -> bool:
    """Whether `torch.compile` or a dispatch mode sees the calls, so that tensors may have no address."""
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0


def describe(tensors: Mapping[str, Any]) -> tuple[tuple[tuple[Any, ...], ...], dict[str, int]]:
    """The fields of an `Operand`, and the address, of each argument that is not None.

    Every call runs this, so it builds plain tuples.
    """
    signature, addresses = [], {}
    for name, tensor in tensors.items():
        if tensor is not None:
            if not isinstance(tensor, torch.Tensor):
                raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a torch.Tensor")
            try:
                address = addresses[name] = tensor.data_ptr()
            except RuntimeError as error:  # it is sparse, say
                raise TypeError(f"{name} is not a dense tensor in memory: {error}") from None
            signature.append((name, tensor.shape, tensor.stride(), tensor.dtype, tensor.device, address & 15))
    return tuple(signature), addresses


class _Given(dict[str, Operand]):
    def __missing__(self, name: str) -> Operand:
        raise TypeError(f"{name} is None; it must be a torch.Tensor")


def to_operands(signature: tuple[tuple[Any, ...], ...]) -> Operands:
    """Checks that all are on one device. Looking up one that was None raises a TypeError."""
    operands = [Operand(*fields) for fields in signature]
    for operand in operands:
        if operand.device != operands[0].device:
            first = operands[0]
            raise ValueError(f"{operand.name} is on {operand.device}, but {first.name} is on {first.device}")
    return _Given({operand.name: operand for operand in operands})


def operands_of(tensors: Mapping[str, Any]) -> Operands:
    return to_operands(describe(tensors)[0])


def optional_dtype(operands: Operands, name: str) -> str | None:
    return operands[name].dtype_name if name in operands else None


def expect_scalar(operand: Operand, dtypes: Collection[torch.dtype]) -> None:
    operand.expect({"one element": 1} if operand.shape else {}, dtypes)


def expect_integer(name: str, value: object, low: int, high: int = INT32_LIMIT - 1) -> None:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name}={value!r}; it must be an int")
    if not low <= value <= high:
        raise ValueError(f"{name}={value}; it must be from {low} to {high}")


def expect_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name}={value!r}; it must be one of {', '.join(map(repr, choices))}")


def expect_type(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a launch.{kind.__name__}")
