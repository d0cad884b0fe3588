"""What the formats have in common whose rows have a scale for each group of weights."""

import math
from dataclasses import replace

import torch

from cute_kernels.specs.formats import RUN, Scales, WeightFormat
from cute_kernels.specs.groups import NARROWEST_COPY, WIDEST_COPY
from launch.arguments.operands import Operand
from launch.formats.base import Cut, Format, RowPairs, ScaleLayout, Stored

ZERO_POINT_ROWS = 8  # whose zero points share an int32
_UNGATED = RowPairs(1, 0)


def _alignment(scales: Operand) -> int:
    """Returns the widest copy with which every row of the scales starts and ends, or 1 if there is none."""
    lengths = [*scales.strides[:2], *scales.shape[2:]] if len(scales.shape) == 3 else [1]
    alignment = math.gcd(WIDEST_COPY, scales.misalignment, *(scales.dtype.itemsize * n for n in lengths))
    return alignment if alignment >= NARROWEST_COPY else 1


def _scaled(spans: list[range], divisor: int) -> list[range]:
    return [range(span.start // divisor, span.stop // divisor) for span in spans]


class Grouped(Format):
    size_multiple = RUN
    input_quants: tuple[str, ...] = ("auto", "none")

    element: str
    scale_dtypes: dict[torch.dtype, str]  # each with its name in a spec
    group_sizes: tuple[int, ...]  # the smallest first

    def _group_size(self, stored: Stored) -> int | None:
        """Returns the weights that share a scale, or None if all of a row do."""
        size = self.depth_of(stored.data) // math.prod(stored.scales.shape[2:])
        return size if size in self.group_sizes else None

    def weight_format(self, dtype: str, stored: Stored | None = None) -> WeightFormat:
        scales = Scales(1, self.group_sizes[0], next(iter(self.scale_dtypes.values())))
        if stored is None:
            return WeightFormat(self.element, scales, self.takes_zero_points, self.needs_global_scales)
        scale_dtype, alignment = self.scale_dtypes[stored.scales.dtype], _alignment(stored.scales)
        scales = replace(scales, depth=self._group_size(stored), dtype=scale_dtype, alignment=alignment)
        return WeightFormat(self.element, scales, stored.zero_points is not None, self.needs_global_scales)

    def _scale_shapes(self, depth: int) -> list[dict[str, int]]:
        """Returns the last dimension that a matrix's scales may have."""
        return [{f"K / {size}": depth // size} for size in self.group_sizes if depth % size == 0]

    def check_scales(self, stored: Stored, pairs: RowPairs | None) -> ScaleLayout:
        data, scales = stored.data, stored.scales
        outer = {"E": data.shape[0], "rows": data.shape[1]}
        shapes = [outer | last for last in self._scale_shapes(self.depth_of(data))]
        scales.expect_one_of(shapes, self.scale_dtypes).expect_int32_span()
        if len(scales.shape) == 3:
            scales.expect_dense_last()
        if data.shape[0] > 1 and scales.strides[0] * scales.dtype.itemsize % WIDEST_COPY:
            raise ValueError(
                f"{scales.name} has strides {list(scales.strides)}; its experts must be a multiple of "
                f"{WIDEST_COPY} bytes apart"
            )
        return ScaleLayout(scales.strides[0], scales.strides[1], 1, *(pairs or _UNGATED))

    def columns_of_rank(self, w2: Stored, rank: int, world: int) -> list[range]:
        """Returns whole groups, and so unequal shares where the ranks do not divide those."""
        whole, step = self.depth_of(w2.data), max(RUN, self._group_size(w2) or 0)
        each, larger = divmod(whole // step, world)
        if each == 0:
            raise ValueError(f"I={whole} is too small to give each of {world} ranks {step} columns")
        return [range(*(step * (i * each + min(i, larger)) for i in (rank, rank + 1)))]

    def cut(self, cut: Cut, stored: Stored) -> Stored:
        if cut.dim == 1:
            return Stored(cut, cut, cut._replace(spans=_scaled(cut.spans, ZERO_POINT_ROWS)))
        size, data = self._group_size(stored), stored.data
        groups = cut._replace(spans=_scaled(cut.spans, size)) if size else None
        return Stored(
            cut._replace(spans=_scaled(cut.spans, self.depth_of(data) // data.shape[2])), groups, groups
        )
