"""Lays out a block's shared memory, with the deepest pipeline that fits, and its tensor memory."""

from itertools import accumulate
from typing import NamedTuple

from cute_kernels.specs import tcgen05
from cute_kernels.specs.base import WARP, WARPGROUP, smem_budget
from cute_kernels.specs.gemm.geometry import TiledMatmul
from cute_kernels.specs.groups import STRIP
from cute_kernels.specs.matmul import SLICE_BYTES

PANEL_ROWS = 16  # of a tokenwise tile's output, in one warp
PANEL_BYTES = PANEL_ROWS * SLICE_BYTES
QUEUE_SLOTS = 8  # tiles that the loads may be ahead. It is even, so a slot always serves one warpgroup.
WORK_TILE_BYTES = 16
BARRIER_PAIR_BYTES = 16  # a stage's `full` and `empty`
_MAX_STAGES = 24
_MAX_TMEM_BUFFERS = 4


class TmemLayout(NamedTuple):
    buffers: int
    buffer_columns: int  # for one tile's accumulators
    allocated_columns: int


class EpilogueSizes(NamedTuple):
    buffer_bytes: int  # of each of a channelwise warpgroup's two staging buffers
    panels: int  # that a tokenwise warp stages together
    staging_bytes: int  # of one warpgroup, in either orientation
    terms_bytes: int  # of one warpgroup's copy of the terms along N, with the tokens' output rows


class ScaleSizes(NamedTuple):
    """The scales that travel with one slice.

    Block scales take a word for each token, and then one for each eight rows. Group scales have a
    `GroupLayout` for each strip.
    """

    token_words: int
    slice_bytes: int


class SmemLayout(NamedTuple):
    """The number of stages, and then byte offsets into a block's shared memory."""

    stages: int
    weights: int
    tokens: int
    staging: int
    queue: int
    scales: int
    terms: int
    scheduler: int
    barriers: int
    tensor_memory: int  # its barriers, and then its address
    end: int


def tmem_layout(spec: TiledMatmul) -> TmemLayout:
    columns = spec.tile.warpgroups_per_tile * spec.tile.tokens
    buffers = min(_MAX_TMEM_BUFFERS, tcgen05.COLUMNS // columns)
    return TmemLayout(buffers, columns, tcgen05.allocation(buffers * columns))


def epilogue_sizes(spec: TiledMatmul) -> EpilogueSizes:
    # Tiles that promote are narrow, and so leave room for larger buffers.
    is_narrow = spec.promotes and not spec.mainloop.in_tensor_memory
    buffer_bytes = 8192 if is_narrow and spec.tile.channels == 256 and spec.slices == 1 else 4096
    panels = 2 * spec.tile_columns // SLICE_BYTES if spec.tma_store else 1
    if spec.orientation.tokens_are_m:
        staging_bytes = WARPGROUP // WARP * panels * PANEL_BYTES
        return EpilogueSizes(
            buffer_bytes, panels, staging_bytes, 4 * spec.tile.channels * len(spec.channel_terms)
        )
    words = len(spec.token_terms) + (1 if spec.scatter else 0)
    staging_bytes = 2 * buffer_bytes
    if spec.weights.by_group:  # few of their stages fit, so a small output takes no more than it needs
        output_bytes = 2 * spec.tile.tokens * spec.tile_columns // spec.tile.warpgroups_per_tile
        staging_bytes = min(staging_bytes, output_bytes)
    return EpilogueSizes(buffer_bytes, panels, staging_bytes, 4 * spec.tile.tokens * words)


def scale_sizes(spec: TiledMatmul) -> ScaleSizes:
    if spec.weights.by_group:
        return ScaleSizes(0, spec.tile.channels // STRIP * spec.group_bytes)
    token_words = spec.tile.tokens if spec.input.by_block else 0
    return ScaleSizes(token_words, 4 * (token_words + WARP) if spec.weights.by_block else 0)


def smem_layout(spec: TiledMatmul, consumers: int) -> SmemLayout:
    epilogue, scale_bytes = epilogue_sizes(spec), scale_sizes(spec).slice_bytes
    tmem_bytes = BARRIER_PAIR_BYTES * tmem_layout(spec).buffers + 4 if spec.mainloop.in_tensor_memory else 0

    def with_stages(stages: int) -> SmemLayout:
        sizes = [
            stages * spec.slices * spec.tile.channels * spec.slice_bytes,
            stages * spec.input_slices * spec.tile.tokens * SLICE_BYTES,
            consumers * epilogue.staging_bytes,
            QUEUE_SLOTS * (WORK_TILE_BYTES + BARRIER_PAIR_BYTES),
            stages * spec.slices * scale_bytes,
            consumers * epilogue.terms_bytes,
            2 * 4 * (spec.expert_capacity + 1),  # each expert's first row and first tile
            stages * BARRIER_PAIR_BYTES,
            tmem_bytes,
        ]
        return SmemLayout(stages, *accumulate(sizes, initial=0))

    fixed = with_stages(0).end
    fitting = (smem_budget(spec.tile.blocks_per_sm) - fixed) // (with_stages(1).end - fixed)
    return with_stages(min(_MAX_STAGES, fitting))
