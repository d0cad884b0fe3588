"""The experts' stage as tiled grouped GEMMs."""

import functools
from typing import NamedTuple

from cute_kernels.specs.base import WARP, WARPGROUP, ceil_div, round_up
from cute_kernels.specs.formats import ActivationFormat
from cute_kernels.specs.gemm.memory import PANEL_ROWS
from cute_kernels.specs.gemm.spec import GemmParams, GemmSpec, HandoverParams, SchedulerParams
from cute_kernels.specs.linear import LogitsFormat
from cute_kernels.specs.matmul import SLICE
from cute_kernels.specs.routing import COUNTERS
from cute_kernels.specs.tile import Tile
from launch.planning.matmul import Order, Slab, matmul_params
from launch.planning.plan import BoxLayout, Launch, Plan, Ref, TensorMap, named
from launch.planning.rows import ConvertedRows, Rows, scratch_rows
from launch.planning.stages.quantize import quantization, scratch_input
from launch.problem.gpu import Gpu
from launch.problem.weights import Matrix, Weights
from launch.scheduling.schedule import BatchSchedule, Combine, CombineSchedule, GemmSchedule, TiledSchedule

_CAPACITY_STEP = 256  # experts. It is coarse, so that most models share their cubins.
_NO_SLICE = 2**30  # a mask that no slice's number matches
_PAIR_ROWS = 8  # of gate, and then of up, that alternate in a box


class _Variant(NamedTuple):
    """The fields of a `GemmSpec` that depend on its place in the call."""

    gather: bool = False
    converted_output: ActivationFormat | None = None
    scatter: bool = False
    keeps_skipped_rows: bool = False
    atomic: bool = False
    early_weights: bool = False
    logits: LogitsFormat | None = None


@functools.lru_cache(maxsize=4096)
def _spec(matrix: Matrix, dtype: str, weighted: bool, schedule: GemmSchedule, variant: _Variant) -> GemmSpec:
    return GemmSpec(
        **vars(matrix.spec(dtype, weighted=weighted)) | variant._asdict(),
        tile=schedule.tile,
        expert_capacity=round_up(matrix.all_experts, _CAPACITY_STEP),
        tma_store=schedule.tma_store,
        scale_span=schedule.scale_span,
    )


@functools.lru_cache(maxsize=4096)
def _weight_map(matrix: Matrix, slab: Slab, tile: Tile, fetched: int) -> TensorMap:
    """Returns the map whose boxes are a slice of a tile's weight rows, among those of the slab's columns."""
    data, row = matrix.data, matrix.row_pitch
    words, channels = min(SLICE, tile.depth), tile.channels
    rows = slab.columns * (2 if matrix.pairs else 1)
    expert = data.dtype.itemsize * data.strides[0] if matrix.experts > 1 else rows * row
    if matrix.pairs is None:
        layout = BoxLayout(
            (matrix.row_words, rows, matrix.experts), (row, expert), (words, channels, 1), fetched
        )
        return TensorMap(named(data.name).plus(slab.first * row), layout)
    column, pair = (step * row for step in matrix.pairs)
    sizes = (matrix.row_words, _PAIR_ROWS, 2, rows // (2 * _PAIR_ROWS), matrix.experts)
    box = (words, _PAIR_ROWS, 2, channels // (2 * _PAIR_ROWS), 1)
    layout = BoxLayout(sizes, (column, pair, _PAIR_ROWS * column, expert), box, fetched)
    return TensorMap(named(data.name).plus(slab.first * column), layout)


def _evict_first_mask(spec: GemmSpec, schedule: GemmSchedule) -> int:
    """Picks only the last slice that L2 fetches at once, or it could be dropped unread."""
    if schedule.slices_share_lines:
        return _NO_SLICE
    return 0 if schedule.keep_output_in_l2 else ceil_div(schedule.fetched_bytes, spec.slice_bytes) - 1


class TiledExperts(NamedTuple):
    """Adds GEMMs to a plan, for the rows of one order."""

    plan: Plan
    gpu: Gpu
    order: Order
    dtype: str  # the call's 16-bit type
    early_experts: int = 0  # that GEMM2 may start on before GEMM1 has ended

    def add_h(
        self, weights: Weights, schedule: TiledSchedule | BatchSchedule, x: Rows | ConvertedRows
    ) -> Rows | ConvertedRows:
        """Adds a layer's GEMM1, and returns h as GEMM2 reads it."""
        w13, w2, gather = weights.w13, weights.w2, not schedule.presorts_input
        if schedule.gemm1.converts_output:
            codes = scratch_input(self.plan, w2, self.order.rows)
            self._add(w13, schedule.gemm1, _Variant(gather, w2.converted_input(self.dtype)), x, codes)
            return codes
        h = scratch_rows(self.plan, "h", self.order.rows, w13.columns)
        self.add_gemm1(w13, schedule.gemm1, x, h, gather)
        return self.quantized_h(w2, h)

    def add_gemm1(
        self, w13: Matrix, schedule: GemmSchedule, x: Rows | ConvertedRows, h: Rows, gather: bool
    ) -> None:
        self._add(w13, schedule, _Variant(gather), x, h)

    def add_logits(
        self, linear: Matrix, schedule: GemmSchedule, x: Rows, out: Rows, form: LogitsFormat
    ) -> None:
        """Adds a router's linear layer, which is one expert that has all the rows."""
        self._add(linear, schedule, _Variant(logits=form), x, out)

    def quantized_h(self, w2: Matrix, h: Rows | ConvertedRows) -> Rows | ConvertedRows:
        """Returns h as GEMM2 reads it, after a launch that converts it if there is need."""
        if w2.input_format is None or isinstance(h, ConvertedRows):
            return h
        assert isinstance(self.order.offsets, Ref)
        codes = scratch_input(self.plan, w2, self.order.rows)
        served = self.order.offsets.plus(4 * w2.all_experts)
        self.plan.add(
            quantization(self.gpu, w2, self.dtype, h, codes, self.order.rows, live_rows=served).launch()
        )
        return codes

    def add_gemm2(
        self,
        w2: Matrix,
        schedule: GemmSchedule,
        combine: CombineSchedule,
        h: Rows | ConvertedRows,
        out: Rows,
        slab: Slab | None = None,
    ) -> None:
        atomic = combine.method is Combine.ATOMIC
        variant = _Variant(
            scatter=combine.method.scatters,
            keeps_skipped_rows=combine.method is Combine.UNPACK,
            atomic=atomic,
            early_weights=True,
        )
        self._add(w2, schedule, variant, h, out, slab, atomic_columns=combine.slab_columns if atomic else 0)

    def _handover(self, spec: GemmSpec, blocks: int) -> HandoverParams:
        """Returns a new handover for GEMM1, and the same one for the GEMM2 that comes straight after it."""
        if not self.early_experts or self.order.counters is None:
            return HandoverParams()
        if spec.early_weights:
            previous = self.plan.launches[-1].params
            return previous.handover if isinstance(previous, GemmParams) else HandoverParams()
        warps = blocks * spec.warps.consumers * WARPGROUP // WARP
        return HandoverParams(self.early_experts, self.order.counters.plus(4 * (COUNTERS - 1)), warps)

    def _add(
        self,
        matrix: Matrix,
        schedule: GemmSchedule,
        variant: _Variant,
        x: Rows | ConvertedRows,
        out: Rows | ConvertedRows,
        slab: Slab | None = None,
        atomic_columns: int = 0,
    ) -> None:
        order, tile, slab = self.order, schedule.tile, slab or Slab(0, 0, matrix.columns)
        spec = _spec(matrix, self.dtype, order.weight_of_row != 0, schedule, variant)
        launches_since_sort = 1 + slab.number if variant.early_weights else 0
        scheduler = SchedulerParams(
            raster_tiles=schedule.raster_tiles,
            slab_tiles=ceil_div(atomic_columns, tile.channels),
            evict_first_mask=_evict_first_mask(spec, schedule),
            counter=order.counters.plus(4 * launches_since_sort) if order.counters else 0,
        )

        # The weights' map stands in for those that the kernel does not use.
        maps = [_weight_map(matrix, slab, tile, schedule.fetched_bytes)] * spec.tensor_maps
        if matrix.shared:
            maps[3] = _weight_map(matrix.shared, slab, tile, schedule.fetched_bytes)
        if not spec.gather:
            sizes = (matrix.row_words * spec.input_ratio, order.rows)
            maps[1] = TensorMap(x.base, BoxLayout(sizes, (x.pitch,), (SLICE, spec.token_box)))
        if spec.tma_store:
            maps[2] = TensorMap(
                out.base, BoxLayout((slab.columns, order.rows), (out.pitch,), (SLICE, PANEL_ROWS))
            )

        most_token_tiles = min(order.rows, matrix.all_experts + order.rows // tile.tokens)
        most_tiles = most_token_tiles * ceil_div(slab.columns, spec.tile_columns)
        blocks = min(self.gpu.sms * tile.blocks_per_sm, most_tiles)
        pdl = not (spec.early_weights and self.plan.follows_unknown_work)  # as when GEMM2 is called alone
        handover = self._handover(spec, blocks)
        params = GemmParams(matmul_params(matrix, order, x, out, slab), scheduler, handover)
        self.plan.add(Launch(spec, blocks, params, tuple(maps), pdl))
