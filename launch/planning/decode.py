"""Plans a layer as the two decode kernels."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

from cute_kernels.specs.base import VECTOR, ceil_div
from cute_kernels.specs.decode import (
    HINT_BYTES,
    HINTS,
    LONGEST_ROW,
    MOST_SLOTS,
    FirstSpec,
    SecondParams,
    SecondSpec,
    StreamParams,
    StreamSpec,
    SumParams,
    WeightParams,
)
from cute_kernels.specs.product import ProductSpec
from cute_kernels.specs.routing import ChoiceParams, Choices
from launch.planning.codes import Coded, coding_of, scratch_codes
from launch.planning.operand import INT32_LIMIT
from launch.planning.plan import Launch, Ref, Rows, optional_ref
from launch.planning.products import Products
from launch.planning.tactic import Gpu, LayerShape
from launch.planning.weights import depth_of

Spec = TypeVar("Spec", bound=StreamSpec)
MOST_TEAMS = 6
_TEAMS_LEAD = 6e6  # bytes that could be streamed in the time that grouping takes


def can_decode(shape: LayerShape, tokens: int) -> bool:
    return tokens * shape.top_k <= MOST_SLOTS and shape.row_bytes <= LONGEST_ROW


def takes_teams(gpu: Gpu, shape: LayerShape, choices: Choices, tokens: int) -> bool:
    """Whether each token gets blocks of its own. They start sooner, but share neither weights nor work.

    They must fill the GPU exactly: an SM that one launch leaves free gets two blocks of the next.
    """
    if tokens == 1:
        return True
    if not 0 < tokens <= MOST_TEAMS or gpu.sms % tokens or choices.map_dtype or choices.live_tokens_dtype:
        return False
    hit = shape.experts * (1 - (1 - shape.top_k / shape.experts) ** tokens)
    return (tokens * shape.top_k - hit) * shape.expert_bytes < _TEAMS_LEAD


@dataclass(frozen=True)
class Decode(Products):
    """Each block sorts for itself, so of `order` only `row_of_slot` is ever written."""

    choices: Choices
    choice_params: ChoiceParams
    lone: bool

    def add_first(self, x: Rows | Coded) -> Rows | Coded:
        """Returns h. A block sees too few of its columns to quantise it, unless its scale is static."""
        spec, columns = self._spec(FirstSpec, self.first, "x", x), self.operands["w2"].shape[2]
        h: Rows | Coded
        if self.options.format and "h_scale" in self.operands:
            coding = self.options.format.coding(static=True)
            spec, h = (
                replace(spec, coding=coding),
                scratch_codes(self.plan, coding, "h", self.order.rows, columns),
            )
        else:
            h = self.scratch_rows(columns)
        self._launch(spec, self._stream(spec, "w13", "x", x, h))
        return h

    def add_second_into_scratch(self, h: Rows | Coded) -> Rows:
        spec = self._spec(SecondSpec, self.second, "h", h, sums=False)
        return self._add_second(spec, h, SumParams(self.order.row_of_slot))

    def add_second_and_sum(self, h: Rows | Coded, shared: Rows | None, out: Rows) -> None:
        spec = self._spec(SecondSpec, self.second, "h", h, shared=shared is not None)
        pitch = 2 * VECTOR * ceil_div(self.operands["w2"].shape[1] // VECTOR, self._blocks)
        near_pitch = pitch if pitch * self.order.rows <= self._teams * spec.spare_bytes else 0
        base, shared_pitch = shared or (0, 0)
        self._add_second(spec, h, SumParams(0, near_pitch, base, shared_pitch, *out))

    def _add_second(self, spec: SecondSpec, h: Rows | Coded, total: SumParams) -> Rows:
        rows = self.scratch_rows(self.operands["w2"].shape[1])
        self._launch(spec, SecondParams(self._stream(spec, "w2", "h", h, rows), total))
        return rows

    def _launch(self, spec: FirstSpec | SecondSpec, params: StreamParams | SecondParams) -> None:
        self.plan.launches.append(Launch(spec, self._blocks, params, teams=self._teams))

    @property
    def _teams(self) -> int:
        return self.choice_params.route.tokens if self.lone else 1

    @property
    def _blocks(self) -> int:
        """In a team."""
        return self.gpu.sms // self._teams

    @cached_property
    def _hints(self) -> Ref:
        return self.plan.scratch(HINTS * HINT_BYTES)

    def _spec(
        self, kind: type[Spec], product: ProductSpec, name: str, given: Rows | Coded, **fields: Any
    ) -> Spec:
        """`name` is "x" or "h"."""
        form, lone = self.options.format, self.lone
        encodes = coding_of(form, self.operands, name) if form and isinstance(given, Rows) else None
        spec = kind(**vars(product), choices=self.choices, encodes=encodes, lone=lone, **fields)
        weights, rows = ("w13", 1) if name == "x" else ("w2", self.choices.top_k)
        larger = replace(spec, roomy=True)
        return larger if lone and larger.window(depth_of(self.operands[weights])).rows >= rows else spec

    def _stream(
        self, spec: StreamSpec, weights: str, name: str, given: Rows | Coded, out: Rows | Coded
    ) -> StreamParams:
        w, gemm = self.operands[weights], self.params(weights, given, out)
        gemm = gemm._replace(x_scales=gemm.x_scales or optional_ref(self.operands, f"{name}_scale"))
        column, half = self.pairs(weights) or (1, VECTOR)
        expert, row = (w.dtype.itemsize * stride for stride in w.strides[:2])
        if column * row >= INT32_LIMIT:
            raise ValueError(
                f"{weights} has strides {list(w.strides)}; to decode, its rows must be under 1 GiB apart"
            )
        layout = WeightParams(Ref(weights), expert, column * row, half * row)
        return StreamParams(gemm, layout, self.choice_params, spec.window(gemm.depth), self._hints)
