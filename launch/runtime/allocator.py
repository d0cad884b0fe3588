"""Allocates a call's results and scratch.

Torch's allocator keeps scratch apart between streams, and alive for as long as a graph is.
"""

from typing import Any

import torch
from torch._C._dynamo.guards import _empty_strided_cuda  # type: ignore[attr-defined]

from cute_kernels.specs.base import round_up
from launch.arguments.names import COPIES, WORKSPACE, Outputs

_COARSEST_STEP = 2**30


def _rounded(size: int) -> int:
    """Returns the next power of two, or whole GiB. Torch would keep a block of every size that it saw."""
    return round_up(size, min(_COARSEST_STEP, 1 << (size - 1).bit_length()))


def _allocation(name: str, shape: tuple[int, ...], dtype: torch.dtype) -> tuple[Any, ...]:
    if name in (WORKSPACE, COPIES):
        shape = (_rounded(*shape),)
    strides = (1,) if len(shape) == 1 else (max(1, shape[1]), 1)
    return name, tuple(shape), strides, dtype


class Allocator:
    """Makes the same vectors and matrices for every call of one plan."""

    def __init__(self, wanted: Outputs, device: torch.device) -> None:
        self._device = device
        self._gpu = device.index if device.type == "cuda" else None
        self._wanted = [_allocation(name, *form) for name, form in wanted.items()]

    def add_to(self, tensors: dict[str, torch.Tensor], addresses: dict[str, int]) -> None:
        is_current = self._gpu is not None and self._gpu == torch._C._cuda_getDevice()
        for name, shape, strides, dtype in self._wanted:
            if is_current:  # as Inductor does: it takes half the time, but has no device argument
                tensor = _empty_strided_cuda(shape, strides, dtype)
            else:
                tensor = torch.empty(shape, dtype=dtype, device=self._device)
            tensors[name], addresses[name] = tensor, tensor.data_ptr()
