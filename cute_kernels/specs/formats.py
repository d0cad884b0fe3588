"""How the two operands of a matmul are stored, as the kernels see it."""

from dataclasses import dataclass
from typing import Literal

from cute_kernels.specs.base import ceil_div

SCALE_BLOCK = 128  # elements that share a block scale, along each axis
BITS = {"bfloat16": 16, "float16": 16, "e4m3": 8, "int8": 8, "e2m1": 4, "int4": 4}  # of each type of element
SCALE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "ue8m0": 1, "e4m3": 1}
RUN = 32  # consecutive weights of a row, with group scales, that a quad decodes together
# The ue8m0 scales, 2**-16 to 2**10, whose product with every e2m1 value is exact in e5m2.
FP8_SCALE_CODES = range(111, 138)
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
    dtype: str = "float32"
    alignment: int = 1  # of group scales: each row starts and ends on so many bytes, 1, 4 or 8


@dataclass(frozen=True)
class WeightFormat:
    """A weight is its element, less its zero point, times its scale and its matrix's global scale."""

    element: str
    scales: Scales | None = None
    zero_points: bool = False  # one for each scale. Without them, that of "int4" is 8.
    global_scale: bool = False

    @property
    def bits(self) -> int:
        return BITS[self.element]

    @property
    def by_block(self) -> bool:
        """Returns whether each slice of K has its own scale, which is applied to the slice's product."""
        return self.scales is not None and self.scales.rows > 1

    @property
    def by_group(self) -> bool:
        """Returns whether a row's scales are applied to its elements, before they are multiplied."""
        return self.bits == 4 or (
            self.scales is not None and self.scales.rows == 1 and bool(self.scales.depth)
        )

    @property
    def by_channel(self) -> bool:
        """Returns whether there is one scale for all of K, which can be applied to the finished product."""
        return self.scales is not None and self.scales.depth is None and not self.by_group

    @property
    def has_ue8m0_scales(self) -> bool:
        return self.scales is not None and self.scales.dtype == "ue8m0"


@dataclass(frozen=True)
class ActivationFormat:
    """A value is its element times a scale: one that is given, or found for each token or each block."""

    element: str
    scope: Scope | None = None  # None for 16-bit values, which have no scale
    interleaved: bool = False  # each run of K is in the order in which 4-bit weights are decoded

    @property
    def bits(self) -> int:
        return BITS[self.element]

    @property
    def is_quantized(self) -> bool:
        return self.scope is not None

    @property
    def has_dynamic_scales(self) -> bool:
        return self.scope in ("token", "block")

    @property
    def by_block(self) -> bool:
        return self.scope == "block"

    def scales_in_row(self, columns: int) -> int:
        return ceil_div(columns, SCALE_BLOCK) if self.by_block else 1
