"""Prepares weights ahead of serving. These helpers make new tensors, with PyTorch, on any device."""

import dataclasses
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cute_kernels.specs.base import ceil_div
from cute_kernels.specs.quantize import BLOCK, LARGEST, SMALLEST_PEAK
from launch.experts import Experts
from launch.planning.formats import FORMATS, Format, check_smoothing
from launch.planning.operand import expect_choice, expect_integer, expect_type, operands_of
from launch.planning.shards import columns_of_rank

_BATCH_ELEMENTS = 2**26  # of weights held in fp32 at once


def _halves(experts: Experts) -> int:
    """Parts of w13 that lie one after the other."""
    return 2 if experts.gated and experts.layout != "interleaved" else 1


def _cut(tensor: Tensor, dim: int, spans: list[range], halves: int = 1) -> Tensor:
    parts = tensor.detach().chunk(halves, dim)
    return torch.cat([part.narrow(dim, span.start, len(span)) for part in parts for span in spans], dim)


def _blocks(spans: list[range]) -> list[range]:
    return [range(span.start // BLOCK, ceil_div(span.stop, BLOCK)) for span in spans]


def _check_blocks_can_be_cut(experts: Experts, spans: list[range], scale: Tensor) -> None:
    whole, last = experts.w2.shape[2], spans[-1]
    if _halves(experts) == 2 and scale.shape[1] != 2 * ceil_div(whole, BLOCK):
        raise ValueError(f"with I={whole}, one block of w13_scale spans gate and up, so it cannot be sharded")
    into_block = 2 * last.start % BLOCK
    if experts.layout == "interleaved" and into_block and into_block + 2 * len(last) > BLOCK:
        raise ValueError(f"interleaved block scales cannot be cut at column {last.start} of I={whole}")


def shard_experts(experts: Experts, rank: int, world_size: int) -> Experts:
    """One rank's share for tensor parallelism. The ranks' outputs sum to the layer's.

    Gate and up are cut separately, and only rank 0 keeps the down bias. Nothing is quantised again:
    with block scales a rank gets whole blocks, and then at most a part of one more.
    """
    expect_type("experts", experts, Experts)
    expect_integer("world_size", world_size, 1)
    expect_integer("rank", rank, 0, world_size - 1)
    form, halves, given = experts._options.format, _halves(experts), experts._tensors
    columns = columns_of_rank(experts.w2.shape[2], form, rank, world_size)
    step = 2 if experts.layout == "interleaved" else 1
    rows = [range(step * span.start, step * span.stop) for span in columns]
    cuts = {
        "w13": (1, rows, halves),
        "b13": (1, rows, halves),
        "w2": (2, columns, 1),
        "h_smooth": (-1, columns, 1),
    }
    if form and form.sharing == "channel":
        cuts["w13_scale"] = cuts["w13"]
    if form and form.sharing == "block":
        _check_blocks_can_be_cut(experts, columns, given["w13_scale"])
        cuts |= {"w13_scale": (1, _blocks(rows), halves), "w2_scale": (2, _blocks(columns), 1)}
    shards: dict[str, Any] = {name: _cut(given[name], *cut) for name, cut in cuts.items() if name in given}
    return dataclasses.replace(experts, **shards, b2=experts.b2 if rank == 0 else None)


def _encode(w: Tensor, form: Format, ue8m0: bool) -> tuple[Tensor, Tensor]:
    """Codes and scales of fp32 `[E, parts, rows, depth]`. No scale spans two parts."""
    rows, depth = w.shape[2:]
    high, wide = {"block": (BLOCK, BLOCK), "tensor": (rows, depth), "channel": (1, depth)}[form.sharing]
    padded = functional.pad(w, (0, -depth % wide, 0, -rows % high))
    blocks, largest = padded.unflatten(3, (-1, wide)).unflatten(2, (-1, high)), LARGEST[form.codes]
    scales = blocks.abs().amax((3, 5), keepdim=True).clamp(min=SMALLEST_PEAK) / largest
    if ue8m0:
        scales = scales.log2().ceil().exp2()
    codes = (blocks / scales).clamp(-largest, largest).reshape(padded.shape)[:, :, :rows, :depth]
    codes = (codes.round() if form.codes == "int8" else codes).to(form.dtype)
    scales = scales[:, :, :, 0, :, 0].flatten(1, 2)
    return codes, scales.to(torch.float8_e8m0fnu) if ue8m0 else scales


def _quantize(
    w: Tensor, form: Format, halves: int, interleaved: bool, ue8m0: bool, smooth: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    codes, scales = torch.empty(w.shape, dtype=form.dtype, device=w.device), []
    apart = interleaved and form.sharing == "tensor"

    def in_parts(matrices: Tensor) -> Tensor:
        return (
            matrices.unflatten(1, (-1, 2)).transpose(1, 2) if apart else matrices.unflatten(1, (halves, -1))
        )

    count = len(w) if w.is_meta else max(1, _BATCH_ELEMENTS // w[0].numel())
    for batch in (slice(first, first + count) for first in range(0, len(w), count)):
        wide = w.detach()[batch].float()
        if smooth is not None:
            wide = wide / smooth.expand(len(w), -1)[batch, None]
        batch_codes, batch_scales = _encode(in_parts(wide), form, ue8m0)
        in_parts(codes[batch]).copy_(batch_codes)
        scales.append(batch_scales if form.sharing == "block" else batch_scales.squeeze(2).squeeze(1))
    return codes, torch.cat(scales)


def quantize_experts(
    experts: Experts,
    quant: str,
    *,
    ue8m0: bool = False,
    x_scale: Tensor | None = None,
    h_scale: Tensor | None = None,
    h_smooth: Tensor | None = None,
) -> Experts:
    """16-bit experts in an 8-bit format, rounded to nearest. Gate and up get separate scales.

    Args:
        experts: In bf16 or fp16.
        quant: "fp8_block", "fp8_tensor", "fp8_channel" or "int8_channel".
        ue8m0: Round block scales up to powers of two, and store only their exponents.
        x_scale, h_scale: Static scales, as in `Experts`.
        h_smooth: As in `Experts`. `w2` is divided by it, so the layer's function stays the same.
    """
    expect_type("experts", experts, Experts)
    expect_choice("quant", quant, FORMATS)
    if experts.quant:
        raise ValueError(f"the experts are {experts.quant} already")
    form = FORMATS[quant]
    if ue8m0 and form.sharing != "block":
        raise ValueError("ue8m0=True needs quant='fp8_block'")
    if h_smooth is not None:
        check_smoothing(operands_of({"w2": experts.w2, "h_smooth": h_smooth}))
    w13, w13_scale = _quantize(experts.w13, form, _halves(experts), experts.layout == "interleaved", ue8m0)
    w2, w2_scale = _quantize(experts.w2, form, 1, False, ue8m0, h_smooth)
    scales: dict[str, Any] = {
        "w13_scale": w13_scale,
        "w2_scale": w2_scale,
        "x_scale": x_scale,
        "h_scale": h_scale,
    }
    return dataclasses.replace(experts, w13=w13, w2=w2, quant=quant, h_smooth=h_smooth, **scales)
