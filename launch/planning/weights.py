"""Checks a layer's weights, and describes them to the GEMMs where they lie."""

import math
from typing import Any, NamedTuple

import torch

from cute_kernels.specs.base import VECTOR
from cute_kernels.specs.gemm import SLICE
from cute_kernels.specs.product import ACTIVATIONS, Activation
from cute_kernels.specs.routing import MAX_EXPERTS, MAX_TOP_K
from launch.planning.formats import CODES_VECTOR, FORMATS, Format, check_scales
from launch.planning.operand import (
    FLOATS,
    HALVES,
    INTEGERS,
    Operand,
    Operands,
    expect_choice,
    expect_integer,
)
from launch.planning.plan import BoxLayout, Ref, TensorMap
from launch.planning.tactic import STATIC, LayerShape

LAYOUTS = ("gate_up", "up_gate", "interleaved")


class ExpertOptions(NamedTuple):
    """The fields of `Experts` that are not tensors."""

    activation: str
    gated: bool
    layout: str
    limit: float | None
    weight_on_input: bool
    quant: str | None
    decoded: torch.dtype | None = None  # if a call's input is `Quantized`, the type that it stands for

    def check(self) -> None:
        expect_choice("quant", self.quant, (None, *FORMATS))
        expect_choice("activation", self.activation, ACTIVATIONS)
        expect_choice("layout", self.layout, LAYOUTS)
        expect_choice("gated", self.gated, (True, False))
        expect_choice("weight_on_input", self.weight_on_input, (True, False))
        if self.limit is not None and not (isinstance(self.limit, int | float) and 0 < self.limit < math.inf):
            raise ValueError(f"limit={self.limit!r}; it must be a positive, finite number or None")
        if not self.gated:
            if self.activation == "swiglu_oai":
                raise ValueError("activation='swiglu_oai' needs gated=True")
            if self.limit is not None:
                raise ValueError(f"limit={self.limit} needs gated=True")
            if self.layout != "gate_up":
                raise ValueError(f"layout={self.layout!r} needs gated=True")

    def keywords(self) -> dict[str, Any]:
        """Of `Experts`."""
        return {name: value for name, value in self._asdict().items() if name != "decoded"}

    @property
    def format(self) -> Format | None:
        return FORMATS[self.quant] if self.quant else None

    @property
    def epilogue(self) -> Activation:
        if not self.gated:
            return Activation(self.activation, None, clamped=False)
        clamped = self.limit is not None
        return Activation(self.activation, "second" if self.layout == "up_gate" else "first", clamped)

    def pair_strides(self, intermediate: int) -> tuple[int, int] | None:
        """Rows of w13 from one column of h to the next, and from a pair's first row to its second."""
        if not self.gated:
            return None
        return (2, 1) if self.layout == "interleaved" else (1, intermediate)


def _check_matrices(w: Operand) -> None:
    w.expect_dense_last().expect_aligned()
    if any(size > 1 and stride == 0 for size, stride in zip(w.shape, w.strides, strict=True)):
        raise ValueError(f"{w.name} has strides {list(w.strides)}; no stride may be 0")


def check_weights(operands: Operands, options: ExpertOptions, top_k: int = 1) -> LayerShape:
    options.check()
    expect_integer("top_k", top_k, 1, MAX_TOP_K)
    w2, form = operands["w2"], options.format
    if form is None and w2.dtype in [other.dtype for other in FORMATS.values()]:
        raise TypeError(f"w2 is {w2.dtype_name}, so quant must name its format: {', '.join(FORMATS)}")
    w2.expect({"E": None, "H": None, "I": None}, [form.dtype] if form else HALVES)
    vector = CODES_VECTOR if form else VECTOR
    local, hidden, intermediate = w2.shape
    expect_integer("w2's number of experts E", local, 1, MAX_EXPERTS)
    for name, size in [("hidden size H", hidden), ("intermediate size I", intermediate)]:
        if size % vector or size == 0:
            raise ValueError(
                f"w2 has shape {list(w2.shape)}; the {name}={size} must be a positive multiple of {vector}"
            )
    rows = {"2I": 2 * intermediate} if options.gated else {"I": intermediate}
    _check_matrices(operands["w13"].expect({"E": local, **rows, "H": hidden}, [w2.dtype]))
    _check_matrices(w2)
    check_scales(operands, options.quant, options.pair_strides(intermediate))
    for name, columns in [("b13", rows), ("b2", {"H": hidden})]:
        if name in operands:
            operands[name].expect({"E": local, **columns}, FLOATS).expect_dense_last()
    experts = local
    if "expert_map" in operands:
        (experts,) = operands["expert_map"].expect({"all experts": None}, INTEGERS).expect_dense_last().shape
        expect_integer("expert_map's length", experts, 1, MAX_EXPERTS)
    return LayerShape(
        dtype=(options.quant or w2.dtype_name) + STATIC * ("h_scale" in operands),
        experts=experts,
        local_experts=local,
        top_k=top_k,
        hidden=hidden,
        intermediate=intermediate,
        activation=options.activation,
        gated=bool(options.gated),
        bias="b13" in operands or "b2" in operands,
    )


def depth_of(w: Operand) -> int:
    """K as the GEMM counts it."""
    return w.shape[2] * w.dtype.itemsize // 2


def activation_dtype(operands: Operands, options: ExpertOptions, name: str) -> torch.dtype:
    """The 16-bit type of a call whose input is `name`."""
    if options.decoded is None:
        given = operands[name]
        allowed = HALVES if options.quant else [operands["w2"].dtype]
        if options.quant and given.dtype == operands["w2"].dtype:
            raise TypeError(f"{name} is {given.dtype_name}; pass it with its scales, as a launch.Quantized")
        return given.expect_dtype(allowed).dtype
    if options.quant is None:
        raise TypeError(f"{name} is Quantized, but the experts are not")
    expect_choice(f"{name}.dtype", options.decoded, HALVES)
    return options.decoded


def weight_map(w: Operand, part: range, channels: int, pairs: tuple[int, int] | None = None) -> TensorMap:
    """Boxes of `channels` of the rows in `part`. With `pairs`, eight rows of each half alternate in a box."""
    experts, rows, size = w.shape[0], len(part), w.dtype.itemsize
    depth, row = depth_of(w), size * w.strides[1]
    expert = size * w.strides[0] if experts > 1 else rows * row
    if pairs is None:
        layout = BoxLayout((depth, rows, experts), (row, expert), (SLICE, channels, 1))
    else:
        column, pair = pairs[0] * row, pairs[1] * row
        sizes, box = (depth, 8, 2, rows // 16, experts), (SLICE, 8, 2, channels // 16, 1)
        layout = BoxLayout(sizes, (column, pair, 8 * column, expert), box)
    return TensorMap(Ref(w.name, part.start * row), layout)
