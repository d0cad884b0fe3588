"""Specs of the kernel that orders rows which arrive in a padded batch for each expert."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from cute_kernels.specs.base import Accesses, Address, Int, Long, SimpleSpec


class BatchScaleParams(NamedTuple):
    """The scales of quantised input, which are copied from any layout to the one that GEMM1 gathers from."""

    blocks: Int = 0  # scales in a row, or 0 if there are none
    source: Address = 0  # float32 [experts, capacity, blocks]
    expert_stride: Long = 0
    row_stride: Long = 0
    block_stride: Long = 0
    packed: Address = 0  # the same, contiguous


class BatchOrderParams(NamedTuple):
    """A token is a place in a batch: `expert * capacity + index`. The results are those of the sort."""

    counts: Address  # int32 [experts]: the tokens of each batch that are not padding
    experts: Int
    capacity: Int
    offsets: Address
    token_of_row: Address
    row_of_slot: Address
    counters: Address
    scales: BatchScaleParams


@dataclass(frozen=True)
class BatchOrderSpec(SimpleSpec):
    """Turns the batches' counts into the sort's results, with a block for each expert."""

    entry: ClassVar[str] = "cute_kernels.routing.batches:order_batches"
    params: ClassVar[type] = BatchOrderParams
    threads = 512

    def accesses(self, params: BatchOrderParams, maps: Sequence[Any]) -> Accesses:
        order = [params.offsets, params.token_of_row, params.row_of_slot, params.counters]
        return Accesses([*order, params.scales.packed])
