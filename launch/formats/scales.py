"""The granularities of 8-bit weights' scales: a whole matrix, a row, or a 128 x 128 block."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from cute_kernels.specs.base import ceil_div, round_up
from cute_kernels.specs.formats import SCALE_BLOCK, Scales, Scope
from launch.arguments.operands import ALIGNMENT, FLOATS, Operand, dtype_name
from launch.formats.base import Cut, RowPairs, ScaleLayout

_UE8M0 = (torch.float8_e8m0fnu, torch.uint8)
_UNGATED = RowPairs(1, 0)


def _share(span: range, index: int, count: int) -> range:
    """Returns one of so many shares of the columns, in whole 16-byte vectors, the larger shares first."""
    size, larger = divmod(len(span) // ALIGNMENT, count)
    start, stop = (span.start + ALIGNMENT * (i * size + min(i, larger)) for i in (index, index + 1))
    return range(start, stop)


def _has_halves(pairs: RowPairs | None) -> bool:
    """Returns whether all rows of gate and all rows of up lie one after the other."""
    return pairs is not None and not pairs.is_interleaved


class Granularity(ABC):
    name: str
    input_scope: Scope = "token"  # of the activations' dynamic scales
    takes_ue8m0 = False

    def spec(self, dtype: torch.dtype) -> Scales:
        """Returns how the kernels see scales of this type."""
        return Scales(rows=1, depth=None, dtype=dtype_name(dtype))

    @abstractmethod
    def check(self, data: Operand, scales: Operand, pairs: RowPairs | None) -> ScaleLayout:
        """Checks a matrix's scales, and returns where each row's lie."""

    @abstractmethod
    def extent(self, rows: int, depth: int) -> tuple[int, int]:
        """Returns the rows and columns that share a scale, in a matrix of this size."""

    @abstractmethod
    def expand(self, scales: Tensor, rows: int, depth: int, *, pairs: RowPairs | None) -> Tensor:
        """Returns one expert's scales in a shape that broadcasts to its `[rows, depth]` matrix."""

    @abstractmethod
    def cut(self, cut: Cut, data: Tensor, scales: Tensor) -> Cut | None:
        """Returns the part of the scales that goes with a part of the matrices, or None for all of them."""

    def deal(self, whole: int, rank: int, world: int) -> list[range]:
        """Returns the intermediate columns of a tensor-parallel rank."""
        return [_share(range(whole), rank, world)]

    def in_parts(self, matrices: Tensor, pairs: RowPairs | None) -> Tensor:
        """Returns a `[E, parts, rows, K]` view of the matrices, in which no scale is to span two parts."""
        return matrices.unflatten(1, (2 if _has_halves(pairs) else 1, -1))

    def stored(self, scales: Tensor) -> Tensor:
        """Returns `[E, rows, blocks]` scales without the dimensions that a checkpoint leaves out."""
        return scales.squeeze(2).squeeze(1)


class PerTensor(Granularity):
    name = "tensor"

    def check(self, data: Operand, scales: Operand, pairs: RowPairs | None) -> ScaleLayout:
        experts = data.shape[0]
        halves = [{"E": experts, "halves": count} for count in ([2, 1] if pairs else [1])]
        scales.expect_one_of([{"E": experts}, *halves], FLOATS)
        return ScaleLayout(scales.strides[0], scales.strides[-1], pair_step=int(scales.shape[1:] == (2,)))

    def extent(self, rows: int, depth: int) -> tuple[int, int]:
        return rows, depth

    def expand(self, scales: Tensor, rows: int, depth: int, *, pairs: RowPairs | None) -> Tensor:
        count, scales = rows // scales.numel(), scales.flatten()
        return (scales.repeat_interleave(count) if _has_halves(pairs) else scales.repeat(count))[:, None]

    def cut(self, cut: Cut, data: Tensor, scales: Tensor) -> None:
        return None

    def in_parts(self, matrices: Tensor, pairs: RowPairs | None) -> Tensor:
        if pairs and pairs.is_interleaved:
            return matrices.unflatten(1, (-1, 2)).transpose(1, 2)
        return super().in_parts(matrices, pairs)


class PerChannel(Granularity):
    name = "channel"

    def check(self, data: Operand, scales: Operand, pairs: RowPairs | None) -> ScaleLayout:
        shape = {"E": data.shape[0], "rows": data.shape[1]}
        scales.expect_one_of([shape, shape | {"one": 1}], FLOATS)
        return ScaleLayout(scales.strides[0], scales.strides[1], 0, *(pairs or _UNGATED))

    def extent(self, rows: int, depth: int) -> tuple[int, int]:
        return 1, depth

    def expand(self, scales: Tensor, rows: int, depth: int, *, pairs: RowPairs | None) -> Tensor:
        return scales.reshape(rows, 1)

    def cut(self, cut: Cut, data: Tensor, scales: Tensor) -> Cut | None:
        return cut if cut.dim == 1 else None


class PerBlock(Granularity):
    """Gate and up each have blocks of their own, unless the scales have too few rows for that."""

    name = "block"
    input_scope = "block"
    takes_ue8m0 = True

    @staticmethod
    def _by_halves(rows: int, scale_rows: int, pairs: RowPairs | None) -> bool:
        return _has_halves(pairs) and scale_rows == 2 * ceil_div(rows // 2, SCALE_BLOCK)

    def spec(self, dtype: torch.dtype) -> Scales:
        return Scales(SCALE_BLOCK, SCALE_BLOCK, "ue8m0" if dtype in _UE8M0 else dtype_name(dtype))

    def check(self, data: Operand, scales: Operand, pairs: RowPairs | None) -> ScaleLayout:
        experts, rows, depth = data.shape
        heights = {"2 * ceil(I / 128)": 2 * ceil_div(rows // 2, SCALE_BLOCK)} if _has_halves(pairs) else {}
        heights["ceil(rows / 128)"] = ceil_div(rows, SCALE_BLOCK)
        width = {"ceil(columns / 128)": ceil_div(depth, SCALE_BLOCK)}
        shapes = [{"E": experts, name: height, **width} for name, height in heights.items()]
        scales.expect_one_of(shapes, [*FLOATS, *_UE8M0])
        if self._by_halves(rows, scales.shape[1], pairs):
            pairs = RowPairs(1, round_up(rows // 2, SCALE_BLOCK))
        return ScaleLayout(scales.strides[0], scales.strides[1], scales.strides[2], *(pairs or _UNGATED))

    def extent(self, rows: int, depth: int) -> tuple[int, int]:
        return SCALE_BLOCK, SCALE_BLOCK

    def expand(self, scales: Tensor, rows: int, depth: int, *, pairs: RowPairs | None) -> Tensor:
        parts = scales.chunk(2 if self._by_halves(rows, len(scales), pairs) else 1)
        by_row = torch.cat([part.repeat_interleave(SCALE_BLOCK, 0)[: rows // len(parts)] for part in parts])
        return by_row.repeat_interleave(SCALE_BLOCK, 1)[:, :depth]

    def cut(self, cut: Cut, data: Tensor, scales: Tensor) -> Cut:
        half, last = data.shape[1] // 2, cut.spans[-1]
        if cut.halves == 2 and scales.shape[1] != 2 * ceil_div(half, SCALE_BLOCK):
            raise ValueError(
                f"with I={half}, one block of w13_scale spans gate and up, so it cannot be sharded"
            )
        into_block = last.start % SCALE_BLOCK
        if into_block and into_block + len(last) > SCALE_BLOCK:  # only interleaved rows can be so
            raise ValueError(
                f"interleaved block scales cannot be cut at column {last.start // 2} of I={half}"
            )
        blocks = [range(span.start // SCALE_BLOCK, ceil_div(span.stop, SCALE_BLOCK)) for span in cut.spans]
        return cut._replace(spans=blocks)

    def deal(self, whole: int, rank: int, world: int) -> list[range]:
        """Returns whole blocks, and then at most a part of one, which the kernels take for a ragged one."""
        each = whole // (SCALE_BLOCK * world) * SCALE_BLOCK
        spans = [range(rank * each, (rank + 1) * each)]
        if whole > world * each:
            starts = range(world * each, whole, SCALE_BLOCK)
            blocks = [range(start, min(whole, start + SCALE_BLOCK)) for start in starts]
            # Ranks take the blocks in turn. One that has nothing else passes over a block that is used up.
            turns = [block for i in range(world) for block in blocks if each or i * ALIGNMENT < len(block)][
                :world
            ]
            if rank < len(turns):
                spans.append(_share(turns[rank], turns[:rank].count(turns[rank]), turns.count(turns[rank])))
        return spans

    def stored(self, scales: Tensor) -> Tensor:
        return scales
