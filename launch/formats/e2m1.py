"""FP4: a sign, two bits of exponent and one of mantissa."""

import torch
from torch import Tensor

LARGEST = 6.0
_SIGN = 8


def encode(values: Tensor) -> Tensor:
    """Returns the codes of the nearest values, saturating. Ties go to the even code."""
    size = values.abs().clamp(max=LARGEST)
    magnitudes = torch.minimum(torch.minimum(2 * size, size + 2), size / 2 + 4).round().to(torch.uint8)
    return magnitudes + _SIGN * (values < 0).to(torch.uint8)


def decode(codes: Tensor, dtype: torch.dtype) -> Tensor:
    magnitudes = (codes % _SIGN).to(dtype)
    size = torch.maximum(torch.maximum(magnitudes / 2, magnitudes - 2), 2 * magnitudes - 8)
    return torch.where(codes < _SIGN, size, -size)
