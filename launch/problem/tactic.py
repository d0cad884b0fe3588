"""The choices that the profiler measures, and that a table records."""

from dataclasses import dataclass

from cute_kernels.specs.comm import STRATEGIES
from cute_kernels.specs.tile import Tile
from launch.arguments.checks import expect_choice, expect_flag, expect_type

GROUP = "group"  # the strategy of leaving the sum to the process group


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
        expect_flag("decode", self.decode)

    def __str__(self) -> str:
        tiles = f"{self.gemm1} | {self.gemm2}"
        return f"decode, or {tiles}" if self.decode else tiles


@dataclass(frozen=True)
class AllreduceTactic:
    strategy: str

    def __post_init__(self) -> None:
        expect_choice("strategy", self.strategy, (*STRATEGIES, GROUP))
