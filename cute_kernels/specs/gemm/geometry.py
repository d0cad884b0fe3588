"""How a tile of the grouped GEMM is cut into stages, slices and MMAs."""

from dataclasses import dataclass

from cute_kernels.specs.base import ceil_div
from cute_kernels.specs.formats import SCALE_BLOCK
from cute_kernels.specs.gemm.traits import CHANNELWISE, MAINLOOPS, TOKENWISE, Mainloop, Orientation
from cute_kernels.specs.linear import LogitsFormat
from cute_kernels.specs.matmul import SLICE, MatmulSpec
from cute_kernels.specs.tile import MMA_ROWS, TOKEN_STEP, Tile

_PROMOTION_REGISTERS = {1: 200, 2: 96}  # for accumulators and scales, by the blocks on an SM


@dataclass(frozen=True, kw_only=True)
class TiledMatmul(MatmulSpec):
    """A matmul with its tile. Sizes are run-time parameters, so one cubin serves every model."""

    tile: Tile  # its mainloop is not "auto"
    expert_capacity: int  # entries in the scheduler's table: a multiple of 32
    scatter: bool = False  # a row's output is out[token_of_row[row]]; skipped rows become zero
    keeps_skipped_rows: bool = False  # when scattering, skipped rows are left unwritten, and not zeroed
    atomic: bool = False  # scattered rows are added to what is there, and skipped ones add nothing
    # Only x comes from the previous launch, so weights can stream while that is still running.
    early_weights: bool = False
    # A tokenwise tile's output leaves by TMA while the next is multiplied. That costs a stage.
    tma_store: bool = False
    # All rows belong to one expert, a router's linear layer, and a channelwise tile stores them in fp32.
    logits: LogitsFormat | None = None
    scale_span: int = SCALE_BLOCK  # of a tokenwise tile's channels, so many have one scale for each half

    @property
    def mainloop(self) -> Mainloop:
        return MAINLOOPS[self.tile.mainloop]

    @property
    def orientation(self) -> Orientation:
        return TOKENWISE if self.tile.schedule == "tokenwise" else CHANNELWISE

    @property
    def scales_in_epilogue(self) -> bool:
        return not self.weights.by_block

    @property
    def promotes(self) -> bool:
        """Returns whether the tensor cores make partial accumulators, which the threads add up in fp32."""
        is_fp8 = self.weights.element == self.input.element == "e4m3"
        return self.weights.by_block or (is_fp8 and self.mainloop.imprecise_fp8)

    @property
    def mmas(self) -> int:
        """Returns how many WGMMAs cover one warpgroup's channels."""
        if self.orientation.tokens_are_m:
            return 2 if self.promotes else 1
        return self.tile.channels // (MMA_ROWS * self.tile.warpgroups_per_tile)

    @property
    def mma_widths(self) -> tuple[int, ...]:
        """Returns each N that those WGMMAs can have. A tile with few tokens takes a narrow one."""
        if self.orientation.tokens_are_m:
            return (self.tile.channels // self.mmas,)
        # Decoding 4-bit weights waits for the WGMMAs, so even the narrowest's time counts.
        narrowest = [TOKEN_STEP // 2] if self.weights.bits == 4 else []
        return (*narrowest, *range(TOKEN_STEP, self.tile.tokens + 1, TOKEN_STEP))

    @property
    def tile_columns(self) -> int:
        """Returns the output columns of a tile."""
        return self.tile.channels // (2 if self.gated else 1)

    @property
    def slices(self) -> int:
        """Returns the slices of the weights in a stage."""
        return ceil_div(self.tile.depth, SLICE)

    @property
    def input_slices(self) -> int:
        """Returns the slices of the input in a stage."""
        return self.tile.depth * self.input_ratio // SLICE

    @property
    def slice_bytes(self) -> int:
        """Returns the bytes of a row in one slice of the weights. 4-bit ones may have half a slice."""
        return 2 * min(SLICE, self.tile.depth)

    @property
    def token_box(self) -> int:
        """Returns the rows in one TMA load of the input: few loads a stage, yet little read past the end."""
        if self.orientation.tokens_are_m:
            return MMA_ROWS
        tokens = self.tile.tokens
        sizes = range(TOKEN_STEP, max(TOKEN_STEP, tokens // 3) + 1, TOKEN_STEP)
        return max(size for size in sizes if tokens % size == 0)

    def fits_partial_accs(self, count: int, width: int) -> bool:
        """Returns whether a thread has registers for so many partial accumulators of this many tokens."""
        if self.orientation.tokens_are_m or self.mainloop.in_tensor_memory:
            return count == 1
        accumulators, token_scales = self.mmas * self.tile.tokens // 2 + count * width // 2, width // 4
        budget = _PROMOTION_REGISTERS[self.tile.blocks_per_sm]
        return count <= self.mmas * self.slices and accumulators + token_scales <= budget
