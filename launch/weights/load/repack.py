"""Converts the integers that AWQ, GPTQ and compressed-tensors pack in other ways than the kernels read."""

import torch
from torch import Tensor

from launch.formats.four_bit import pack, unpack

_NIBBLES = 8  # in an int32
_AWQ_COLUMNS = (0, 2, 4, 6, 1, 3, 5, 7)  # that the nibbles of a word hold, the lowest first
_LARGEST_CODE, _SYMMETRIC_ZERO_POINT = 15, 8
_SIGN_BIT = -128


def _awq_codes(words: Tensor) -> Tensor:
    """Returns `[K, N / 8]` words as `[N, K / 8]` ones, widening an eighth of the codes at a time."""
    depth, count = words.shape
    pairs = words.view(torch.uint8).unflatten(1, (count, -1))
    codes = pairs.new_empty(count, _NIBBLES, depth // 2)
    for nibble, column in enumerate(_AWQ_COLUMNS):
        codes[:, column] = pack((pairs[:, :, nibble // 2] >> 4 * (nibble % 2) & _LARGEST_CODE).T)
    return codes.flatten(0, 1).view(torch.int32)


def _zero_points(words: Tensor, packing: str, name: str) -> Tensor:
    """Returns the `[groups, N]` values of `[groups, N / 8]` words."""
    values = unpack(words)
    if packing == "gemm":
        return values.unflatten(1, (-1, _NIBBLES))[:, :, torch.tensor(_AWQ_COLUMNS).argsort()].flatten(1)
    if packing == "gptq_v2":
        return values
    if (values == _LARGEST_CODE).any():  # the first version stores one less
        raise ValueError(
            f"{name} has a zero point that wrapped around, which GPTQ's writers store in different ways; "
            "save it with checkpoint_format='gptq_v2'"
        )
    return values + 1


def from_awq_or_gptq(
    parts: dict[str, Tensor], packing: str, has_zero_points: bool, name: str
) -> dict[str, Tensor]:
    """Returns one matrix's tensors as compressed-tensors would hold them."""
    if parts["data"].dtype != torch.int32 or "zero_points" not in parts:
        raise ValueError(f"{name} must have an int32 qweight, and qzeros")
    data = _awq_codes(parts["data"]) if packing == "gemm" else parts["data"].T
    values = _zero_points(parts["zero_points"], packing, name)
    converted = parts | {"data": data, "scales": parts["scales"].T}
    if has_zero_points:
        return converted | {"zero_points": pack(values).view(torch.int32).T}
    if (values != _SYMMETRIC_ZERO_POINT).any():
        raise ValueError(f"the config calls {name} symmetric, but its zero points are not all 8")
    del converted["zero_points"]
    return converted


def from_packed_int8(words: Tensor) -> Tensor:
    """Returns the int8 codes that compressed-tensors packs four to a word, each raised by 128."""
    return words.view(torch.int8) ^ _SIGN_BIT


def check_consecutive(group_of_column: Tensor, groups: int, name: str) -> None:
    """Raises unless each group's columns lie together, in the groups' order."""
    columns = len(group_of_column)
    if (group_of_column != torch.arange(columns) * groups // columns).any():
        raise ValueError(f"the groups of {name} are not consecutive (desc_act, or actorder by group)")
