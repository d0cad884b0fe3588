"""Checks a layer's weights, and describes them as two matrices."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from cute_kernels.specs.decode import window_format
from cute_kernels.specs.formats import ActivationFormat
from cute_kernels.specs.matmul import ACTIVATIONS, Activation, MatmulSpec, Weighting
from cute_kernels.specs.routing import MAX_EXPERTS, MAX_TOP_K
from launch.arguments.checks import expect_choice, expect_flag, expect_integer
from launch.arguments.operands import FLOATS, INTEGERS, Operand, Operands, dtype_name_of
from launch.formats import DENSE, FORMATS, Format, format_named
from launch.formats.base import RowPairs, ScaleLayout, Stored
from launch.problem.shape import LayerShape, key_dtype

DEFAULT_LIMITS = {"swiglu_oai": 7.0, "swiglu_step": 7.0}  # of the activations that always clamp
ONLY_GATED = (*DEFAULT_LIMITS, "situ")
LAYOUTS = ("gate_up", "up_gate", "interleaved")
SCALES = (*Stored.names("w13")[1:], *Stored.names("w2")[1:], "x_scale", "h_scale", "h_smooth")
EXPERT_TENSORS = ("w13", "w2", "b13", "b2", "expert_map", *SCALES)


class ExpertOptions(NamedTuple):
    """The fields of `Experts` that are not tensors."""

    activation: str
    gated: bool
    layout: str = "gate_up"
    limit: float | None = None
    weight_on_input: bool = False
    quant: str | None = None
    input_quant: str = "auto"

    def check(self) -> None:
        expect_choice("quant", self.quant, (None, *FORMATS))
        expect_choice("input_quant", self.input_quant, self.format.input_quants)
        expect_choice("activation", self.activation, ACTIVATIONS)
        expect_choice("layout", self.layout, LAYOUTS)
        expect_flag("gated", self.gated)
        expect_flag("weight_on_input", self.weight_on_input)
        if self.limit is not None and not (isinstance(self.limit, int | float) and 0 < self.limit < math.inf):
            raise ValueError(f"limit={self.limit!r}; it must be a positive, finite number or None")
        if self.activation == "situ" and self.limit is not None:
            raise ValueError(f"activation='situ' has bounds of its own, so it takes no limit={self.limit}")
        if not self.gated:
            if self.activation in ONLY_GATED:
                raise ValueError(f"activation={self.activation!r} needs gated=True")
            if self.limit is not None:
                raise ValueError(f"limit={self.limit} needs gated=True")
            if self.layout != "gate_up":
                raise ValueError(f"layout={self.layout!r} needs gated=True")

    @property
    def format(self) -> Format:
        return format_named(self.quant)

    @property
    def epilogue(self) -> Activation:
        if not self.gated:
            return Activation(self.activation, None, clamped=False)
        clamped = self.limit is not None
        return Activation(self.activation, "second" if self.layout == "up_gate" else "first", clamped)

    def row_pairs(self, intermediate: int) -> RowPairs | None:
        """Returns where w13 has the rows of each column of h, or None if it is not gated."""
        if not self.gated:
            return None
        return RowPairs(2, 1) if self.layout == "interleaved" else RowPairs(1, intermediate)


@dataclass(frozen=True, eq=False)
class Matrix:
    """One matrix of every expert, with all that is applied to its input and its product.

    It is compared by identity, so whatever is derived from it is cheap to cache.
    """

    stored: Stored  # of operands
    format: Format
    experts: int
    rows: int
    depth: int  # K, in elements
    pairs: RowPairs | None
    scale_layout: ScaleLayout
    bias: Operand | None
    input_format: ActivationFormat | None  # what its input is converted to. "bfloat16" is either half type.
    input_scale: Operand | None  # if that is static: one, or one for each expert, of which the largest serves
    weighting: Weighting | None = None  # where the routing weight is applied, if it is here
    activation: Activation | None = None
    limit: float = 0.0
    smoothing: Operand | None = None
    shared: "Matrix | None" = None  # the shared expert's, which the kernels take as one more of these

    @property
    def all_experts(self) -> int:
        """Returns how many experts the kernels see, with the shared one."""
        return self.experts + 1 if self.shared else self.experts

    @property
    def data(self) -> Operand:
        return self.stored.data

    @property
    def takes_codes(self) -> bool:
        """Returns whether its input may be given as a `Quantized`."""
        return self.input_format is not None and not self.input_format.interleaved

    def converted_input(self, dtype: str) -> ActivationFormat | None:
        """Returns what its input is converted to, in a call whose 16-bit type is `dtype`."""
        if self.input_format is None or self.input_format.is_quantized:
            return self.input_format
        return replace(self.input_format, element=dtype)

    @property
    def columns(self) -> int:
        """Returns the columns of its output."""
        return self.rows // 2 if self.pairs else self.rows

    @property
    def row_words(self) -> int:
        """Returns the 16-bit words in one of its rows, which is how the kernels count K."""
        return self.data.shape[2] * self.data.dtype.itemsize // 2

    @property
    def row_pitch(self) -> int:
        """Returns the bytes from the start of one row to the next."""
        return self.data.strides[1] * self.data.dtype.itemsize

    def spec(self, dtype: str, gather: bool = False, weighted: bool = True) -> MatmulSpec:
        """Returns its matmul in a call whose 16-bit type is `dtype`, and whose rows may have weights."""
        multiplied = self.converted_input(dtype) or ActivationFormat(dtype)
        return MatmulSpec(
            weights=self.format.weight_format(dtype, self.stored),
            input=replace(multiplied, scope="token") if self.input_scale else multiplied,
            out_dtype=dtype,
            gather=gather,
            activation=self.activation,
            bias_dtype=dtype_name_of(self.bias),
            weighting=self.weighting if weighted else None,
            smoothing=self.smoothing is not None,
            has_shared_expert=self.shared is not None,
        )

    def decode_spec(self, dtype: str) -> MatmulSpec:
        """Returns its matmul as the decode kernels run it."""
        spec = self.spec(dtype)
        return replace(spec, input=window_format(spec.weights, spec.input))


@dataclass(frozen=True, eq=False)
class Weights:
    """The experts that one GPU holds."""

    w13: Matrix
    w2: Matrix
    expert_map: Operand | None
    options: ExpertOptions

    @property
    def experts(self) -> int:
        """Returns the number of experts over all ranks."""
        return self.expert_map.shape[0] if self.expert_map else self.w2.experts

    @property
    def hidden(self) -> int:
        return self.w2.rows

    def shape(self, top_k: int) -> LayerShape:
        expect_integer("top_k", top_k, 1, MAX_TOP_K)
        w2, options = self.w2, self.options
        is_static = w2.input_scale is not None
        dtype = key_dtype(w2.format, options.input_quant, is_static) if options.quant else w2.data.dtype_name
        has_bias = self.w13.bias is not None or w2.bias is not None
        sizes = self.experts, w2.experts, top_k, w2.rows, w2.depth
        return LayerShape(
            dtype, *sizes, options.activation, bool(options.gated), has_bias, w2.shared is not None
        )


def check_sizes(w2_shape: Sequence[int], hidden: int, intermediate: int, form: Format) -> None:
    for name, size in [("hidden size H", hidden), ("intermediate size I", intermediate)]:
        if size % form.size_multiple or size == 0:
            raise ValueError(
                f"w2 has shape {list(w2_shape)}; the {name}={size} must be a positive multiple of "
                f"{form.size_multiple}"
            )


def _sizes_of(w2: Operand, form: Format) -> tuple[int, ...]:
    """Returns E, H and I."""
    if form is DENSE and any(w2.dtype in other.dtypes for other in FORMATS.values()):
        raise TypeError(f"w2 is {w2.dtype_name}, so quant must name its format: {', '.join(FORMATS)}")
    local, hidden, _ = form.as_matrices(w2).expect({"E": None, "H": None, "I": None}, form.dtypes).shape
    intermediate = form.depth_of(w2)
    expect_integer("w2's number of experts E", local, 1, MAX_EXPERTS)
    check_sizes(w2.shape, hidden, intermediate, form)
    return local, hidden, intermediate


def _check_static_scale(scale: Operand, options: ExpertOptions, experts: int) -> None:
    if options.quant is None:
        raise ValueError(f"{scale.name} needs quant, one of {', '.join(map(repr, FORMATS))}")
    if not options.format.quantizes_input(options.input_quant):
        raise ValueError(
            f"input_quant={options.input_quant!r} leaves the activations in 16 bits, "
            f"so it takes no {scale.name}"
        )
    if not options.format.takes_static_scales:
        raise ValueError(
            f"quant={options.quant!r} finds its activations' scales itself, so it takes no {scale.name}"
        )
    if scale.shape[:1] == (experts,) and experts > 1:
        scale.expect({"E": experts}, [torch.float32]).expect_dense_last()
    else:
        scale.expect_one_of([{"one element, or E": 1}, {}], [torch.float32])


def check_smoothing(smoothing: Operand, experts: int, intermediate: int) -> Operand:
    shapes = [{"E": experts, "I": intermediate}, {"I": intermediate}]
    return smoothing.expect_one_of(shapes, [torch.float32]).expect_dense_last()


def _check_data(data: Operand, sizes: dict[str, int], w2: Operand, form: Format) -> Operand:
    """Checks `w13` or `w2`, which is to hold weights of these sizes, and returns it as matrices."""
    matrices, (*outer, (name, depth)) = form.as_matrices(data), sizes.items()
    packing = form.depth_of(w2) // w2.shape[2]  # weights in an element
    last = {name if packing == 1 else f"{name} / {packing}": depth // packing}
    matrices.expect(dict(outer) | last, [w2.dtype]).expect_dense_last().expect_aligned()
    if any(size > 1 and stride == 0 for size, stride in zip(data.shape, data.strides, strict=True)):
        raise ValueError(f"{data.name} has strides {list(data.strides)}; no stride may be 0")
    return matrices


def _check_stored(operands: Operands, name: str, sizes: dict[str, int], options: ExpertOptions) -> Stored:
    """Returns a matrix's operands, after checking its data, and that it has those of its format."""
    form, (_, scales, zero_points, global_scales) = options.format, Stored.names(name)
    for extra, is_taken in [(zero_points, form.takes_zero_points), (global_scales, form.needs_global_scales)]:
        if extra in operands and not is_taken:
            raise ValueError(f"quant={options.quant!r} takes no {extra}")
    return Stored(
        _check_data(operands[name], sizes, form.as_matrices(operands["w2"]), form),
        operands[scales] if options.quant else operands.get(scales),
        operands.get(zero_points),
        operands[global_scales] if form.needs_global_scales else None,
    )


def _check_matrix(
    operands: Operands,
    names: tuple[str, ...],
    sizes: dict[str, int],
    options: ExpertOptions,
    pairs: RowPairs | None,
) -> Matrix:
    """Checks the tensors that `names` lists: the matrix with its scales, its bias, and its input's scale."""
    name, bias_name, input_scale_name = names
    form, stored = options.format, _check_stored(operands, name, sizes, options)
    experts, rows, depth = sizes.values()
    if input_scale := operands.get(input_scale_name):
        _check_static_scale(input_scale, options, experts)
    return Matrix(
        stored=stored,
        format=form,
        experts=experts,
        rows=rows,
        depth=depth,
        pairs=pairs,
        scale_layout=form.check_scales(stored, pairs) if stored.scales else ScaleLayout(),
        bias=operands.optional_vector(bias_name, dict(list(sizes.items())[:2]), FLOATS),
        input_format=form.input_format(options.input_quant, static=input_scale is not None),
        input_scale=input_scale,
    )


@functools.lru_cache(maxsize=1024)
def _check_weights(given: tuple[Operand | None, ...], options: ExpertOptions) -> Weights:
    operands = Operands(
        {name: operand for name, operand in zip(EXPERT_TENSORS, given, strict=True) if operand}
    )
    local, hidden, intermediate = _sizes_of(operands["w2"], options.format)
    rows = {"2I": 2 * intermediate} if options.gated else {"I": intermediate}
    sizes, pairs = {"E": local, **rows, "H": hidden}, options.row_pairs(intermediate)
    w13 = _check_matrix(operands, ("w13", "b13", "x_scale"), sizes, options, pairs)
    sizes = {"E": local, "H": hidden, "I": intermediate}
    w2 = _check_matrix(operands, ("w2", "b2", "h_scale"), sizes, options, None)
    if smoothing := operands.get("h_smooth"):
        if options.quant is None:
            raise ValueError(f"h_smooth needs quant, one of {', '.join(map(repr, FORMATS))}")
        check_smoothing(smoothing, local, intermediate)
    if expert_map := operands.optional_vector("expert_map", {"all experts": None}, INTEGERS):
        expect_integer("expert_map's length", expert_map.shape[0], 1, MAX_EXPERTS)

    w13 = replace(w13, activation=options.epilogue, limit=options.limit or 0.0, smoothing=smoothing)
    if options.weight_on_input:
        return Weights(replace(w13, weighting="before_bias"), w2, expert_map, options)
    return Weights(w13, replace(w2, weighting="after_bias"), expert_map, options)


def check_weights(operands: Operands, options: ExpertOptions, prefix: str = "") -> Weights:
    """Returns the same object for all layers of a model, and checks only the first of them.

    The operands' names start with `prefix`.
    """
    options.check()
    return _check_weights(tuple(operands.get(prefix + name) for name in EXPERT_TENSORS), options)
