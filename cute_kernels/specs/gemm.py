"""Specs of the grouped GEMM: its tile, its epilogue, and the shared memory that follows."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import ClassVar, NamedTuple

from cute_kernels.specs.base import Address, Float, Int, Long
from cute_kernels.specs.product import ProductSpec
from cute_kernels.specs.quantize import BLOCK

SCHEDULES = ("single", "cooperative", "pingpong", "tokenwise")

WARPGROUP = 128
MMA_ROWS = 64  # the M of one WGMMA
SLICE = 64  # K in one 128-byte swizzled row. K always counts 16-bit elements, or pairs of 8-bit ones.
SLICE_BYTES = 128
TOKEN_STEP = 16  # a tile's width is a multiple of this
PANEL_ROWS = 16  # of a tokenwise tile's output, in one warp
PANEL_BYTES = PANEL_ROWS * SLICE_BYTES
MAX_STAGES = 24
QUEUE_SLOTS = 8  # tiles that the loads may be ahead. It is even, so a slot always serves one warpgroup.
WORK_BYTES = 16
_MAX_STAGE_BYTES = 80 * 1024  # so that two stages fit beside any epilogue
SM_SHARED_BYTES = 228 * 1024  # of which every block leaves 1 KiB to the driver


@dataclass(frozen=True, kw_only=True)
class Tile:
    """How one grouped GEMM is cut into work for thread blocks.

    Args:
        tokens: The most tokens in a tile. A tile with fewer does less arithmetic.
        channels: Weight rows in a tile. Gate and up rows both count.
        depth: 16-bit elements of K in one pipeline stage, or pairs of 8-bit ones.
        schedule: "single": one warpgroup multiplies. "cooperative": two share each tile's
            channels. "pingpong": two take tiles in turn, so one's epilogue overlaps the
            other's MMAs. "tokenwise": two share each tile's tokens, in steps of 64.
        blocks_per_sm: Resident blocks. They divide the SM's shared memory between them.
    """

    tokens: int
    channels: int
    depth: int = 64
    schedule: str = "single"
    blocks_per_sm: int = 1

    def __post_init__(self) -> None:
        single = self.schedule == "single"
        allowed = {
            "schedule": SCHEDULES,
            "tokens": tuple(range(TOKEN_STEP, 257, TOKEN_STEP)),
            "channels": (128, 256) if self.schedule == "cooperative" else (64, 128),
            "depth": (64, 128),
            "blocks_per_sm": (1, 2) if single else (1,),
        }
        if self.schedule == "tokenwise":
            allowed |= {"tokens": (2 * MMA_ROWS,), "channels": (256,)}
        for name, values in allowed.items():
            value = getattr(self, name)
            if type(value) is not type(values[0]) or value not in values:
                raise ValueError(f"Tile: {name}={value!r} must be one of {values}")
        sums = self.tokens * self.channels // (WARPGROUP * self.sharers)
        room = 160 if self.blocks_per_sm == 1 else 64
        if sums > room:
            raise ValueError(f"Tile {self} needs {sums} accumulators a thread; {room} fit")
        stage, room = 2 * self.depth * (self.tokens + self.channels), _MAX_STAGE_BYTES // self.blocks_per_sm
        if stage > room:
            raise ValueError(f"Tile {self} needs {stage} bytes of shared memory a stage; {room} fit")

    @property
    def sharers(self) -> int:
        """Warpgroups that work on the same tile."""
        return 2 if self.schedule in ("cooperative", "tokenwise") else 1

    def __str__(self) -> str:
        blocks = " x2" if self.blocks_per_sm > 1 else ""
        return f"{self.tokens}x{self.channels}x{self.depth} {self.schedule}{blocks}"


class GemmParams(NamedTuple):
    """Pitches count bytes, and strides elements. The tensor maps are the weights', input's and output's."""

    offsets: Address  # int32 [experts + 1]
    token_of_row: Address
    weight_of_row: Address
    x: Address  # read only by a gather
    x_pitch: Int
    bias: Address
    bias_expert_stride: Long
    bias_column_stride: Int
    bias_pair_stride: Int  # from the first row of a gated pair to the second
    out: Address
    out_pitch: Int
    experts: Int
    rows: Int
    columns: Int  # of the output
    depth: Int  # K
    limit: Float
    band: Int = 0  # token tiles that sweep an expert's weights together
    slab_blocks: Int = 0  # of columns. A GEMM that adds finishes so many for all experts before the next.
    keeps_output: Int = 0  # 1 if the output is to stay in L2, and weights make room for it
    counter: Address = 0  # if not 0, an int32 that starts as 0, with which blocks claim their tiles
    x_scales: Address = 0
    x_scale_row_stride: Long = 0
    x_scale_block_stride: Long = 0
    weight_scales: Address = 0
    scale_expert_stride: Int = 0
    scale_row_stride: Int = 0
    scale_block_stride: Int = 0
    scale_column_step: Int = 0  # rows of scales from one column to the next, before division into blocks
    scale_pair_step: Int = 0
    smooth: Address = 0
    smooth_expert_stride: Long = 0
    out_scales: Address = 0  # one to read, or [blocks, rows] to write


class SharedLayout(NamedTuple):
    """Byte offsets into a block's shared memory."""

    weights: int
    tokens: int
    staging: int
    queue: int
    scales: int
    terms: int
    schedule: int
    barriers: int
    end: int


@dataclass(frozen=True, kw_only=True)
class GemmSpec(ProductSpec):
    """For rows that are grouped by expert.

    Sizes are run-time parameters, so one cubin serves every model.
    """

    entry: ClassVar[str] = "cute_kernels.gemm.sm90:grouped_gemm"
    params: ClassVar[type] = GemmParams
    tensor_maps: ClassVar[int] = 3
    architectures: ClassVar[tuple[str, ...]] = ("sm_90a",)

    tile: Tile
    expert_capacity: int  # entries in the scheduler's table: a multiple of 32
    scatter: bool = False  # a row's output is out[token_of_row[row]]; skipped rows become zero
    adds: bool = False  # scattered rows are added to what is there, and skipped ones add nothing
    # Only x comes from the previous launch, so weights can stream while that is still running.
    early_weights: bool = False
    # A tokenwise tile's output leaves by TMA while the next is multiplied. That costs a stage.
    stores_boxes: bool = False
    scale_span: int = BLOCK  # of a tokenwise tile's channels, so many have one block scale for each half

    @property
    def scales_at_end(self) -> bool:
        return self.quant is not None and not self.block_scaled

    @property
    def promotes(self) -> bool:
        """Whether WGMMAs write partial sums, which the threads add up."""
        return self.quant is not None and self.quant.codes == "e4m3"

    def fits_partials(self, count: int, width: int) -> bool:
        """Whether a stage can use so many partial sums of this many tokens, beside the sums and scales."""
        if self.tokenwise:
            return count == 1
        registers = self.mmas * self.tile.tokens // 2 + count * width // 2 + width // 4
        return count <= self.mmas * self.slices and registers <= (200 if self.blocks_per_sm == 1 else 96)

    @property
    def spans_blocks(self) -> bool:
        """Whether a tile has all the output columns that share a block scale."""
        return self.tile_columns % BLOCK == 0

    @property
    def consumers(self) -> int:
        """Warpgroups that multiply."""
        return 1 if self.tile.schedule == "single" else 2

    @property
    def sharers(self) -> int:
        return self.tile.sharers

    @property
    def tokenwise(self) -> bool:
        """Whether tokens are the WGMMAs' M and channels their N, and not the reverse."""
        return self.tile.schedule == "tokenwise"

    @property
    def token_step(self) -> int:
        return MMA_ROWS if self.tokenwise else TOKEN_STEP

    @property
    def threads(self) -> int:
        return WARPGROUP * (1 + self.consumers)

    @property
    def blocks_per_sm(self) -> int:
        return self.tile.blocks_per_sm

    @property
    def mma_registers(self) -> int:
        """With two consumers, the block starts with 168 for each thread and then deals them again."""
        return 232 if self.promotes and not (self.gather and self.tile.tokens > 80) else 224

    @property
    def loader_registers(self) -> int:
        return 3 * 168 - 2 * self.mma_registers

    @property
    def mmas(self) -> int:
        """WGMMAs that cover one warpgroup's channels."""
        if self.tokenwise:
            return 2 if self.promotes else 1
        return self.tile.channels // (MMA_ROWS * self.sharers)

    @property
    def mma_width(self) -> int:
        """Their largest N."""
        return self.tile.channels // self.mmas if self.tokenwise else self.tile.tokens

    @property
    def tile_columns(self) -> int:
        """Output columns of a tile."""
        return self.tile.channels // (2 if self.gated else 1)

    @property
    def slices(self) -> int:
        """Swizzled rows of K in a stage."""
        return self.tile.depth // SLICE

    @property
    def token_box(self) -> int:
        """Rows in one TMA load of the input: few loads a stage, yet little read past a short tile."""
        if self.tokenwise:
            return MMA_ROWS
        tokens = self.tile.tokens
        sizes = range(TOKEN_STEP, max(TOKEN_STEP, tokens // 3) + 1, TOKEN_STEP)
        return max(size for size in sizes if tokens % size == 0)

    @cached_property
    def stages(self) -> int:
        """The deepest pipeline that fits."""
        budget = SM_SHARED_BYTES // self.blocks_per_sm - 1024
        return max(n for n in range(MAX_STAGES + 1) if self._layout(n).end <= budget)

    @property
    def layout(self) -> SharedLayout:
        return self._layout(self.stages)

    @property
    def shared_bytes(self) -> int:
        return self.layout.end

    @property
    def staging_bytes(self) -> int:
        """Each of a warpgroup's two epilogue buffers. FP8's narrower tiles leave room for larger ones."""
        return 8192 if self.promotes and self.tile.channels == 256 and self.slices == 1 else 4096

    @property
    def panels(self) -> int:
        """That a tokenwise warp stages together."""
        return 2 * self.tile_columns // SLICE_BYTES if self.stores_boxes else 1

    @property
    def terms_bytes(self) -> int:
        """One warpgroup's copy of the terms along N, with the tokens' output rows."""
        if self.tokenwise:
            return 4 * self.tile.channels * len(self.channel_terms)
        return 4 * self.tile.tokens * (len(self.token_terms) + self.scatter)

    @property
    def slice_scales_bytes(self) -> int:
        return 4 * (self.tile.tokens + 32) * self.block_scaled

    def _layout(self, stages: int) -> SharedLayout:
        sizes = [
            stages * self.slices * self.tile.channels * SLICE_BYTES,
            stages * self.slices * self.tile.tokens * SLICE_BYTES,
            self.consumers * (4 * self.panels * PANEL_BYTES if self.tokenwise else 2 * self.staging_bytes),
            QUEUE_SLOTS * (WORK_BYTES + 2 * 8),
            stages * self.slices * self.slice_scales_bytes,
            self.consumers * self.terms_bytes,
            2 * 4 * (self.expert_capacity + 1),
            2 * 8 * stages,
        ]
        return SharedLayout(*accumulate(sizes, initial=0))
