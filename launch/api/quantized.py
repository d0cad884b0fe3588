"""Activations that arrive as 8-bit codes."""

from typing import NamedTuple

import torch
from torch import Tensor

from launch.arguments.names import Tensors


class Quantized(NamedTuple):
    """Input for quantised experts, such as `Quantized(normed.quant, normed.scales)`."""

    codes: Tensor  # [T, H], of the weights' type
    scales: Tensor | None = None  # fp32 [T, ceil(H / 128)] for blocks, or [T, 1]; by default the static one
    dtype: torch.dtype = torch.bfloat16  # what the codes stand for, and the type of the result


def with_input(name: str, given: Tensor | Quantized, others: Tensors) -> tuple[Tensors, torch.dtype | None]:
    """Returns a call's tensors with its input first and, if that is `Quantized`, the type it stands for."""
    if isinstance(given, Quantized):
        return {name: given.codes, f"{name}.scales": given.scales, **others}, given.dtype
    return {name: given, **others}, None
