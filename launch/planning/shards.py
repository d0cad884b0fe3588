"""Deals an expert's intermediate columns to tensor-parallel ranks."""

from cute_kernels.specs.base import VECTOR, ceil_div
from cute_kernels.specs.quantize import BLOCK
from launch.planning.formats import CODES_VECTOR, Format


def _share(span: range, index: int, count: int) -> range:
    """In whole vectors of codes, the larger shares first."""
    size, larger = divmod(len(span) // CODES_VECTOR, count)
    start, stop = (span.start + CODES_VECTOR * (i * size + min(i, larger)) for i in (index, index + 1))
    return range(start, stop)


def _deal_vectors(whole: int, rank: int, world: int) -> list[range]:
    return [_share(range(whole), rank, world)]


def _deal_blocks(whole: int, rank: int, world: int) -> list[range]:
    """A part of a block comes last, where the kernels take it for a ragged one."""
    each = whole // (BLOCK * world) * BLOCK
    spans, left = [range(rank * each, (rank + 1) * each)], ceil_div(whole - world * each, BLOCK)
    if left:
        block, start = rank % left, world * each + rank % left * BLOCK
        takers = len(range(block, world, left))
        spans.append(_share(range(start, min(whole, start + BLOCK)), rank // left, takers))
    return spans


def columns_of_rank(whole: int, form: Format | None, rank: int, world: int) -> list[range]:
    """8-bit shares are unequal where no equal ones would keep their alignment and their blocks."""
    if form is None:
        if whole % (VECTOR * world):
            raise ValueError(f"{world} ranks must split I={whole} into equal multiples of {VECTOR}")
        return [range(rank * whole // world, (rank + 1) * whole // world)]
    deal = _deal_blocks if form.sharing == "block" else _deal_vectors
    if not all(any(deal(whole, other, world)) for other in range(world)):
        raise ValueError(f"I={whole} is too small to give each of {world} ranks {CODES_VECTOR} columns")
    return [span for span in deal(whole, rank, world) if span]
