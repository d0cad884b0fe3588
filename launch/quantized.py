"""Activations that arrive as 8-bit codes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from launch.planning.weights import ExpertOptions


class Quantized(NamedTuple):
    """Input for quantised experts, such as `Quantized(normed.quant, normed.scales)`."""

    codes: Tensor  # [T, H], of the weights' type
    scales: Tensor | None = None  # fp32 [T, ceil(H / 128)] for blocks, or [T, 1]; by default the static one
    dtype: torch.dtype = torch.bfloat16  # what the codes stand for, and the type of the result


def with_input(
    name: str, given: Tensor | Quantized, others: dict[str, Any], options: ExpertOptions
) -> tuple[dict[str, Any], ExpertOptions]:
    """A call's other tensors and its experts' options, with what its input adds to them."""
    if not isinstance(given, Quantized):
        return {name: given, **others}, options
    return {name: given.codes, f"{name}.scales": given.scales, **others}, options._replace(
        decoded=given.dtype
    )
