"""Quantises 16-bit experts."""

import dataclasses

from torch import Tensor

from launch.api.experts import Experts
from launch.arguments.checks import expect_choice, expect_type
from launch.arguments.operands import operands_of
from launch.formats import FORMATS, Format
from launch.formats.base import Recipe, RowPairs, Stored
from launch.problem.weights import check_sizes, check_smoothing

_BATCH_ELEMENTS = 2**26  # of weights held in fp32 at once


def _quantize(
    weights: Tensor, form: Format, pairs: RowPairs | None, recipe: Recipe, smoothing: Tensor | None = None
) -> Stored:
    """Returns the tensors of the matrices, after dividing their columns by `smoothing`."""
    count = len(weights) if weights.is_meta else max(1, _BATCH_ELEMENTS // weights[0].numel())
    whole: list[Tensor | None] = []
    for batch in (slice(first, first + count) for first in range(0, len(weights), count)):
        wide = weights.detach()[batch].float()
        if smoothing is not None:
            wide = wide / smoothing.expand(len(weights), -1)[batch, None]
        parts = form.quantize(wide, pairs, recipe, weights.dtype)
        whole = whole or [None if p is None else p.new_empty(len(weights), *p.shape[1:]) for p in parts]
        for tensor, part in zip(whole, parts, strict=True):
            if tensor is not None:
                tensor[batch] = part
    return Stored(*whole)


def _check_recipe(recipe: Recipe, form: Format) -> None:
    for field, value in recipe._asdict().items():
        if value != Recipe._field_defaults[field] and field not in form.recipe_fields:
            takers = " or ".join(
                repr(name) for name, other in FORMATS.items() if field in other.recipe_fields
            )
            raise ValueError(f"{field}={value} needs quant={takers}")


def quantize_experts(
    experts: Experts,
    quant: str,
    *,
    ue8m0: bool = False,
    x_scale: Tensor | None = None,
    h_scale: Tensor | None = None,
    h_smooth: Tensor | None = None,
    input_quant: str | None = None,
    group_size: int | None = None,
    zero_points: bool = False,
) -> Experts:
    """Returns 16-bit experts in 8 or 4 bits, rounded to nearest. Gate and up get separate scales.

    Args:
        experts: In bf16 or fp16.
        quant: "fp8_block", "fp8_tensor", "fp8_channel", "mxfp8", "int8_block", "int8_channel", "mxfp4",
            "nvfp4" or "int4".
        ue8m0: Round block scales up to powers of two, and store only their exponents.
        x_scale, h_scale: Static scales, as in `Experts`.
        h_smooth: As in `Experts`. `w2` is divided by it, so the layer's function stays the same.
        input_quant: As in `Experts`. By default it stays as it is.
        group_size: For "int4": 32, 64 or, by default, 128 weights share a scale, or with -1 a whole row.
        zero_points: For "int4": give each group one, in place of a range that is symmetric about 0.
    """
    expect_type("experts", experts, Experts)
    expect_choice("quant", quant, FORMATS)
    if experts.quant:
        raise ValueError(f"the experts are {experts.quant} already")
    form, recipe = FORMATS[quant], Recipe(ue8m0, group_size, zero_points)
    _check_recipe(recipe, form)
    described = experts._weights().w13
    check_sizes(experts.w2.shape, described.depth, described.columns, form)
    if h_smooth is not None:
        given = operands_of({"w2": experts.w2, "h_smooth": h_smooth})
        check_smoothing(given["h_smooth"], described.experts, described.columns)
    return dataclasses.replace(
        experts,
        **_quantize(experts.w13, form, described.pairs, recipe).by_name("w13"),
        **_quantize(experts.w2, form, None, recipe, h_smooth).by_name("w2"),
        quant=quant,
        x_scale=x_scale,
        h_scale=h_scale,
        h_smooth=h_smooth,
        input_quant=input_quant or experts.input_quant,
    )
