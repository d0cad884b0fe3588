"""Plans the two grouped GEMMs and the sum over a token's experts."""

from dataclasses import dataclass, replace
from typing import Any

from cute_kernels.specs.base import VECTOR, ceil_div, round_up
from cute_kernels.specs.gemm import PANEL_ROWS, SLICE, GemmParams, GemmSpec, Quant, Tile
from cute_kernels.specs.quantize import BLOCK, QuantizeSpec
from cute_kernels.specs.rows import ReduceParams, ReduceSpec
from launch.planning.codes import Coded, Quantization, coding_of, quantization, scratch_codes
from launch.planning.formats import CODES_VECTOR, scale_layout
from launch.planning.operand import Operands, optional_dtype
from launch.planning.plan import BoxLayout, Launch, Plan, Ref, Rows, TensorMap, optional_ref
from launch.planning.routing import Sorted
from launch.planning.tactic import Gpu
from launch.planning.weights import ExpertOptions, depth_of, weight_map

_BAND_BYTES = 16 * 2**20  # of input, kept in L2 while an expert's weights pass over it
_SHORT_DEPTH = 512  # up to here, storing a tile takes about as long as multiplying it
_CAPACITY_STEP = 256  # coarse, so that most models share their cubins


@dataclass(frozen=True)
class Gemms:
    """Adds launches to `plan`, for the rows of `order`."""

    plan: Plan
    gpu: Gpu
    operands: Operands
    options: ExpertOptions
    order: Sorted
    dtype: str  # of the activations

    def encode(self, name: str, given: Rows | Coded, rows: int) -> tuple[Rows | Coded, Quantization | None]:
        """ "x" or "h" as a GEMM reads it, and the work that this first needs."""
        form = self.options.format
        if form is None or isinstance(given, Coded):
            return given, None
        (experts, hidden, intermediate), offsets = self.operands["w2"].shape, self.order.offsets
        spec = QuantizeSpec(self.dtype, coding_of(form, self.operands, name))
        target = scratch_codes(self.plan, spec.coding, name, rows, hidden if name == "x" else intermediate)
        served = offsets.plus(4 * experts) if name == "h" else 0
        return target, quantization(self.gpu, spec, given, target, rows, served)

    def add_encoding(self, name: str, given: Rows | Coded, rows: int) -> Rows | Coded:
        encoded, work = self.encode(name, given, rows)
        if work:
            self.plan.launches.append(work.launch())
        return encoded

    def add_first(self, tile: Tile, x: Rows | Coded, h: Rows) -> None:
        self.plan.launches.append(self._launch(self._first_spec(tile), "w13", "b13", x, h))

    def add_first_into_scratch(self, tile: Tile, x: Rows | Coded) -> Rows | Coded:
        """Returns h as GEMM2 reads it. The epilogue quantises it, if a tile sees all that a scale covers."""
        spec, rows, columns = self._first_spec(tile), self.order.rows, self.operands["w2"].shape[2]
        coding = coding_of(form, self.operands, "h") if (form := self.options.format) else None
        if coding and (coding.scope == "static" or (coding.scope == "block" and spec.spans_blocks)):
            codes = scratch_codes(self.plan, coding, "h", rows, columns)
            self.plan.launches.append(self._launch(replace(spec, coding=coding), "w13", "b13", x, codes))
            return codes
        h = Rows(self.plan.scratch(2 * rows * columns), 2 * columns)
        self.add_first(tile, x, h)
        return self.add_encoding("h", h, rows)

    def add_second(self, tile: Tile, h: Rows | Coded, out: Rows, scatter: bool = False) -> None:
        weighted = self.order.weight_of_row is not None and not self.options.weight_on_input
        short = depth_of(self.operands["w2"]) <= _SHORT_DEPTH
        spec = GemmSpec(
            tile=tile,
            dtype=self.dtype,
            expert_capacity=self._capacity,
            scatter=scatter,
            bias_dtype=optional_dtype(self.operands, "b2"),
            weighting="after_bias" if weighted else None,
            early_weights=True,
            quant=self._quant("w2"),
            stores_boxes=tile.schedule == "tokenwise" and short and not scatter,
        )
        # It reads the sort's results without waiting, which is safe only after our GEMM1.
        launches = self.plan.launches
        follows_first = any(isinstance(launch.spec, GemmSpec) for launch in launches)
        launches.append(self._launch(spec, "w2", "b2", h, out)._replace(overlap=follows_first))

    def add_second_into_scratch(self, tile: Tile, h: Rows | Coded) -> Rows:
        pitch = 2 * self.operands["w2"].shape[1]
        rows = Rows(self.plan.scratch(self.order.rows * pitch), pitch)
        self.add_second(tile, h, rows)
        return rows

    def add_second_and_sum(
        self, tile: Tile, top_k: int, h: Rows | Coded, shared: Rows | None, out: Rows
    ) -> None:
        """Where a token's sum has one term, the GEMM writes the output itself."""
        if top_k == 1 and shared is None:
            self.add_second(tile, h, out, scatter=True)
            return
        hidden, rows = self.operands["w2"].shape[1], self.add_second_into_scratch(tile, h)
        spec = ReduceSpec(self.dtype, top_k, shared is not None)
        base, pitch = shared or (0, 0)
        params = ReduceParams(rows.base, self.order.row_of_slot, base, pitch, out.base, out.pitch, hidden)
        blocks = self.order.rows // top_k * ceil_div(hidden, spec.threads * VECTOR)
        self.plan.launches.append(Launch(spec, blocks, params))

    def _first_spec(self, tile: Tile) -> GemmSpec:
        weighted = self.order.weight_of_row is not None and self.options.weight_on_input
        return GemmSpec(
            tile=tile,
            dtype=self.dtype,
            expert_capacity=self._capacity,
            gather=self.order.token_of_row is not None,
            activation=self.options.epilogue,
            bias_dtype=optional_dtype(self.operands, "b13"),
            weighting="before_bias" if weighted else None,
            quant=self._quant("w13", "h_smooth" in self.operands),
        )

    def _quant(self, weights: str, smooth: bool = False) -> Quant | None:
        form = self.options.format
        return form.quant(self.operands[f"{weights}_scale"].dtype, smooth) if form else None

    def _scale_fields(
        self, weights: str, pairs: tuple[int, int] | None, x: Rows | Coded, out: Rows | Coded
    ) -> dict[str, Any]:
        form, smooth = self.options.format, self.operands.get("h_smooth")
        if form is None or not isinstance(x, Coded):
            return {}
        scale = self.operands[f"{weights}_scale"]
        return {
            "x_scales": x.scales,
            "x_scale_row_stride": x.row_stride,
            "x_scale_block_stride": x.block_stride,
            "weight_scales": Ref(scale.name),
            **scale_layout(form, self.operands[weights], scale, pairs)._asdict(),
            "smooth": optional_ref(self.operands, "h_smooth"),
            "smooth_expert_stride": smooth.strides[0] if smooth and len(smooth.shape) == 2 else 0,
            "out_scales": out.scales if isinstance(out, Coded) else 0,
        }

    @property
    def _capacity(self) -> int:
        return round_up(self.operands["w2"].shape[0], _CAPACITY_STEP)

    def _launch(self, spec: GemmSpec, weights: str, bias: str, x: Rows | Coded, out: Rows | Coded) -> Launch:
        tile, order, (experts, channels, _) = spec.tile, self.order, self.operands[weights].shape
        if spec.promotes and not spec.fits_partials(1, tile.tokens):
            raise ValueError(f"Tile {tile} leaves no registers for the partial sums that FP8 needs")
        columns, depth = channels // 2 if spec.gated else channels, depth_of(self.operands[weights])
        pairs = self.options.pair_strides(columns) if spec.gated else None
        bias_column_stride, bias_pair_stride = pairs or (1, 0)
        counter = order.counters.plus(4 * (weights == "w2")) if order.counters else 0
        params = GemmParams(
            offsets=order.offsets,
            token_of_row=order.token_of_row or 0,
            weight_of_row=order.weight_of_row or 0,
            x=x.base,
            x_pitch=x.pitch,
            bias=optional_ref(self.operands, bias),
            bias_expert_stride=self.operands[bias].strides[0] if spec.bias_dtype else 0,
            bias_column_stride=bias_column_stride,
            bias_pair_stride=bias_pair_stride,
            out=out.base,
            out_pitch=out.pitch,
            experts=experts,
            rows=order.rows,
            columns=columns,
            depth=depth,
            band=max(1, min(64, _BAND_BYTES // (2 * depth * tile.tokens))),
            limit=self.options.limit or 0.0,
            counter=counter,
            **self._scale_fields(weights, pairs, x, out),
        )
        if spec.block_scaled and spec.tokenwise and params.scale_pair_step % (BLOCK // 2) > 1:
            spec = replace(spec, scale_span=2 * CODES_VECTOR)
        first = weight_map(self.operands[weights], tile.channels, pairs)
        second = TensorMap(x.base, BoxLayout((depth, order.rows), (x.pitch,), (SLICE, spec.token_box)))
        most_token_tiles = min(order.rows, experts + order.rows // tile.tokens)
        blocks = min(self.gpu.sms * tile.blocks_per_sm, most_token_tiles * ceil_div(channels, tile.channels))
        third = TensorMap(out.base, BoxLayout((columns, order.rows), (out.pitch,), (SLICE, PANEL_ROWS)))
        maps = first, first if spec.gather else second, third if spec.stores_boxes else first
        return Launch(spec, blocks, params, maps)
