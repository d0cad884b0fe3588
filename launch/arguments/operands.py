"""All that a check or a plan may know about a tensor: everything but its address and its values."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from launch.arguments.checks import INT32_LIMIT

HALVES = (torch.bfloat16, torch.float16)
FLOATS = (torch.float32, *HALVES)
INTEGERS = (torch.int32, torch.int64)
ALIGNMENT = 16  # bytes in the kernels' widest access

Sizes = Mapping[str, int | None]  # the name of each dimension, with its size, or None where any will do


class Operand(NamedTuple):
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

    def expect(self, shape: Sizes, dtypes: Collection[torch.dtype]) -> "Operand":
        self.expect_dtype(dtypes)
        if not self._has(shape):
            wanted = ", ".join(name if size is None else f"{name}={size}" for name, size in shape.items())
            raise ValueError(f"{self.name} has shape {list(self.shape)}; it must be [{wanted}]")
        return self

    def expect_one_of(self, shapes: Sequence[Sizes], dtypes: Collection[torch.dtype]) -> "Operand":
        """Accepts any of the shapes. An error describes the first of them that has as many dimensions."""
        alike = [shape for shape in shapes if len(shape) == len(self.shape)] or shapes
        return self.expect(next(filter(self._has, alike), alike[0]), dtypes)

    def expect_scalar(self, dtypes: Collection[torch.dtype]) -> "Operand":
        return self.expect({"one element": 1} if self.shape else {}, dtypes)

    def expect_dense_last(self) -> "Operand":
        if self.shape[-1] > 1 and self.strides[-1] != 1:
            raise ValueError(
                f"{self.name} has strides {list(self.strides)}; its last dimension must be contiguous"
            )
        return self

    def expect_contiguous(self) -> "Operand":
        """Raises unless this vector or matrix has no gaps."""
        if len(self.shape) > 1 and self.shape[0] > 1 and self.strides[0] != self.shape[1]:
            raise ValueError(f"{self.name} has strides {list(self.strides)}; it must be contiguous")
        return self.expect_dense_last()

    def expect_aligned(self) -> "Operand":
        """Raises unless every row starts on a multiple of 16 bytes."""
        outer = [stride for size, stride in zip(self.shape[:-1], self.strides, strict=False) if size > 1]
        if self.misalignment or any(stride * self.dtype.itemsize % ALIGNMENT for stride in outer):
            raise ValueError(
                f"{self.name} has strides {list(self.strides)} and starts {self.misalignment} bytes past "
                "a multiple of 16; every row must start on one"
            )
        return self

    def expect_int32_span(self) -> "Operand":
        """Raises unless the kernels can index it in 32 bits."""
        extents = zip(self.shape, self.strides, strict=True)
        if sum(max(1, size - 1) * stride for size, stride in extents) >= INT32_LIMIT:
            raise ValueError(
                f"{self.name} has strides {list(self.strides)}; it must span fewer than 2**31 elements"
            )
        return self

    def expect_distinct_elements(self) -> "Operand":
        """Raises if two of its elements could have the same address, as an output's must not."""
        reach = 1
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride < reach and 0 not in self.shape:
                raise ValueError(
                    f"{self.name} has strides {list(self.strides)}; its elements must not overlap"
                )
            reach += stride * (size - 1)
        return self

    def _has(self, shape: Sizes) -> bool:
        if len(self.shape) != len(shape):
            return False
        for size, wanted in zip(self.shape, shape.values(), strict=True):
            if wanted is not None and size != wanted:
                return False
        return True


class Operands(dict[str, Operand]):
    """A call's tensor arguments by name, without those that were None."""

    def __missing__(self, name: str) -> Operand:
        raise TypeError(f"{name} is None; it must be a torch.Tensor")

    def optional(self, name: str, shape: Sizes, dtypes: Collection[torch.dtype]) -> Operand | None:
        """Returns the argument, after checking it, or None if it was not given."""
        return self[name].expect(shape, dtypes) if name in self else None

    def optional_vector(self, name: str, shape: Sizes, dtypes: Collection[torch.dtype]) -> Operand | None:
        """Does the same for an argument whose last dimension must be contiguous."""
        return self[name].expect(shape, dtypes).expect_dense_last() if name in self else None

    def optional_scalar(self, name: str, dtypes: Collection[torch.dtype]) -> Operand | None:
        return self[name].expect_scalar(dtypes) if name in self else None


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_name_of(operand: Operand | None) -> str | None:
    return None if operand is None else operand.dtype_name


def is_traced() -> bool:
    """Returns whether `torch.compile` or a dispatch mode sees the calls, so tensors may have no address."""
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0


def _address_of(name: str, tensor: object) -> int:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a torch.Tensor")
    try:
        return tensor.data_ptr()
    except RuntimeError as error:  # it is sparse, say
        raise TypeError(f"{name} is not a dense tensor in memory: {error}") from None


def operands_of(tensors: Mapping[str, Any]) -> Operands:
    """Describes the arguments that are not None, and checks that they are tensors on one device."""
    operands, first = Operands(), None
    for name, tensor in tensors.items():
        if tensor is not None:
            misalignment = _address_of(name, tensor) % ALIGNMENT
            operand = Operand(name, tensor.shape, tensor.stride(), tensor.dtype, tensor.device, misalignment)
            operands[name], first = operand, first or operand
            if operand.device != first.device:
                raise ValueError(f"{name} is on {operand.device}, but {first.name} is on {first.device}")
    return operands


def describe(tensors: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, int]]:
    """Returns a key that determines `operands_of(tensors)` on a GPU, and each tensor's address.

    Every call runs this, so it does as little as it can.
    """
    key: list[Any] = []
    addresses = {}
    try:
        for name, tensor in tensors.items():
            if tensor is not None:
                address = addresses[name] = tensor.data_ptr()
                key += name, tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device(), address & 15
    except (AttributeError, RuntimeError):
        operands_of(tensors)  # which names the argument
        raise
    return tuple(key), addresses
