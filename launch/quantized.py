"""Activations that arrive as 8-bit codes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from launch.experts import Experts
from launch.planning.operand import expect_type
from launch.planning.weights import ExpertOptions


class Quantized(NamedTuple):
    """Input for quantised experts, such as `Quantized(normed.quant, normed.scales)`."""

    codes: Tensor  # [T, H], of the weights' type
    scales: Tensor | None = None  # fp32 [T, ceil(H / 128)] for blocks, or [T, 1]; by default the static one
    dtype: torch.dtype = torch.bfloat16  # what the codes stand for, and the type of the result


def with_input(
    name: str, given: Tensor | Quantized, experts: Experts
) -> tuple[dict[str, Any], ExpertOptions]:
    """The tensors and options of a GEMM's input and its experts."""
    expect_type("experts", experts, Experts)
    if not isinstance(given, Quantized):
        return {name: given, **experts._tensors}, experts._options
    tensors = {name: given.codes, f"{name}.scales": given.scales, **experts._tensors}
    return tensors, experts._options._replace(decoded=given.dtype)
