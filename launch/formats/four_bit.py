"""What the 4-bit formats have in common: two codes in a byte, and an input that is reordered to match."""

import math
from abc import abstractmethod

import torch
from torch import Tensor

from cute_kernels.specs.formats import ActivationFormat
from launch.arguments.operands import Operand
from launch.formats.base import RowPairs, Stored
from launch.formats.grouped import Grouped


def pack(codes: Tensor) -> Tensor:
    """Returns the codes two to a byte along the last dimension, with the even one in the low nibble."""
    codes = codes.to(torch.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4


def unpack(packed: Tensor) -> Tensor:
    """Returns the codes along the last dimension of a tensor of any type."""
    pairs = packed.reshape(-1).contiguous().view(torch.uint8).view(*packed.shape[:-1], -1)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


class FourBit(Grouped):
    dtypes = (torch.uint8, torch.int8, torch.int32, torch.float4_e2m1fn_x2)

    @abstractmethod
    def values(self, codes: Tensor, stored: Stored, pairs: RowPairs | None, dtype: torch.dtype) -> Tensor:
        """Returns the weights of one expert's `[rows, groups, size]` codes."""

    def as_matrices(self, data: Operand) -> Operand:
        """Returns the codes as `[E, rows, K / 2]` bytes."""
        data.expect_dtype(self.dtypes)
        if len(data.shape) not in (3, 4):
            return data.expect({"E": None, "rows": None, "K / 2": None}, self.dtypes)
        data.expect_dense_last()
        if len(data.shape) == 4 and data.shape[2] > 1 and data.strides[2] != data.shape[3]:
            raise ValueError(f"{data.name} has strides {list(data.strides)}; each row must be contiguous")
        strides = (*(data.dtype.itemsize * stride for stride in data.strides[:2]), 1)
        return data._replace(
            shape=(*data.shape[:2], self.depth_of(data) // 2), strides=strides, dtype=torch.uint8
        )

    def depth_of(self, data: Tensor | Operand) -> int:
        return 2 * data.dtype.itemsize * math.prod(data.shape[2:])

    def input_format(self, input_quant: str, static: bool = False) -> ActivationFormat:
        if input_quant == "fp8":
            return ActivationFormat("e4m3", "token", interleaved=True)
        return ActivationFormat("bfloat16", interleaved=True)

    def dequantize(self, stored: Stored, pairs: RowPairs | None, dtype: torch.dtype) -> Tensor:
        codes = unpack(stored.data.flatten(1)).unflatten(1, (math.prod(stored.scales.shape[1:]), -1))
        return self.values(codes, stored, pairs, dtype).flatten(1)
