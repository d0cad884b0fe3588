"""vLLM's compiled MoE operators: Marlin's GEMM, and the sorts that it and Humming are served with."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.peers.archives import FOUR_BIT, MOE_LIBRARY, unpacked
from benchmarks.peers.contenders import wheel
from cute_kernels.specs.base import round_up


class Blocks(NamedTuple):
    """Slots in blocks of one expert each. The names are those of Humming's arguments."""

    sorted_ids: Tensor
    expert_ids: Tensor
    num_tokens_padded: Tensor


@functools.cache
def operators() -> Any:
    torch.ops.load_library(unpacked(FOUR_BIT) / MOE_LIBRARY)
    return torch.ops._moe_C


@functools.cache
def _aligner() -> Callable[..., tuple[Tensor, ...]]:
    name = "moe_align_block_size"
    file = wheel.definitions(f"fused_moe/{name}.py", name, FOUR_BIT, ops=operators(), round_up=round_up)
    return getattr(file, name)


def sort_into_blocks(topk_ids: Tensor, experts: int, block_rows: int) -> Blocks:
    return Blocks(*_aligner()(topk_ids, block_rows, experts, ignore_invalid_experts=True))


def row_sorter(topk_ids: Tensor, experts: int) -> Callable[[], tuple[Tensor, Tensor]]:
    """Returns a call that finds each expert's first row and each slot's row, with no padding."""
    slots = torch.arange(topk_ids.numel(), dtype=torch.int32, device=topk_ids.device).view(topk_ids.shape)
    scratch_bytes = operators().moe_permute_sort_workspace_size(topk_ids.numel(), experts)

    def sort() -> tuple[Tensor, Tensor]:
        offsets = slots.new_empty(experts + 1, dtype=torch.int64)
        row_of_slot, *temporaries = (torch.empty_like(slots) for _ in range(4))
        scratch = slots.new_empty(scratch_bytes, dtype=torch.int8)
        operators().moe_prepare_scatter(
            topk_ids, slots, None, experts, experts, offsets, row_of_slot, scratch, *temporaries
        )
        return offsets, row_of_slot

    return sort
