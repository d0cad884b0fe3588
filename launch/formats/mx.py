"""The scales of the microscaling formats: a power of two for every 32 weights, stored as its exponent."""

import torch
from torch import Tensor

from cute_kernels.specs.formats import SMALLEST_AMAX

GROUP = 32
BIAS = 127
SCALE_DTYPES = {torch.uint8: "ue8m0", torch.float8_e8m0fnu: "ue8m0"}


def split(weights: Tensor, largest_code: float) -> tuple[Tensor, Tensor]:
    """Returns `[E, rows, K]` weights over the least scales that bring them in range, and those scales."""
    groups = weights.unflatten(2, (-1, GROUP))
    exponents = (groups.abs().amax(3, keepdim=True).clamp(min=SMALLEST_AMAX) / largest_code).log2().ceil()
    return (groups / exponents.exp2()).flatten(2), (exponents.squeeze(3) + BIAS).to(torch.uint8)


def values(scales: Tensor, dtype: torch.dtype) -> Tensor:
    return scales.view(torch.float8_e8m0fnu).to(dtype)
