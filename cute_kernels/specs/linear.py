"""The spec of the kernel that multiplies a few tokens by a router's weights and a shared expert's gate."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from cute_kernels.specs.base import VECTOR, WARP, Accesses, Address, Int, SimpleSpec

LogitsFormat = str  # the type that logits are rounded to. They are stored in fp32 all the same.
WARPS = 16


class LinearTile(NamedTuple):
    """Powers of two, which are equal if either is under 8. From 8 on, all add in the same order."""

    rows: int
    tokens: int

    def __str__(self) -> str:
        return f"tiles of {self.tokens} tokens and {self.rows} rows"


class SpanParams(NamedTuple):
    """Memory of which each block prefetches a part. Sizes are multiples of 16 bytes."""

    base: Address = 0
    block_bytes: Int = 0
    total_bytes: Int = 0


class LinearParams(NamedTuple):
    x: Address
    x_pitch: Int
    tokens: Int
    depth: Int  # H
    weights: Address  # [experts, H]
    weight_pitch: Int
    experts: Int
    bias: Address  # [experts]
    logits: Address  # fp32 [tokens, experts]
    gate: Address  # [H], or 0. It is one more row, after the experts'.
    gates: Address  # fp32 [tokens]: the sigmoid of that row's product
    row_tiles: Int
    own_span: SpanParams  # the router's weights
    shared_w13_span: SpanParams  # these depend on no routing, and so can be read while memory is idle
    shared_w2_span: SpanParams


@dataclass(frozen=True, kw_only=True)
class LinearSpec(SimpleSpec):
    """Gives each block a tile, and each of its warps a part of H."""

    entry: ClassVar[str] = "cute_kernels.routing.linear:linear"
    params: ClassVar[type] = LinearParams
    threads = WARP * WARPS

    tile: LinearTile
    x_dtype: str
    weight_dtype: str
    bias_dtype: str | None = None
    logits: LogitsFormat = "float32"
    keeps_most_smem: bool = (
        False  # so that a decode kernel can wait beside it. With less L1, it loads more slowly.
    )

    @property
    def folds(self) -> int:
        """Returns how many of an MMA's eight rows, or columns, hold parts of one row of a small tile."""
        return max(1, VECTOR // self.tile.rows)

    @property
    def row_octets(self) -> int:
        return max(1, self.tile.rows // VECTOR)

    @property
    def token_octets(self) -> int:
        return max(1, self.tile.tokens // VECTOR)

    @property
    def blocks_per_sm(self) -> int:  # type: ignore[override]
        """Returns 2 for small tiles, whose blocks can then wait beside a decode kernel's."""
        is_large = self.row_octets > 1 or (self.token_octets > 1 and self.weight_dtype == "float32")
        return 1 if is_large else 2

    @property
    def smem_bytes(self) -> int:
        return 4 * WARPS * VECTOR * self.row_octets * VECTOR * self.token_octets

    def accesses(self, params: LinearParams, maps: Sequence[Any]) -> Accesses:
        return Accesses([params.logits, params.gates])
