"""Finds tensors that have a shape but no memory, whose launch would be a fatal fault on the GPU."""

from typing import Any

from torch import Tensor

# A tensor with no memory gives its offset as its address, and no offset is as large as this.
SURELY_MAPPED = 2**40


def _lacks_memory(tensor: Tensor) -> bool:
    offset = tensor.storage_offset() * tensor.element_size()
    return tensor.data_ptr() == offset and tensor.numel() > 0 and not tensor.is_meta


def _with_memory(name: str, tensor: Tensor) -> Tensor:
    from torch.distributed._functional_collectives import AsyncCollectiveTensor  # slow to import

    if isinstance(tensor, AsyncCollectiveTensor):
        tensor = tensor.trigger_wait()  # the current stream waits, and not the host
    if not _lacks_memory(tensor):
        return tensor
    if hasattr(tensor, "to_local"):
        raise TypeError(f"{name} is a {type(tensor).__name__}; pass this rank's part, {name}.to_local()")
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise TypeError(f"{name} is a {type(tensor).__name__}, which has no memory; pass a plain tensor")
    raise ValueError(f"{name} has shape {list(tensor.shape)}, but its storage has been freed")


def ensure_memory(tensors: dict[str, Any]) -> bool:
    """Replaces each pending result of a collective with its tensor, and raises for any other with no memory.

    Returns whether it replaced any.
    """
    lacking = [name for name, tensor in tensors.items() if tensor is not None and _lacks_memory(tensor)]
    for name in lacking:
        tensors[name] = _with_memory(name, tensors[name])
    return bool(lacking)
