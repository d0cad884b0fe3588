"""A tactic, and what its speed depends on."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from cute_kernels.specs.comm import STRATEGIES
from cute_kernels.specs.gemm import GemmSpec
from cute_kernels.specs.tile import MAINLOOPS, WITHOUT_INT8_TCGEN05, Tile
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
                f"{self.name} is {self.arch[:-1]}; cute-moe needs sm_90 (Hopper), "
                "sm_100 or sm_103 (Blackwell)"
            )
        return self

    @property
    def mainloop(self) -> str:
        """The default one."""
        return MAINLOOPS[self.arch][0]

    def has_tcgen05(self, form: Format | None) -> bool:
        """Whether the tcgen05 mainloop runs here on weights of this format."""
        is_int8 = form is not None and form.codes == "int8"
        return "tcgen05" in MAINLOOPS[self.arch] and not (is_int8 and self.arch in WITHOUT_INT8_TCGEN05)

    def check_tile(self, tile: Tile, form: Format | None) -> None:
        """Raises unless the tile runs here on weights of this format."""
        tile = self.resolve(tile)
        if tile.mainloop == "tcgen05" and not self.has_tcgen05(form):
            raise ValueError(f"Tile {tile} cannot run on {self.name}, whose tcgen05 has no INT8")
        spec = GemmSpec(tile=tile, dtype="bfloat16", expert_capacity=32, quant=form.quant() if form else None)
        if spec.promotes and not spec.fits_partials(1, tile.tokens):
            raise ValueError(f"Tile {tile} leaves no registers for the partial sums that FP8 needs")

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
