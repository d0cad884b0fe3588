"""A tactic, and what its speed depends on."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from cute_kernels.specs.comm import STRATEGIES
from cute_kernels.specs.tile import MAINLOOPS, Tile
from launch.planning.formats import FORMATS, Format
from launch.planning.operand import expect_choice, expect_type

GROUP = "group"  # the strategy of leaving the sum to the process group
STATIC = "_static"  # ends a layer's dtype if h has a static scale, which saves a launch


@dataclass(frozen=True, kw_only=True)
class Tactic:
    """How a layer is run. It changes the speed, and not the function computed.

    Args:
        gemm1, gemm2: The tiles of the grouped GEMMs.
        decode: A layer with up to 256 choices runs as the decode kernels, which need no tiles.
    """

    gemm1: Tile
    gemm2: Tile
    decode: bool = False

    def __post_init__(self) -> None:
        expect_type("gemm1", self.gemm1, Tile)
        expect_type("gemm2", self.gemm2, Tile)
        expect_choice("decode", self.decode, (True, False))

    def __str__(self) -> str:
        return "decode, or " * self.decode + f"{self.gemm1} | {self.gemm2}"


class Gpu(NamedTuple):
    name: str
    arch: str
    sms: int

    def expect_supported(self) -> "Gpu":
        if self.arch not in MAINLOOPS:
            raise RuntimeError(
                f"{self.name} is {self.arch[:-1]}; cute-moe needs sm_90 (Hopper) or sm_100 (Blackwell)"
            )
        return self

    @property
    def mainloop(self) -> str:
        """The default one."""
        return MAINLOOPS[self.arch][0]

    @property
    def has_tcgen05(self) -> bool:
        return "tcgen05" in MAINLOOPS[self.arch]

    def resolve(self, tile: Tile) -> Tile:
        """With the mainloop that it has on this GPU."""
        mainloops = MAINLOOPS[self.arch]
        if tile.mainloop not in ("auto", *mainloops):
            known = " and ".join(map(repr, mainloops))
            raise ValueError(f"Tile {tile} cannot run on {self.name} ({self.arch[:-1]}), which has {known}")
        return replace(tile, mainloop=self.mainloop) if tile.mainloop == "auto" else tile


class LayerShape(NamedTuple):
    """All that affects which tactic is fastest, besides the GPU and the token count."""

    dtype: str  # of the weights, or their 8-bit format
    experts: int
    local_experts: int
    top_k: int
    hidden: int
    intermediate: int
    activation: str
    gated: bool
    bias: bool

    @property
    def format(self) -> Format | None:
        return FORMATS.get(self.dtype.removesuffix(STATIC))

    @property
    def w13_rows(self) -> int:
        return self.intermediate * (2 if self.gated else 1)

    @property
    def row_bytes(self) -> int:
        """Of the longer of x and h, as they are multiplied."""
        return self._weight_bytes * max(self.hidden, self.intermediate)

    @property
    def expert_bytes(self) -> int:
        return self._weight_bytes * self.hidden * (self.w13_rows + self.intermediate)

    @property
    def _weight_bytes(self) -> int:
        return 1 if self.format else 2


class AllreduceShape(NamedTuple):
    """The same for an allreduce."""

    world: int
    hidden: int


@dataclass(frozen=True)
class AllreduceTactic:
    strategy: str

    def __post_init__(self) -> None:
        expect_choice("strategy", self.strategy, (*STRATEGIES, GROUP))
