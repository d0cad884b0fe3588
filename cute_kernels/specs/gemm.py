"""Specs of the grouped GEMM: its parameters, its epilogue, and the shared memory that follows."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import ClassVar, NamedTuple

from cute_kernels.specs import tcgen05
from cute_kernels.specs.base import Address, Float, Int, Long
from cute_kernels.specs.product import ProductSpec
from cute_kernels.specs.quantize import BLOCK
from cute_kernels.specs.tile import MAINLOOPS, MMA_ROWS, TOKEN_STEP, WARPGROUP, WITHOUT_INT8_TCGEN05, Tile

SLICE = 64  # K in one 128-byte swizzled row. K always counts 16-bit elements, or pairs of 8-bit ones.
SLICE_BYTES = 128
PANEL_ROWS = 16  # of a tokenwise tile's output, in one warp
PANEL_BYTES = PANEL_ROWS * SLICE_BYTES
MAX_STAGES = 24
QUEUE_SLOTS = 8  # tiles that the loads may be ahead. It is even, so a slot always serves one warpgroup.
WORK_BYTES = 16
SM_SHARED_BYTES = 228 * 1024  # of which every block leaves 1 KiB to the driver
GATHER_WARPS = 3
ISSUER_REGISTERS = 24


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
    tensor_memory: int  # its barriers, and then its address
    end: int


@dataclass(frozen=True, kw_only=True)
class GemmSpec(ProductSpec):
    """For rows that are grouped by expert.

    Sizes are run-time parameters, so one cubin serves every model.
    """

    entry: ClassVar[str] = "cute_kernels.gemm.kernel:grouped_gemm"
    params: ClassVar[type] = GemmParams
    tensor_maps: ClassVar[int] = 3

    tile: Tile  # its mainloop is not "auto"
    expert_capacity: int  # entries in the scheduler's table: a multiple of 32
    scatter: bool = False  # a row's output is out[token_of_row[row]]; skipped rows become zero
    adds: bool = False  # scattered rows are added to what is there, and skipped ones add nothing
    # Only x comes from the previous launch, so weights can stream while that is still running.
    early_weights: bool = False
    # A tokenwise tile's output leaves by TMA while the next is multiplied. That costs a stage.
    stores_boxes: bool = False
    scale_span: int = BLOCK  # of a tokenwise tile's channels, so many have one block scale for each half

    @property
    def architectures(self) -> tuple[str, ...]:
        lacking = WITHOUT_INT8_TCGEN05 if self.in_tensor_memory and self.operand_dtype == "int8" else ()
        return tuple(
            a for a, mainloops in MAINLOOPS.items() if self.tile.mainloop in mainloops and a not in lacking
        )

    @property
    def operand_dtype(self) -> str:
        return self.quant.codes if self.quant else self.dtype

    @property
    def scales_at_end(self) -> bool:
        return self.quant is not None and not self.block_scaled

    @property
    def promotes(self) -> bool:
        """Whether the tensor cores make partial sums, which the threads add up."""
        return self.block_scaled or (self.operand_dtype == "e4m3" and self.tile.mainloop == "wgmma")

    @property
    def in_tensor_memory(self) -> bool:
        """Whether a warp of a last warpgroup issues the MMAs, and the consumers fetch the sums."""
        return self.tile.mainloop == "tcgen05"

    @property
    def buffer_columns(self) -> int:
        """Of tensor memory, for one tile's sums."""
        return self.sharers * self.tile.tokens

    @property
    def buffers(self) -> int:
        return min(4, tcgen05.COLUMNS // self.buffer_columns) if self.in_tensor_memory else 0

    @property
    def allocated_columns(self) -> int:
        return tcgen05.allocation(self.buffers * self.buffer_columns)

    def fits_partials(self, count: int, width: int) -> bool:
        """Whether a stage can use so many partial sums of this many tokens, beside the sums and scales."""
        if self.tokenwise or self.in_tensor_memory:
            return count == 1
        registers = self.mmas * self.tile.tokens // 2 + count * width // 2 + width // 4
        return count <= self.mmas * self.slices and registers <= (200 if self.blocks_per_sm == 1 else 96)

    @property
    def spans_blocks(self) -> bool:
        """Whether a tile has all the output columns that share a block scale."""
        return self.tile_columns % BLOCK == 0

    @property
    def consumers(self) -> int:
        """Warpgroups that hold sums."""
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
        return WARPGROUP * (1 + self.consumers + self.in_tensor_memory)

    @property
    def blocks_per_sm(self) -> int:
        return self.tile.blocks_per_sm

    @property
    def token_warps(self) -> int:
        return GATHER_WARPS if self.gather else 1

    @property
    def stage_fillers(self) -> int:
        """Arrivals: one for each thread's `cp.async`, and one for each warp's TMA or plain stores."""
        tma_warp = 1 + 32 * self.block_scaled
        return tma_warp + (GATHER_WARPS * (32 + self.block_scaled) if self.gather else tma_warp)

    @property
    def stage_drainers(self) -> int:
        """Arrivals: one for each consumer warp that reads a stage, or else the issuer's commit."""
        return 1 if self.in_tensor_memory and not self.block_scaled else 4 * self.sharers

    @property
    def work_takers(self) -> int:
        """Warps that read each of the queue's tiles."""
        return self.token_warps + 4 * self.sharers + self.in_tensor_memory

    @property
    def first_registers(self) -> int | None:
        """That every thread starts with, if the warpgroups then deal them again."""
        return 2**16 // self.threads // 8 * 8 if self.threads > 2 * WARPGROUP else None

    @property
    def mma_registers(self) -> int:
        if self.in_tensor_memory:
            return 208
        hungry = self.promotes and self.tile.mainloop == "wgmma"
        return 232 if hungry and not (self.gather and self.tile.tokens > 80) else 224

    @property
    def loader_registers(self) -> int:
        return 72 if self.in_tensor_memory else 3 * 168 - 2 * self.mma_registers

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
        narrow = self.promotes and not self.in_tensor_memory
        return 8192 if narrow and self.tile.channels == 256 and self.slices == 1 else 4096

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
            2 * 8 * self.buffers + 4 * self.in_tensor_memory,
        ]
        return SharedLayout(*accumulate(sizes, initial=0))
