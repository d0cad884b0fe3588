"""Plans the two grouped GEMMs and the sum over a token's experts."""

from dataclasses import dataclass

from cute_kernels.specs.base import VECTOR, ceil_div, round_up
from cute_kernels.specs.gemm import SLICE, GemmParams, GemmSpec, Tile
from cute_kernels.specs.rows import ReduceParams, ReduceSpec
from launch.planning.operand import Operands, optional_dtype
from launch.planning.plan import BoxLayout, Launch, Plan, Rows, TensorMap, optional_ref
from launch.planning.routing import Sorted
from launch.planning.tactic import Gpu
from launch.planning.weights import ExpertOptions, weight_map

_BAND_BYTES = 16 * 2**20  # of input, kept in L2 while an expert's weights pass over it
_CAPACITY_STEP = 256  # coarse, so that most models share their cubins


@dataclass(frozen=True)
class Gemms:
    """Adds launches to `plan`, for the rows of `order`."""

    plan: Plan
    gpu: Gpu
    operands: Operands
    options: ExpertOptions
    order: Sorted

    def add_first(self, tile: Tile, x: Rows, h: Rows) -> None:
        weighted = self.order.weight_of_row is not None and self.options.weight_on_input
        spec = GemmSpec(
            tile=tile,
            dtype=self._dtype,
            expert_capacity=self._capacity,
            gather=self.order.token_of_row is not None,
            activation=self.options.epilogue,
            bias_dtype=optional_dtype(self.operands, "b13"),
            weighting="before_bias" if weighted else None,
        )
        self.plan.launches.append(self._launch(spec, "w13", "b13", x, h))

    def add_second(self, tile: Tile, h: Rows, out: Rows, scatter: bool = False) -> None:
        weighted = self.order.weight_of_row is not None and not self.options.weight_on_input
        spec = GemmSpec(
            tile=tile,
            dtype=self._dtype,
            expert_capacity=self._capacity,
            scatter=scatter,
            bias_dtype=optional_dtype(self.operands, "b2"),
            weighting="after_bias" if weighted else None,
            early_weights=True,
        )
        # It reads the sort's results without waiting, which is safe only straight after our GEMM1.
        launches = self.plan.launches
        follows_first = bool(launches) and isinstance(launches[-1].spec, GemmSpec)
        launches.append(self._launch(spec, "w2", "b2", h, out)._replace(overlap=follows_first))

    def add_second_into_scratch(self, tile: Tile, h: Rows) -> Rows:
        pitch = 2 * self.operands["w2"].shape[1]
        rows = Rows(self.plan.scratch(self.order.rows * pitch), pitch)
        self.add_second(tile, h, rows)
        return rows

    def add_second_and_sum(self, tile: Tile, top_k: int, h: Rows, shared: Rows | None, out: Rows) -> None:
        """Where a token's sum has one term, the GEMM writes the output itself."""
        if top_k == 1 and shared is None:
            self.add_second(tile, h, out, scatter=True)
            return
        hidden, rows = self.operands["w2"].shape[1], self.add_second_into_scratch(tile, h)
        spec = ReduceSpec(self._dtype, top_k, shared is not None)
        base, pitch = shared or (0, 0)
        params = ReduceParams(rows.base, self.order.row_of_slot, base, pitch, out.base, out.pitch, hidden)
        blocks = self.order.rows // top_k * ceil_div(hidden, spec.threads * VECTOR)
        self.plan.launches.append(Launch(spec, blocks, params))

    @property
    def _dtype(self) -> str:
        return self.operands["w2"].dtype_name

    @property
    def _capacity(self) -> int:
        return round_up(self.operands["w2"].shape[0], _CAPACITY_STEP)

    def _launch(self, spec: GemmSpec, weights: str, bias: str, x: Rows, out: Rows) -> Launch:
        tile, order, (experts, channels, depth) = spec.tile, self.order, self.operands[weights].shape
        columns = channels // 2 if spec.gated else channels
        pairs = self.options.pair_strides(columns) if spec.gated else None
        bias_column_stride, bias_pair_stride = pairs or (1, 0)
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
        )
        first = weight_map(self.operands[weights], tile.channels, pairs)
        second = TensorMap(x.base, BoxLayout((depth, order.rows), (x.pitch,), (SLICE, spec.token_box)))
        most_token_tiles = min(order.rows, experts + order.rows // tile.tokens)
        blocks = min(self.gpu.sms * tile.blocks_per_sm, most_token_tiles * ceil_div(channels, tile.channels))
        return Launch(spec, blocks, params, (first, first if spec.gather else second))
