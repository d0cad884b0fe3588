"""How the two operands of a matmul are stored, as the kernels see it."""

from dataclasses import dataclass
from typing import Literal

from cute_kernels.specs.base import ceil_div

SCALE_BLOCK = 128  # elements that share a block scale, along each axis
BITS = {"bfloat16": 16, "float16": 16, "e4m3": 8, "int8": 8}  # of each type of element
LARGEST_CODE = {"e4m3": 448.0, "int8": 127.0}
SMALLEST_AMAX = 1e-10  # keeps the scale of a zero row, and its inverse, finite

Scope = Literal["static", "token", "block"]


@dataclass(frozen=True)
class Scales:
    """The part of a weight matrix that shares one scale, and the type in which a scale is stored.

    One scale for a whole matrix is a scale for each row, with a stride of 0.
    """

    rows: int
    depth: int | None  # elements of K, or None for all of them
    dtype: Literal["float32", "ue8m0"] = "float32"


@dataclass(frozen=True)
class WeightFormat:
    """A weight is its element times its scale, if it has one."""

    element: str
    scales: Scales | None = None

    @property
    def bits(self) -> int:
        return BITS[self.element]

    @property
    def by_block(self) -> bool:
        """Returns whether the scale changes along K, so that the mainloop has to apply it."""
        return self.scales is not None and self.scales.depth is not None

    @property
    def by_channel(self) -> bool:
        """Returns whether there is one scale for all of K, which can be applied to the finished product."""
        return self.scales is not None and self.scales.depth is None

    @property
    def has_ue8m0_scales(self) -> bool:
        return self.scales is not None and self.scales.dtype == "ue8m0"


@dataclass(frozen=True)
class ActivationFormat:
    """A value is its element times a scale: one that is given, or found for each token or each block."""

    element: str
    scope: Scope | None = None  # None for 16-bit values, which have no scale

    @property
    def bits(self) -> int:
        return BITS[self.element]

    @property
    def is_quantized(self) -> bool:
        return self.scope is not None

    @property
    def by_block(self) -> bool:
        return self.scope == "block"

    def scales_in_row(self, columns: int) -> int:
        return ceil_div(columns, SCALE_BLOCK) if self.by_block else 1
