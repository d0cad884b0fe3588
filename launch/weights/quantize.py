"""Quantises 16-bit experts."""

import dataclasses

import torch
from torch import Tensor

from launch.api.experts import Experts
from launch.arguments.checks import expect_choice, expect_type
from launch.arguments.operands import operands_of
from launch.formats import FORMATS, Format
from launch.formats.base import RowPairs
from launch.problem.weights import check_smoothing

_BATCH_ELEMENTS = 2**26  # of weights held in fp32 at once


def _quantize(
    weights: Tensor, form: Format, pairs: RowPairs | None, ue8m0: bool, smoothing: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Returns the codes and scales of the matrices, after dividing their columns by `smoothing`."""
    count = len(weights) if weights.is_meta else max(1, _BATCH_ELEMENTS // weights[0].numel())
    codes, scales = None, []
    for batch in (slice(first, first + count) for first in range(0, len(weights), count)):
        wide = weights.detach()[batch].float()
        if smoothing is not None:
            wide = wide / smoothing.expand(len(weights), -1)[batch, None]
        batch_codes, batch_scales = form.quantize(wide, pairs, ue8m0)
        if codes is None:
            codes = batch_codes.new_empty(len(weights), *batch_codes.shape[1:])
        codes[batch] = batch_codes
        scales.append(batch_scales)
    assert codes is not None
    return codes, torch.cat(scales)


def quantize_experts(
    experts: Experts,
    quant: str,
    *,
    ue8m0: bool = False,
    x_scale: Tensor | None = None,
    h_scale: Tensor | None = None,
    h_smooth: Tensor | None = None,
    input_quant: str | None = None,
) -> Experts:
    """Returns 16-bit experts in an 8-bit format, rounded to nearest. Gate and up get separate scales.

    Args:
        experts: In bf16 or fp16.
        quant: "fp8_block", "fp8_tensor", "fp8_channel" or "int8_channel".
        ue8m0: Round block scales up to powers of two, and store only their exponents.
        x_scale, h_scale: Static scales, as in `Experts`.
        h_smooth: As in `Experts`. `w2` is divided by it, so the layer's function stays the same.
        input_quant: As in `Experts`. By default it stays as it is.
    """
    expect_type("experts", experts, Experts)
    expect_choice("quant", quant, FORMATS)
    if experts.quant:
        raise ValueError(f"the experts are {experts.quant} already")
    described = experts._weights().w13
    if h_smooth is not None:
        given = operands_of({"w2": experts.w2, "h_smooth": h_smooth})
        check_smoothing(given["h_smooth"], described.experts, described.columns)
    w13, w13_scale = _quantize(experts.w13, FORMATS[quant], described.pairs, ue8m0)
    w2, w2_scale = _quantize(experts.w2, FORMATS[quant], None, ue8m0, h_smooth)
    return dataclasses.replace(
        experts,
        w13=w13,
        w2=w2,
        quant=quant,
        w13_scale=w13_scale,
        w2_scale=w2_scale,
        x_scale=x_scale,
        h_scale=h_scale,
        h_smooth=h_smooth,
        input_quant=input_quant or experts.input_quant,
    )
