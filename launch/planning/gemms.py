"""Plans the two grouped GEMMs and the sum over a token's experts."""

from dataclasses import replace
from typing import Any

from cute_kernels.specs.base import VECTOR, ceil_div, round_up
from cute_kernels.specs.gemm import PANEL_ROWS, SLICE, SLICE_BYTES, GemmParams, GemmSpec
from cute_kernels.specs.product import ProductSpec
from cute_kernels.specs.quantize import BLOCK, QuantizeSpec
from cute_kernels.specs.rows import ReduceParams, ReduceSpec
from cute_kernels.specs.tile import Tile
from launch.planning.codes import Coded, Quantization, coding_of, quantization, scratch_codes
from launch.planning.formats import CODES_VECTOR, Format
from launch.planning.plan import BoxLayout, Launch, Ref, Rows, TensorMap
from launch.planning.products import Products
from launch.planning.slabs import Slab, added_columns, slabs_of, stays_cached
from launch.planning.weights import depth_of, weight_map

_BAND_BYTES = 16 * 2**20  # of input, kept in L2 while an expert's weights pass over it
_SHORT_DEPTH = 512  # up to here, storing a tile takes about as long as multiplying it
_SHORT_ROW = 1024  # up to here, memory serves a row's slices as fast one by one as in pairs
_CAPACITY_STEP = 256  # coarse, so that most models share their cubins


class Gemms(Products):
    def encode(self, name: str, given: Rows | Coded, rows: int) -> tuple[Rows | Coded, Quantization | None]:
        """ "x" or "h" as a GEMM reads it, and the work that this first needs."""
        form = self.options.format
        if form is None or isinstance(given, Coded):
            return given, None
        (experts, hidden, intermediate), offsets = self.operands["w2"].shape, self.order.offsets
        spec = QuantizeSpec(self.dtype, coding_of(form, self.operands, name))
        columns, served = (hidden, 0) if name == "x" else (intermediate, offsets.plus(4 * experts))
        target = scratch_codes(self.plan, spec.coding, name, rows, columns, gathered=name == "x")
        return target, quantization(self.gpu, spec, given, target, rows, served)

    def add_encoding(self, name: str, given: Rows | Coded, rows: int) -> Rows | Coded:
        encoded, work = self.encode(name, given, rows)
        if work:
            self.plan.launches.append(work.launch())
        return encoded

    def add_sorted_encoding(self, form: Format, x: Rows, top_k: int) -> Coded:
        """Follows the sort. Each token's codes go to all of its rows."""
        spec = QuantizeSpec(self.dtype, coding_of(form, self.operands, "x"), copies=top_k)
        target = scratch_codes(self.plan, spec.coding, "x", self.order.rows, self.operands["w2"].shape[1])
        work = quantization(self.gpu, spec, x, target, self.order.rows // top_k)
        params = work.params._replace(row_of_slot=self.order.row_of_slot)
        self.plan.launches.append(work._replace(params=params).launch())
        return target

    def add_first(self, tile: Tile, x: Rows | Coded, h: Rows | Coded, **fields: Any) -> None:
        spec, w13 = self._spec(self.first, tile, **fields), self.operands["w13"]
        weights = weight_map(w13, range(w13.shape[1]), tile.channels, self.pairs("w13"))
        self.plan.launches.append(self._launch(spec, self.params("w13", x, h), weights, turn=0))

    def add_first_into_scratch(self, tile: Tile, x: Rows | Coded, gather: bool) -> Rows | Coded:
        """Returns h as GEMM2 reads it. The epilogue quantises it, if a tile sees all that a scale covers."""
        spec, rows, columns = self._spec(self.first, tile), self.order.rows, self.operands["w2"].shape[2]
        coding = coding_of(form, self.operands, "h") if (form := self.options.format) else None
        if coding and (coding.scope == "static" or (coding.scope == "block" and spec.spans_blocks)):
            codes = scratch_codes(self.plan, coding, "h", rows, columns)
            self.add_first(tile, x, codes, gather=gather, coding=coding)
            return codes
        h = self.scratch_rows(columns)
        self.add_first(tile, x, h, gather=gather)
        return self.add_encoding("h", h, rows)

    def add_second(self, tile: Tile, h: Rows | Coded, out: Rows) -> None:
        self._add_second(tile, h, out, self._whole)

    def add_second_into_scratch(self, tile: Tile, h: Rows | Coded) -> Rows:
        rows = self.scratch_rows(self._whole.columns)
        self.add_second(tile, h, rows)
        return rows

    def add_second_and_sum(
        self, tile: Tile, top_k: int, h: Rows | Coded, shared: Rows | None, out: Rows
    ) -> None:
        """Where a token's sum has one term, the GEMM writes the output itself."""
        if top_k == 1 and shared is None:
            self._add_second(tile, h, out, self._whole, scatter=True)
            return
        tokens = self.order.rows // top_k
        slabs = slabs_of(tokens, top_k, self._whole.columns)
        rows = self.scratch_rows(slabs[0].columns).base
        for slab in slabs:
            self._add_second(tile, h, Rows(rows, 2 * slab.columns), slab)
            self._add_reduce(tokens, top_k, rows, slab, shared, out)

    def add_second_and_accumulate(
        self, tile: Tile, top_k: int, h: Rows | Coded, shared: Rows | None, out: Rows
    ) -> None:
        """The GEMM adds its rows to the output, in any order, while that slab of it is in L2."""
        tokens = self.order.rows // top_k
        self._add_reduce(tokens, 0, 0, self._whole, shared, out)
        columns = added_columns(tokens, *self.operands["w2"].shape[1:])
        self._add_second(tile, h, out, self._whole, scatter=True, adds_by=columns)

    @property
    def _whole(self) -> Slab:
        return Slab(0, 0, self.operands["w2"].shape[1])

    def _add_second(
        self, tile: Tile, h: Rows | Coded, out: Rows, slab: Slab, scatter: bool = False, adds_by: int = 0
    ) -> None:
        """`adds_by` is the columns that are added together, or 0 to store the rows."""
        w2, adds, launches = self.operands["w2"], adds_by > 0, self.plan.launches
        boxes = tile.schedule == "tokenwise" and depth_of(w2) <= _SHORT_DEPTH and not scatter
        spec = self._spec(
            self.second, tile, early_weights=True, stores_boxes=boxes, scatter=scatter, adds=adds
        )
        params = self._narrowed(spec, self.params("w2", h, out), slab)._replace(
            slab_blocks=ceil_div(adds_by, tile.channels),
            keeps_output=int(adds or stays_cached(self.order.rows, slab.columns)),
        )
        weights = weight_map(w2, range(slab.first, slab.first + slab.columns), tile.channels)
        if adds and depth_of(w2) <= _SHORT_ROW:
            weights = TensorMap(weights.base, weights.layout._replace(fetched=SLICE_BYTES))
        # It reads the sort's results without waiting, which is safe only after our GEMM1.
        follows_first = any(isinstance(launch.spec, GemmSpec) for launch in launches)
        launches.append(self._launch(spec, params, weights, 1 + slab.number)._replace(overlap=follows_first))

    def _add_reduce(
        self, tokens: int, terms: int, rows: Ref | int, slab: Slab, shared: Rows | None, out: Rows
    ) -> None:
        spec = ReduceSpec(self.dtype, terms, shared is not None)
        addend, pitch = shared.from_column(slab.first) if shared else (0, 0)
        params = ReduceParams(
            rows, self.order.row_of_slot, addend, pitch, *out.from_column(slab.first), slab.columns, tokens
        )
        self.plan.launches.append(
            Launch(spec, ceil_div(tokens * slab.columns, spec.threads * VECTOR), params)
        )

    def _spec(self, product: ProductSpec, tile: Tile, **fields: Any) -> GemmSpec:
        capacity = round_up(self.operands["w2"].shape[0], _CAPACITY_STEP)
        self.gpu.check_tile(tile, self.options.format)
        return GemmSpec(**vars(product) | fields, tile=self.gpu.resolve(tile), expert_capacity=capacity)

    def _narrowed(self, spec: GemmSpec, params: GemmParams, slab: Slab) -> GemmParams:
        def moved(name: str, elements: int) -> Ref | int:
            return Ref(name, elements * self.operands[name].dtype.itemsize) if name in self.operands else 0

        scale_row = slab.first * params.scale_column_step // (BLOCK if spec.block_scaled else 1)
        return params._replace(
            columns=slab.columns,
            bias=moved("b2", slab.first * params.bias_column_stride),
            weight_scales=moved("w2_scale", scale_row * params.scale_row_stride),
        )

    def _launch(self, spec: GemmSpec, params: GemmParams, weights: TensorMap, turn: int) -> Launch:
        """`turn` counts the GEMMs since the sort."""
        tile, rows, counters = spec.tile, self.order.rows, self.order.counters
        params = params._replace(
            band=max(1, min(64, _BAND_BYTES // (2 * params.depth * tile.tokens))),
            counter=counters.plus(4 * turn) if counters else 0,
        )
        if spec.block_scaled and spec.tokenwise and params.scale_pair_step % (BLOCK // 2) > 1:
            spec = replace(spec, scale_span=2 * CODES_VECTOR)
        x = TensorMap(params.x, BoxLayout((params.depth, rows), (params.x_pitch,), (SLICE, spec.token_box)))
        out = TensorMap(
            params.out, BoxLayout((params.columns, rows), (params.out_pitch,), (SLICE, PANEL_ROWS))
        )
        most_token_tiles = min(rows, params.experts + rows // tile.tokens)
        most_tiles = most_token_tiles * ceil_div(params.columns, spec.tile_columns)
        maps = weights, weights if spec.gather else x, out if spec.stores_boxes else weights
        return Launch(spec, min(self.gpu.sms * tile.blocks_per_sm, most_tiles), params, maps)
