"""Specs of the kernels that pack tokens into the messages of an all-to-all.

Their `Choices` treat ranks as the local experts: the map gives each expert's rank. A token has a slot for
each rank that it can go to. Its ranks fill the first slots in ascending order, and the others hold -1.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from cute_kernels.specs.base import WARP, Accesses, Address, Int, Long, SimpleSpec
from cute_kernels.specs.formats import ActivationFormat
from cute_kernels.specs.matmul import InputScaleParams
from cute_kernels.specs.routing import ChoiceParams, Choices

LANE_VECTORS = 4  # of 16 bytes, that a thread loads together
WARP_BYTES = 16 * LANE_VECTORS * WARP
MOST_WARPS = 32  # in a block, and on an SM at 64 registers for each thread
MAX_RANKS = MOST_WARPS * WARP
RUN_TOKENS = 32  # a bit for each, in one word
MOST_PART_RUNS = 32


def rank_slots(world: int, top_k: int) -> int:
    """Returns the most ranks that one token can go to."""
    return min(world, top_k)


class Tally(NamedTuple):
    """Which tokens go to which rank, by runs of 32 tokens and by parts of some runs."""

    parts: Int = 0
    part_runs: Int = 0
    # int32 [runs, world, 2]: the tokens of the part's earlier runs that go to a rank, and a bit for each of
    # this run's that does.
    runs: Address = 0
    starts: Address = 0  # int32 [parts, world + 1]: a part's messages to all lower ranks


class TallyParams(NamedTuple):
    choices: ChoiceParams
    tally: Tally


@dataclass(frozen=True)
class TallySpec(SimpleSpec):
    """Makes the tally, with a block for each part. It has a thread for each rank, and some to spare."""

    entry: ClassVar[str] = "cute_kernels.routing.tally:tally_ranks"
    params: ClassVar[type] = TallyParams
    threads = MAX_RANKS

    choices: Choices

    @property
    def smem_bytes(self) -> int:
        return 4 * (MOST_WARPS + MOST_PART_RUNS * self.choices.local_experts)

    def accesses(self, params: TallyParams, maps: Sequence[Any]) -> Accesses:
        return Accesses([params.tally.runs, params.tally.starts])


class PackParams(NamedTuple):
    choices: ChoiceParams
    x: Address
    x_pitch: Long
    x_bytes: Int  # in a row
    given_scales: InputScaleParams  # if x is quantised already
    scales: Int  # in a message
    wave_blocks: Int  # that run at once. Only the first wave can start before the previous launch has ended.
    messages: Address
    pitch: Long
    ids_offset: Int  # bytes into a message. The weights follow the ids.
    scales_offset: Int
    row_of_slot: Address  # int32 [tokens, slots]: the message of each slot, or -1
    capacity: Int = 0  # messages for each rank, unless the sizes are exact
    tally: Tally = Tally()  # with exact sizes
    counts: Address = 0  # with exact sizes, int32 [world, 2]: each rank's messages, and this rank's tokens
    shared_ids: Address = 0  # if not 0, int32 [tokens] and fp32 [tokens]: the choices of a shared expert
    shared_weights: Address = 0


@dataclass(frozen=True)
class PackSpec(SimpleSpec):
    """Reads a token once, with a block for each, and writes a message to each of its ranks.

    With exact sizes, messages lie in the order of their ranks and then of their tokens, with no gaps.
    Otherwise token t has message t of every rank, and there is a block for each t up to the capacity. Every
    such message gets ids, so that a rank can tell which are its own.
    """

    entry: ClassVar[str] = "cute_kernels.rows.pack:pack"
    params: ClassVar[type] = PackParams

    choices: Choices
    warps: int
    exact: bool
    dtype: str = "bfloat16"  # of x, which matters only if it is to be quantised
    target: ActivationFormat | None = None

    @property
    def threads(self) -> int:  # type: ignore[override]
        return WARP * self.warps

    @property
    def blocks_per_sm(self) -> int:  # type: ignore[override]
        return MOST_WARPS // self.warps

    @property
    def smem_bytes(self) -> int:
        return 4 * self.warps if self.target and not self.target.by_block else 0

    def accesses(self, params: PackParams, maps: Sequence[Any]) -> Accesses:
        places = params.row_of_slot, params.counts
        shared = params.shared_ids, params.shared_weights
        return Accesses([params.messages, *places, params.choices.expert_load, *shared])
