"""Small tables that kernels read, and that no caller passed in.

A server may zero or unmap torch's memory while it sleeps, and then restore only the tensors that it knows.
So these lie where the kernels' code does: in the driver's own memory, unchanged for the life of the process.
"""

import functools
from types import SimpleNamespace

import torch
from cuda.bindings import driver as cu

from launch.runtime import driver


def int32_constant(values: tuple[int, ...], device: torch.device) -> torch.Tensor:
    """Returns a tensor of the values, which others may share, and so must never be written."""
    if device.type != "cuda":
        return torch.tensor(values, dtype=torch.int32, device=device)
    return _on_gpu(values, device)


@functools.cache
def _on_gpu(values: tuple[int, ...], device: torch.device) -> torch.Tensor:
    source = torch.tensor(values, dtype=torch.int32, device="cpu")
    address = driver.checked(driver.device(device.index).in_primary_context(cu.cuMemAlloc, source.nbytes))
    interface = {"shape": (len(values),), "typestr": "<i4", "data": (int(address), False), "version": 2}
    tensor = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)
    return tensor.copy_(source)  # which returns once it is done
