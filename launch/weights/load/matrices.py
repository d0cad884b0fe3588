"""Reads one expert's matrix, and finds its format from its tensors."""

from typing import NamedTuple

import torch
from torch import Tensor

from cute_kernels.specs.base import ceil_div
from cute_kernels.specs.formats import SCALE_BLOCK
from launch.arguments.operands import HALVES, dtype_name
from launch.formats import format_named, mx
from launch.formats.recognize import recognize
from launch.weights.families import Fields
from launch.weights.load import repack

Parts = dict[str, Tensor]  # of one matrix, by the keys of a `Module`'s tensors

_FP8 = torch.float8_e4m3fn
_BYTES = (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu)  # types that torch can do little with
_EXPONENT_SHIFT, _MANTISSA = 23, 2**23 - 1  # of an fp32


class Matrix(NamedTuple):
    """One projection of one expert, laid out as `Experts` takes it."""

    name: str
    quant: str | None
    parts: Parts


def _described(tensor: Tensor) -> str:
    return f"{dtype_name(tensor.dtype)} {list(tensor.shape)}"


def _eight_bit(data: Tensor, scales: Tensor, stated: str | None) -> str | None:
    """Returns the format whose scales have this shape. Of several, it is the one that the config states."""
    rows, depth = data.shape
    if data.dtype == _FP8 and scales.dtype == torch.uint8 and scales.shape == (rows, depth // mx.GROUP):
        return "mxfp8"
    blocks = ceil_div(rows, SCALE_BLOCK), ceil_div(depth, SCALE_BLOCK)
    fits = {
        "channel": scales.shape in [(rows,), (rows, 1)],
        "block": scales.shape == blocks,
        "tensor": scales.numel() <= 2 and data.dtype == _FP8,  # gate and up may have one each
    }
    quants = [recognize(data.dtype, granularity) for granularity, fit in fits.items() if fit]
    return stated if stated in quants else next(iter(quants), None)


def _quant_of(name: str, parts: Parts, depth: int, stated: str | None) -> str | None:
    data, scales, quant = parts["data"], parts.get("scales"), None
    if scales is None:
        if data.dtype in HALVES:
            return None
        raise ValueError(f"{name} is {dtype_name(data.dtype)} and has no scales; it must be bf16 or fp16")
    if data.dtype in (_FP8, torch.int8) and data.shape[1] == depth:
        quant = _eight_bit(data, scales, stated)
    elif "global_scales" in parts:
        quant = "nvfp4"
    elif data.dtype in (torch.uint8, torch.int8) and scales.dtype == torch.uint8:
        quant = "mxfp4"
    elif scales.dtype in HALVES and data.dtype == torch.int32:
        quant = "int4"
    if quant is None:
        raise ValueError(
            f"{name} is {_described(data)} with scales of {_described(scales)}, for rows of {depth} weights, "
            "which is no supported format"
        )
    return quant


def _as_exponents(name: str, scales: Tensor) -> Tensor:
    """Returns the ue8m0 bytes of scales that DeepSeek stores in fp32."""
    bits = scales.float().view(torch.int32)
    if (bits & _MANTISSA).any() or (bits <= 0).any():
        raise ValueError(f"the config's scale_fmt is ue8m0, but the scales of {name} are not powers of two")
    return (bits >> _EXPONENT_SHIFT).to(torch.uint8)


def _in_common_layout(name: str, given: Parts, stated: Fields, packing: str | None) -> Parts:
    """Returns the tensors without what is peculiar to their publisher. Most stay views of the file."""
    parts = {key: part.view(torch.uint8) if part.dtype in _BYTES else part for key, part in given.items()}
    parts["data"] = parts["data"].flatten(1)  # gpt-oss has a dimension for each group
    if "scales" not in parts:
        return parts
    if packing:
        parts = repack.from_awq_or_gptq(parts, packing, stated.get("zero_points", True), name)
    elif stated.get("quant", "").startswith("int8") and parts["data"].dtype == torch.int32:
        parts["data"] = repack.from_packed_int8(parts["data"])
    if parts["scales"].dim() == 4:  # ModelOpt's blocks
        parts["scales"] = parts["scales"].squeeze((1, 3))
    if stated.get("ue8m0") and parts["scales"].is_floating_point():
        parts["scales"] = _as_exponents(name, parts["scales"])
    if (inverse := parts.pop("inverse_global_scales", None)) is not None:
        parts["global_scales"] = 1 / inverse.float()
    if (order := parts.pop("group_of_column", None)) is not None:
        repack.check_consecutive(order, parts["scales"].shape[-1], name)
    zero_points = parts.get("zero_points")
    if stated.get("zero_points"):
        if zero_points is None:
            raise ValueError(f"the config gives {name} zero points, but it has none")
    elif zero_points is not None and zero_points.dtype != torch.int32 and not zero_points.float().any():
        del parts["zero_points"]  # compressed-tensors once saved them for symmetric weights too
    return parts


def read_matrix(
    name: str, given: Parts, shape: tuple[int, int], stated: Fields, packing: str | None
) -> Matrix:
    """Returns a matrix of this many rows and columns of weights.

    Args:
        name: The projection's, for messages.
        given: Its tensors as they were published.
        shape: What the config gives it.
        stated: The format that the config gives it, which says what tensors do not show.
        packing: That of AWQ or GPTQ, if the checkpoint is theirs.
    """
    if given["data"].dim() < 2:
        raise ValueError(f"{name} is {_described(given['data'])}, and not a matrix")
    parts = _in_common_layout(name, given, stated, packing)
    quant = _quant_of(name, parts, shape[1], stated.get("quant"))
    if quant not in (None, stated.get("quant")):  # a scheme need not list all that it leaves in 16 bits
        raise ValueError(f"{name} is {quant}, but the config makes it {stated.get('quant', '16-bit')}")
    found = len(parts["data"]), format_named(quant).depth_of(parts["data"][None])
    if found != shape:
        raise ValueError(f"{name} holds {list(found)} weights, but the config gives it {list(shape)}")
    for key in ["global_scales", *(["scales"] if quant == "fp8_tensor" else [])]:
        if key in parts:
            parts[key] = parts[key].flatten()
    return Matrix(name, quant, parts)
