"""Specs of the routing and sorting kernels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

from cute_kernels.specs.base import WARP, Accesses, Address, Float, Int, Long, SimpleSpec
from cute_kernels.specs.quantize import QuantizeParams, QuantizeSpec

MAX_EXPERTS = 1024
MAX_TOP_K = 32  # a lane for each choice
MAX_GROUPS = 32  # a lane for each group
COUNTERS = 32  # one for each GEMM launch that can follow a sort, and the last for GEMM1's handover
SCORINGS = ("softmax", "sigmoid", "sqrt_softplus")
GROUP_SCORINGS = ("top2", "max")
SharedSlot = Literal["plain", "gated"]
LARGEST_LOGIT = 3.4028234663852886e38  # the largest finite fp32


@dataclass(frozen=True)
class RoutingRule:
    """How one token's logits become expert ids and weights."""

    experts: int
    top_k: int
    scoring: str
    renormalize: bool
    groups: int
    top_groups: int
    logits_dtype: str
    bias_dtype: str | None
    group_scoring: str = "top2"


class RouteParams(NamedTuple):
    tokens: Int
    ids: Address  # [tokens, top_k]
    weights: Address  # [tokens, top_k]
    logits: Address = 0  # [tokens, experts]
    logits_token_stride: Long = 0
    logits_expert_stride: Long = 0
    bias: Address = 0  # [experts]
    scale: Float = 1.0


@dataclass(frozen=True)
class RouteSpec(SimpleSpec):
    """Routes the tokens and does nothing else, with a warp for each."""

    entry: ClassVar[str] = "cute_kernels.routing.route:route"
    params: ClassVar[type] = RouteParams

    rule: RoutingRule

    def accesses(self, params: RouteParams, maps: Sequence[Any]) -> Accesses:
        return Accesses([params.ids, params.weights])


@dataclass(frozen=True)
class Choices:
    """Where each token's experts come from, and which of them this GPU serves."""

    experts: int
    local_experts: int  # with the shared one, which is the last
    top_k: int  # a token's slots, with the shared expert's, which is the last
    ids_dtype: str
    weights_dtype: str
    map_dtype: str | None
    live_tokens_dtype: str | None
    rule: RoutingRule | None  # if given, the choices are first made from logits
    has_padding: bool = False
    # The shared expert's slot has a weight of 1, or its token's gate. With an expert map, it is served
    # where the token's first choice is, and so by one rank.
    shared_slot: SharedSlot | None = None

    @property
    def routed_slots(self) -> int:
        """Returns how many of a token's slots are choices of its router."""
        return self.top_k - 1 if self.shared_slot else self.top_k

    @property
    def routed_experts(self) -> int:
        """Returns how many of the local experts a router can choose."""
        return self.local_experts - 1 if self.shared_slot else self.local_experts


class ChoiceParams(NamedTuple):
    """A slot is one of a token's choices: `token * top_k + choice`. A row is its sorted position."""

    route: RouteParams
    ids_token_stride: Long
    ids_choice_stride: Long
    weights_token_stride: Long
    weights_choice_stride: Long
    expert_map: Address  # [experts]: the local id of each expert
    live_tokens: Address  # one integer: later tokens go to no expert
    padding: Address = 0  # bool [tokens]: those that are flagged go to no expert
    gates: Address = 0  # fp32 [tokens]
    expert_load: Address = 0  # if not 0, int32 [experts], to which every choice of a live token is added


class SortParams(NamedTuple):
    choices: ChoiceParams
    block_tokens: Int
    histograms: Address  # int32 [blocks, bins], from the "count" phase to the "place" phase
    offsets: Address  # int32 [bins]: each bin's first row
    token_of_row: Address  # int32 [slots]
    weight_of_row: Address  # float32 [slots]
    row_of_slot: Address  # int32 [slots], -1 if the slot is skipped
    counters: Address  # if not 0, `COUNTERS` int32s to zero
    blocks: Int  # that sort. Any others quantise.
    quantize: QuantizeParams


@dataclass(frozen=True)
class SortSpec(SimpleSpec):
    """A stable counting sort: "whole", or "count" then "place".

    If it routes too, it is one block, with a warp for each token.
    """

    entry: ClassVar[str] = "cute_kernels.routing.sort:sort"
    params: ClassVar[type] = SortParams
    warps: ClassVar[int] = 16
    threads = WARP * warps

    phase: Literal["whole", "count", "place"]
    choices: Choices
    quantize: QuantizeSpec | None = None

    @property
    def bins(self) -> int:
        """Returns the number of bins: one for each local expert, and a last one for skipped slots."""
        return self.choices.local_experts + 1

    @property
    def smem_bytes(self) -> int:
        return 4 * (self.warps * (self.bins + 1) + 2 * self.bins)

    def accesses(self, params: SortParams, maps: Sequence[Any]) -> Accesses:
        order = [
            params.offsets,
            params.token_of_row,
            params.weight_of_row,
            params.row_of_slot,
            params.counters,
        ]
        writes = [params.histograms] if self.phase == "count" else [*order, params.choices.expert_load]
        if self.choices.rule:
            writes += [params.choices.route.ids, params.choices.route.weights]
        if self.quantize:
            writes += self.quantize.accesses(params.quantize, maps).writes
        return Accesses(writes)
