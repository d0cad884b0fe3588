"""Specs of the fused allreduce: where its input comes from, how ranks trade it, and what follows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

from cute_kernels.specs.base import (
    VECTOR,
    Accesses,
    Address,
    Float,
    Int,
    Long,
    SimpleSpec,
    ceil_div,
    round_up,
)

STRATEGIES = ("one_shot", "two_shot", "one_shot_pull", "two_shot_pull")
QUANTS = ("fp8_static", "fp8_token", "fp8_block", "nvfp4", "nvfp4_swizzled")
GIVEN_SCALE = ("fp8_static", "nvfp4", "nvfp4_swizzled")  # these take a `quant_scale`
MAX_WORLD = 8
MAX_CLUSTER = 8
MAX_HIDDEN = MAX_CLUSTER * 512 * VECTOR

BUFFERS = 3
UNIT_BYTES = 512  # ranks trade units: one vector from each lane of a warp
EMPTY = 0x80008000 - 2**32  # a word that has not arrived: two negative zeros
STATE_WORDS = 4  # the buffer in use, the units that the last call used, finished blocks, and failure


def row_geometry(hidden: int) -> tuple[int, int]:
    """Returns the threads of a block and the blocks of a cluster that give each vector of a row a thread."""
    vectors = hidden // VECTOR
    threads = 64 if vectors <= 128 else next(n for n in (128, 256, 512) if n * MAX_CLUSTER >= vectors)
    return threads, max(2, ceil_div(vectors, threads))


@dataclass(frozen=True)
class Source:
    """A rank's input: x itself, the sum of GEMM2's sorted rows, or a weighted sum over slots of x."""

    kind: Literal["tensor", "sorted", "dense"]
    shared: bool = False
    top_k: int = 0
    weights_dtype: str | None = None
    ids_dtype: str | None = None
    active_dtype: str | None = None


@dataclass(frozen=True)
class Exchange:
    world: int
    two_shot: bool
    pull: bool  # a rank writes its own buffer and reads its peers', and not the reverse

    @staticmethod
    def named(world: int, strategy: str) -> "Exchange":
        return Exchange(world, strategy.startswith("two_shot"), strategy.endswith("pull"))

    def holder(self, writer: Any, reader: Any) -> Any:
        """Returns the rank whose buffer has the box."""
        return writer if self.pull else reader

    def term_box(self, unit: Any, owner: Any, writer: Any, reader: Any) -> Any:
        """Returns the box for a rank's term of a unit, which does not depend on the message's size."""
        if self.two_shot:  # for every `world` units: as many boxes of terms, then as many of sums
            return 2 * (unit - owner) + (reader if self.pull else writer)
        return unit if self.pull else unit * self.world + writer

    def sum_box(self, unit: Any, owner: Any) -> Any:
        return 2 * unit - owner + self.world

    def extent(self, units: Any) -> Any:
        """Returns how many units of a buffer a message of so many units takes."""
        if self.two_shot:
            return ceil_div(units, self.world) * 2 * self.world
        return units if self.pull else units * self.world


@dataclass(frozen=True)
class NormRule:
    bias_dtype: str | None
    pre_norm: bool
    pre_weight_dtype: str | None
    residual: bool
    weight_dtype: str | None
    quant: str | None
    writes_residual: bool
    writes_out: bool

    @property
    def changes_sum(self) -> bool:
        """Returns whether the new residual differs from the sum over ranks, and so has to be rounded."""
        return self.bias_dtype is not None or self.pre_norm or self.residual


class AllreduceParams(NamedTuple):
    tokens: Int
    columns: Int
    cluster: Int
    # The source
    x: Address
    x_pitch: Long
    shared: Address = 0
    shared_pitch: Long = 0
    row_of_slot: Address = 0
    slots: Int = 0
    slot_pitch: Long = 0
    active: Address = 0  # one integer: the slots in use
    expert_ids: Address = 0  # [slots]
    experts: Int = 0
    weights: Address = 0  # [experts, tokens]
    weights_expert_stride: Long = 0
    weights_token_stride: Long = 0
    # The exchange
    rank: Int = 0
    peers: Address = 0  # int64 [world]: each rank's buffers
    buffer_bytes: Long = 0
    state: Address = 0  # int32 [STATE_WORDS]
    alarm: Address = 0  # a word of host memory, set when a wait runs out
    timeout_ns: Long = 0
    # The epilogue
    bias: Address = 0
    pre_weight: Address = 0
    residual: Address = 0
    residual_pitch: Long = 0
    weight: Address = 0
    weight_offset: Float = 0.0
    eps: Float = 0.0
    quant_scale: Address = 0
    out: Address = 0
    out_pitch: Long = 0
    residual_out: Address = 0
    residual_out_pitch: Long = 0
    quant: Address = 0
    scales: Address = 0


@dataclass(frozen=True)
class AllreduceSpec(SimpleSpec):
    """A cluster has a thread for each vector of a row. It takes one token, or with an exchange several."""

    entry: ClassVar[str] = "cute_kernels.comm.allreduce:allreduce"
    params: ClassVar[type] = AllreduceParams

    dtype: str
    source: Source
    exchange: Exchange | None
    norm: NormRule | None
    threads: int = 128

    @property
    def blocks_per_sm(self) -> int:  # type: ignore[override]
        return 512 // self.threads

    @property
    def staged_slots(self) -> int:
        """Returns how many slots of a dense source have their rows in flight together."""
        return 16 if self.source.kind == "dense" else 0

    @property
    def staging_offset(self) -> int:
        """Returns the bytes taken by two barriers, each with a value from every warp of the cluster."""
        return round_up(2 * (8 + 4 * MAX_CLUSTER * self.threads // 32), 128)

    @property
    def smem_bytes(self) -> int:
        return self.staging_offset + 16 * self.threads * self.staged_slots

    def accesses(self, params: AllreduceParams, maps: Sequence[Any]) -> Accesses:
        writes = [params.out, params.residual_out, params.quant, params.scales, params.state]
        return Accesses(writes, releases_after_wait=self.exchange is not None)
