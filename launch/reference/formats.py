"""What codes stand for."""

import torch
from torch import Tensor
from torch.nn import functional

from cute_kernels.specs.formats import SCALE_BLOCK, ActivationFormat
from launch.api.experts import Experts
from launch.api.quantized import Quantized
from launch.formats.base import Stored


def over(x: Tensor, divisor: float) -> Tensor:
    """Divides exactly. By a Python number, a GPU would multiply by the rounded inverse."""
    return x / torch.full((), divisor, device=x.device)


def peaks(x: Tensor, block: int) -> Tensor:
    return functional.pad(x.abs(), (0, -x.shape[1] % block)).unflatten(1, (-1, block)).amax(-1)


def e4m3(x: Tensor) -> Tensor:
    return x.clamp(-448, 448).to(torch.float8_e4m3fn)


def _spread(scales: Tensor, columns: int) -> Tensor:
    return scales if scales.shape[-1] == 1 else scales.repeat_interleave(SCALE_BLOCK, -1)[..., :columns]


def quantize_rows(x: Tensor, target: ActivationFormat, static: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Returns the codes and scales of rows of activations."""
    x, columns, is_integer = x.float(), x.shape[1], target.element == "int8"
    if static is not None:
        return e4m3(x / static), static.view(1, 1)
    peak = peaks(x, SCALE_BLOCK if target.by_block else columns)
    scales = over(peak.clamp(min=1e-10), 127.0 if is_integer else 448.0)
    quotients = x / _spread(scales, columns)
    return quotients.round().to(torch.int8) if is_integer else e4m3(quotients), scales


def as_multiplied(given: Tensor | Quantized, experts: Experts, static: Tensor | None) -> Tensor:
    """Returns the values that a GEMM sees, in at least fp32."""
    target = experts._options.format.input_format(experts.input_quant)
    static = None if static is None else static.amax()
    wide = torch.promote_types(given.dtype, torch.float32)
    if isinstance(given, Quantized):
        codes, scales = given.codes, static if given.scales is None else given.scales
        if scales is None:
            raise ValueError("the input has no scales, and the experts have no static one")
    elif target and target.is_quantized:
        codes, scales = quantize_rows(given, target, static)
    else:
        return given.to(wide)
    return codes.to(wide) * _spread(torch.atleast_2d(scales), codes.shape[1]).to(wide)


def matrix_of(experts: Experts, name: str, expert: int, dtype: torch.dtype) -> Tensor:
    """Returns the values of one expert's "w13" or "w2"."""
    options, form = experts._options, experts._options.format
    pairs = options.row_pairs(form.depth_of(experts.w2)) if name == "w13" else None
    parts = (None if part is None else part[expert] for part in Stored.among(experts._tensors, name))
    return form.dequantize(Stored(*parts), pairs, dtype)
