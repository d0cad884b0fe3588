"""The sum over ranks, the norm and the quantised formats."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from cute_kernels.specs.comm import QUANTS
from cute_kernels.specs.formats import ActivationFormat
from launch.api.norm import ExpertOutputs, Norm, Normed
from launch.arguments.checks import expect_choice
from launch.arguments.operands import operands_of
from launch.reference.formats import e4m3, over, peaks, quantize_rows
from launch.reference.layer import _widen

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def _contribution(x: Tensor | ExpertOutputs) -> Tensor:
    if isinstance(x, Tensor):
        return x
    rows, slots = _widen(x.rows), torch.arange(len(x.rows), device=x.rows.device)
    ids = slots if x.expert_ids is None else x.expert_ids.long()
    counts = (ids >= 0) & (ids < len(x.weights))
    if x.num_active is not None:
        counts &= slots < x.num_active
    weights = x.weights[ids * counts, :, None].to(rows.dtype)
    total = torch.where(counts[:, None, None], weights * rows, 0).sum(0)
    return (total if x.shared is None else total + x.shared).to(x.rows.dtype)


def _rms_norm(x: Tensor, weight: Tensor | None, norm: Norm) -> Tensor:
    x = x * (x.square().mean(-1, keepdim=True) + norm.eps).rsqrt()
    return x if weight is None else x * (weight.to(x.dtype) + norm.weight_offset)


def allreduce(inputs: Sequence[Tensor | ExpertOutputs], norm: Norm | None = None) -> Tensor | Normed:
    """Returns what every rank gets from all ranks' inputs. Those and their sum are rounded as on the wire."""
    terms = [_contribution(x) for x in inputs]
    dtype = terms[0].dtype
    total = sum(map(_widen, terms), _widen(terms[0]).new_zeros(())).to(dtype)
    if norm is None:
        return total
    norm._options.check(operands_of(norm._tensors))
    residual = _widen(total) if norm.bias is None else _widen(total) + norm.bias
    if norm.pre_norm:
        residual = _rms_norm(residual, norm.pre_weight, norm)
    if norm.residual is not None:
        residual = residual + norm.residual
    residual, outputs = residual.to(dtype), norm._options.outputs
    out = _rms_norm(_widen(residual), norm.weight, norm).to(dtype)
    residual = residual if norm.residual_out is None else norm.residual_out.copy_(residual)
    quant, scales = quantize(out, norm.quant, norm.quant_scale) if norm.quant else (None, None)
    return Normed(
        out if "out" in outputs else None, residual if "residual" in outputs else None, quant, scales
    )


def _e2m1(x: Tensor) -> Tensor:
    """Returns the nearest code, or the even one of two. Past 6 it saturates."""
    size, code = x.abs(), torch.zeros_like(x, dtype=torch.uint8)
    for upper in range(1, len(_E2M1)):
        midpoint = (_E2M1[upper - 1] + _E2M1[upper]) / 2
        code += size > midpoint if upper % 2 else size >= midpoint
    return code + 8 * x.signbit().byte()


def _swizzle(scales: Tensor) -> Tensor:
    padded = functional.pad(scales.view(torch.uint8), (0, -scales.shape[1] % 4, 0, -len(scales) % 128))
    rows, columns = padded.shape
    tiles = padded.view(rows // 128, 4, 32, columns // 4, 4)
    return tiles.permute(0, 3, 2, 1, 4).reshape(rows, columns).view(scales.dtype)


def quantize(x: Tensor, quant: str, quant_scale: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    """Returns the codes and scales of `[T, H]` values, in one of `Norm`'s formats."""
    expect_choice("quant", quant, QUANTS)
    x = x.float()
    if quant in ("fp8_token", "fp8_block"):
        return quantize_rows(x, ActivationFormat("e4m3", "block" if quant == "fp8_block" else "token"))
    if quant_scale is None:
        raise ValueError(f"quant={quant!r} needs quant_scale")
    if quant == "fp8_static":
        return e4m3(x / quant_scale), None
    scales = e4m3(over(quant_scale * peaks(x, 16), 6.0))
    divisors = scales.float().repeat_interleave(16, 1)
    codes = torch.where(divisors > 0, _e2m1(x * quant_scale / divisors), 0)
    return codes[:, ::2] | codes[:, 1::2] << 4, _swizzle(scales) if quant == "nvfp4_swizzled" else scales
