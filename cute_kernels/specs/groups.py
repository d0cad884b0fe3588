"""Where group scales and zero points lie in shared memory.

They travel beside the weights, for one slice of a strip of 16 rows at a time. A row of scales may start on
any byte, and `cp.async` needs aligned words. So the words that cover it are copied, and the reader shifts.
"""

import math
from typing import NamedTuple

from cute_kernels.specs.base import ceil_div
from cute_kernels.specs.formats import SCALE_BYTES, WeightFormat

STRIP = 16  # weight rows: the M of a warp's MMA
WIDEST_COPY, NARROWEST_COPY = 8, 4  # bytes


class GroupLayout(NamedTuple):
    """The layout of one slice of one strip: each row's scales, and then two rows of packed zero points."""

    groups: int  # in a row
    advance: int  # groups from one slice to the next, which is 0 if a row has only one
    scale_bytes: int  # of one scale
    is_aligned: bool  # a row's first copy starts at its first scale
    copy_bytes: int
    copies: int  # for a row
    zero_points: bool

    @property
    def pitch(self) -> int:
        return self.copies * self.copy_bytes

    @property
    def zero_point_offset(self) -> int:
        return STRIP * self.pitch

    @property
    def strip_bytes(self) -> int:
        return self.zero_point_offset + (2 * 4 * self.groups if self.zero_points else 0)


def group_layout(weights: WeightFormat, slice_bytes: int) -> GroupLayout:
    assert weights.scales is not None
    advance = 8 * slice_bytes // weights.bits // weights.scales.depth if weights.scales.depth else 0
    groups, scale_bytes = max(1, advance), SCALE_BYTES[weights.scales.dtype]
    row_bytes = groups * scale_bytes
    alignment = max(scale_bytes, math.gcd(weights.scales.alignment, row_bytes))
    is_aligned = alignment >= NARROWEST_COPY
    if is_aligned:  # two lanes share a row
        copy_bytes = min(alignment, max(NARROWEST_COPY, row_bytes // 2))
        copies = row_bytes // copy_bytes
    else:
        copy_bytes = min(WIDEST_COPY, max(NARROWEST_COPY, row_bytes))
        copies = ceil_div(row_bytes + copy_bytes - alignment, copy_bytes)
    return GroupLayout(groups, advance, scale_bytes, is_aligned, copy_bytes, copies, weights.zero_points)
