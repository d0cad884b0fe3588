"""What 8-bit codes stand for."""

import torch
from torch import Tensor
from torch.nn import functional

from cute_kernels.specs.base import ceil_div
from cute_kernels.specs.quantize import BLOCK
from launch.experts import Experts
from launch.planning.formats import Format
from launch.quantized import Quantized


def over(x: Tensor, divisor: float) -> Tensor:
    """By a Python number, a GPU would multiply by the rounded inverse."""
    return x / torch.full((), divisor, device=x.device)


def peaks(x: Tensor, block: int) -> Tensor:
    return functional.pad(x.abs(), (0, -x.shape[1] % block)).unflatten(1, (-1, block)).amax(-1)


def e4m3(x: Tensor) -> Tensor:
    return x.clamp(-448, 448).to(torch.float8_e4m3fn)


def _spread(scales: Tensor, columns: int) -> Tensor:
    return scales if scales.shape[-1] == 1 else scales.repeat_interleave(BLOCK, -1)[..., :columns]


def encode(x: Tensor, form: Format, static: Tensor | None) -> tuple[Tensor, Tensor]:
    """The codes and scales of rows of activations."""
    x, columns, integer = x.float(), x.shape[1], form.codes == "int8"
    if static is not None:
        return e4m3(x / static), static.view(1, 1)
    peak = peaks(x, BLOCK if form.sharing == "block" else columns)
    scales = over(peak.clamp(min=1e-10), 127.0 if integer else 448.0)
    quotients = x / _spread(scales, columns)
    return quotients.round().to(torch.int8) if integer else e4m3(quotients), scales


def as_multiplied(given: Tensor | Quantized, experts: Experts, static: Tensor | None) -> Tensor:
    """The values that a GEMM sees, in at least fp32."""
    form = experts._options.format
    if isinstance(given, Quantized):
        codes, scales = given.codes, static if given.scales is None else given.scales
        if scales is None:
            raise ValueError("the input has no scales, and the experts have no static one")
    elif form:
        codes, scales = encode(given, form, static)
    else:
        return given.to(torch.promote_types(given.dtype, torch.float32))
    wide = torch.promote_types(given.dtype, torch.float32)
    return codes.to(wide) * _spread(torch.atleast_2d(scales), codes.shape[1]).to(wide)


def matrix_of(experts: Experts, name: str, expert: int, dtype: torch.dtype) -> Tensor:
    """One expert's "w13" or "w2"."""
    codes, form = getattr(experts, name)[expert].to(dtype), experts._options.format
    if form is None:
        return codes
    scales, (rows, columns) = getattr(experts, f"{name}_scale")[expert], codes.shape
    scales = (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).to(dtype)
    interleaved = name == "w13" and experts.layout == "interleaved"
    if form.sharing != "block":
        count = rows // scales.numel()
        scales = scales.flatten()
        return codes * (scales.repeat(count) if interleaved else scales.repeat_interleave(count))[:, None]
    in_halves = (
        name == "w13" and experts.gated and not interleaved and len(scales) == 2 * ceil_div(rows // 2, BLOCK)
    )
    parts = scales.chunk(2 if in_halves else 1)
    by_row = torch.cat([part.repeat_interleave(BLOCK, 0)[: rows // len(parts)] for part in parts])
    return codes * _spread(by_row, columns)
