"""Loads block FP8 where equal tensor-parallel shards would split a scale block.

A block's scale covers 128 columns of `w2`, which the kernels multiply together. Ranks may hold any of an
expert's intermediate columns, so each gets whole blocks and then a part of one, as from `shard_experts`.
"""

from typing import Any

from torch import Tensor

from cute_kernels.specs.base import ceil_div
from cute_kernels.specs.formats import SCALE_BLOCK
from launch.formats.fp8 import FP8_BLOCK


def _spans(intermediate: int, rank: int, world: int) -> list[range]:
    return [span for span in FP8_BLOCK.granularity.deal(intermediate, rank, world) if span]


def widest_share(intermediate: int, world: int) -> int:
    """Returns the most columns that a rank gets. The others pad theirs to that with zeros."""
    if world == 1:
        return intermediate
    shares = [sum(map(len, _spans(intermediate, rank, world))) for rank in range(world)]
    if sum(shares) != intermediate:
        raise ValueError(f"I={intermediate} cannot be dealt to {world} ranks in shares of 16 columns")
    return max(shares)


def load_share(
    moe: Any,
    shard_dim: int,
    expert_data: Tensor,
    shard_id: str,
    loaded_weight: Tensor,
    tp_rank: int,
    is_scale: bool = False,
) -> None:
    """Stands in for `RoutedExperts._load_model_weight_or_group_weight_scale`."""
    if shard_id != "w2" and moe.is_act_and_mul:
        gate, up = expert_data.chunk(2, shard_dim)
        expert_data = gate if shard_id == "w1" else up
    step, filled = SCALE_BLOCK if is_scale else 1, 0
    for span in _spans(moe.intermediate_size, tp_rank, moe.tp_size):
        first = span.start // step
        count = ceil_div(span.stop, step) - first
        expert_data.narrow(shard_dim, filled, count).copy_(loaded_weight.narrow(shard_dim, first, count))
        filled += count
