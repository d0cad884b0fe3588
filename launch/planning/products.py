"""Describes a layer's two products to whichever kernels run them."""

from dataclasses import dataclass
from typing import Any

from cute_kernels.specs.gemm import GemmParams
from cute_kernels.specs.product import ProductSpec, Quant
from launch.planning.codes import Coded
from launch.planning.formats import scale_layout
from launch.planning.operand import Operands, optional_dtype
from launch.planning.plan import Plan, Ref, Rows, optional_ref
from launch.planning.routing import Sorted
from launch.planning.tactic import Gpu
from launch.planning.weights import ExpertOptions, depth_of


@dataclass(frozen=True)
class Products:
    """The base of planners that add launches to `plan`, for the rows of `order`."""

    plan: Plan
    gpu: Gpu
    operands: Operands
    options: ExpertOptions
    order: Sorted
    dtype: str  # of the activations

    @property
    def first(self) -> ProductSpec:
        weighted = self.order.weight_of_row is not None and self.options.weight_on_input
        return ProductSpec(
            dtype=self.dtype,
            gather=self.order.token_of_row is not None,
            activation=self.options.epilogue,
            bias_dtype=optional_dtype(self.operands, "b13"),
            weighting="before_bias" if weighted else None,
            quant=self._quant("w13", "h_smooth" in self.operands),
        )

    @property
    def second(self) -> ProductSpec:
        weighted = self.order.weight_of_row is not None and not self.options.weight_on_input
        return ProductSpec(
            dtype=self.dtype,
            bias_dtype=optional_dtype(self.operands, "b2"),
            weighting="after_bias" if weighted else None,
            quant=self._quant("w2"),
        )

    def scratch_rows(self, columns: int) -> Rows:
        return Rows(self.plan.scratch(2 * columns * self.order.rows), 2 * columns)

    def pairs(self, weights: str) -> tuple[int, int] | None:
        """`weights` is "w13" or "w2"."""
        return self.options.pair_strides(self.operands["w2"].shape[2]) if weights == "w13" else None

    def params(self, weights: str, x: Rows | Coded, out: Rows | Coded) -> GemmParams:
        order, pairs, (experts, channels, _) = self.order, self.pairs(weights), self.operands[weights].shape
        bias, (bias_column_stride, bias_pair_stride) = weights.replace("w", "b"), pairs or (1, 0)
        return GemmParams(
            offsets=order.offsets,
            token_of_row=order.token_of_row or 0,
            weight_of_row=order.weight_of_row or 0,
            x=x.base,
            x_pitch=x.pitch,
            bias=optional_ref(self.operands, bias),
            bias_expert_stride=self.operands[bias].strides[0] if bias in self.operands else 0,
            bias_column_stride=bias_column_stride,
            bias_pair_stride=bias_pair_stride,
            out=out.base,
            out_pitch=out.pitch,
            experts=experts,
            rows=order.rows,
            columns=channels // 2 if pairs else channels,
            depth=depth_of(self.operands[weights]),
            limit=self.options.limit or 0.0,
            out_scales=out.scales if isinstance(out, Coded) else 0,
            **self._input_scales(x),
            **self._weight_scales(weights),
        )

    def _quant(self, weights: str, smooth: bool = False) -> Quant | None:
        form = self.options.format
        return form.quant(self.operands[f"{weights}_scale"].dtype, smooth) if form else None

    @staticmethod
    def _input_scales(x: Rows | Coded) -> dict[str, Any]:
        if not isinstance(x, Coded):
            return {}
        return {
            "x_scales": x.scales,
            "x_scale_row_stride": x.row_stride,
            "x_scale_block_stride": x.block_stride,
        }

    def _weight_scales(self, weights: str) -> dict[str, Any]:
        form, smooth = self.options.format, self.operands.get("h_smooth")
        if form is None:
            return {}
        scale = self.operands[f"{weights}_scale"]
        return {
            "weight_scales": Ref(scale.name),
            **scale_layout(form, self.operands[weights], scale, self.pairs(weights))._asdict(),
            "smooth": optional_ref(self.operands, "h_smooth"),
            "smooth_expert_stride": smooth.strides[0] if smooth and len(smooth.shape) == 2 else 0,
        }
