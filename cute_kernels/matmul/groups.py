"""Brings group scales and zero points to shared memory, and from there to the lanes.

`specs/groups.py` has their layout. A strip's rows are in the order of the weights': if they are gated, eight
of one half and then eight of the other.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, Uint32, cute

from cute_kernels.matmul.context import Matmul, WorkTile
from cute_kernels.numerics.four_bit import Group, decode_groups
from cute_kernels.primitives import memory
from cute_kernels.primitives.scalar import divide, funnel_shift_right, select
from cute_kernels.specs.base import VECTOR, ceil_div
from cute_kernels.specs.formats import Scales
from cute_kernels.specs.groups import STRIP

_QUAD_BYTES = 16  # of a row, of which each of four lanes has a word


class StoredGroups(NamedTuple):
    """What a lane loads for its row in one half of a strip, along one slice."""

    scales: Iterable[Int32]  # words of them
    zero_points: Iterable[Int32]  # each in the low nibble of a word


def _scales(ctx: Matmul) -> Scales:
    assert ctx.spec.weights.scales is not None
    return ctx.spec.weights.scales


def _strip_columns(ctx: Matmul) -> int:
    return STRIP // 2 if ctx.spec.gated else STRIP


def _column_and_row(
    ctx: Matmul, first_column: Int32 | int, index: Int32, half: Int32 | int
) -> tuple[Int32, Int32]:
    """Returns the output column and the matrix's row of one of the eight in a half of a strip."""
    layout = ctx.params.weight_scales
    if not ctx.spec.gated:
        column = first_column + index + VECTOR * half
        return column, column
    column = first_column + index
    return column, column * layout.column_step + half * layout.pair_step


def _strip_rows(ctx: Matmul) -> Int32 | int:
    """Returns the rows of the matrix from one strip to the next."""
    return _strip_columns(ctx) * ctx.params.weight_scales.column_step if ctx.spec.gated else STRIP


def _groups_left(ctx: Matmul, slice_: Int32) -> Int32:
    """Returns how many groups a row has from a slice's first on, which may be less than none."""
    if (size := _scales(ctx).depth) is None:
        return Int32(1)
    weights_in_word = 16 // ctx.spec.weights.bits
    return divide(ctx.params.depth, size // weights_in_word)[0] - slice_ * ctx.spec.groups.advance


def _shift_along_k(ctx: Matmul, slice_: Int32) -> Int32 | int:
    """Returns, modulo a copy's size, the bytes from a row's first scale to a slice's."""
    layout = ctx.spec.groups
    step = layout.advance * layout.scale_bytes % layout.copy_bytes
    return slice_ * step if step else 0


Copy = Callable[[Int32, Int64, Boolean | bool], None]  # starts one to a target from a source, if wanted


@cute.jit
def _copy_strips(
    ctx: Matmul,
    copy: Copy,
    target: Int32,
    source: Int64,
    pitch: Int32,
    column: Int32,
    wanted: Boolean,
    strips: int,
) -> None:
    """Makes a lane's copy for each strip. Those past the matrix repeat its last, and are never stored."""
    if cutlass.const_expr(strips == 1):
        copy(target, source, wanted & (column < ctx.params.columns))
    elif wanted:
        last = divide(ctx.params.columns - 1 - column, _strip_columns(ctx))[0]
        for strip in cutlass.range_constexpr(strips):
            address = memory.row_address(source, cutlass.min(last, strip), pitch)
            copy(target + strip * ctx.spec.groups.strip_bytes, address, True)


def _copy_scales(
    ctx: Matmul,
    lane: Int32,
    work: WorkTile,
    slice_: Int32,
    target: Int32,
    strips: int,
    wanted: Boolean | bool,
) -> None:
    """Copies with two lanes to a row. Past K it writes zeros, since a scale there could be infinite."""
    layout, (_, expert_stride, row_stride, *_) = ctx.spec.groups, ctx.params.weight_scales
    size = layout.copy_bytes
    column, row = _column_and_row(ctx, work.first_column, (lane >> 1) & 7, lane >> 4)
    index = work.expert * expert_stride + row * row_stride
    along_k = Int64(Uint32(slice_ * layout.advance * layout.scale_bytes))
    row_start = memory.row_address(ctx.base_of("weight_scales", work), index, Int32(layout.scale_bytes))
    # The bytes that are copied before the first scale:
    lead = 0 if layout.is_aligned else (Int32(row_start) + _shift_along_k(ctx, slice_)) & (size - 1)
    strip_pitch = _strip_rows(ctx) * row_stride * layout.scale_bytes
    for pair in range(0, layout.copies, 2):
        byte = size * (pair + (lane & 1))
        left = _groups_left(ctx, slice_) * layout.scale_bytes + lead - byte
        place, source = target + (lane >> 1) * layout.pitch + byte, row_start + Int64(byte - lead) + along_k
        if layout.is_aligned:
            copy = partial(memory.cp_async_or_zeros, size, left > 0)
        else:
            copy = partial(memory.cp_async_prefix, size, cutlass.max(0, cutlass.min(left, size)))
        _copy_strips(ctx, copy, place, source, strip_pitch, column, (byte < layout.pitch) & wanted, strips)


def _copy_zero_points(
    ctx: Matmul,
    lane: Int32,
    work: WorkTile,
    slice_: Int32,
    target: Int32,
    strips: int,
    wanted: Boolean | bool,
) -> None:
    """Copies a word of eight rows with each lane. In every layout, a strip's rows lie in two such words."""
    layout, (_, expert_stride, row_stride) = ctx.spec.groups, ctx.params.zero_points
    group, which = lane >> 1, lane & 1
    column, row = _column_and_row(ctx, work.first_column, 4 * which, which)
    index = work.expert * expert_stride + (row >> 3) * row_stride + slice_ * layout.advance + group
    first = memory.row_address(ctx.base_of("zero_points", work), index, Int32(4))
    is_inside = group < cutlass.min(layout.groups, _groups_left(ctx, slice_))
    place = target + layout.zero_point_offset + 4 * (which * layout.groups + group)
    strip_pitch = 4 * (_strip_rows(ctx) >> 3) * row_stride
    _copy_strips(ctx, memory.cp_async_4, place, first, strip_pitch, column, is_inside & wanted, strips)


def copy_groups(
    ctx: Matmul,
    lane: Int32,
    work: WorkTile,
    slice_: Int32,
    target: Int32,
    strips: int,
    wanted: Boolean | bool = True,
) -> None:
    """Starts copying what so many strips need for one slice of K. A whole warp calls this."""
    _copy_scales(ctx, lane, work, slice_, target, strips, wanted)
    if ctx.spec.weights.zero_points:
        _copy_zero_points(ctx, lane, work, slice_, target, strips, wanted)


def _aligned_words(address: Int32, count: int) -> Iterator[Int32]:
    if count == 1:
        yield memory.load_smem_word(address)
    for i in range(count // 2):
        yield from memory.load_smem_words(address + 8 * i)


def _own_row(ctx: Matmul, strip: Int32, half: int) -> Int32:
    """Returns the address of the copies that cover the scales of the lane's row."""
    pitch = ctx.spec.groups.pitch
    return strip + (cute.arch.lane_idx() >> 2) * pitch + half * VECTOR * pitch


def _lead(ctx: Matmul, slice_: Int32, half: int) -> Int32:
    """Returns, modulo a copy's size, the bytes that were copied before the first scale of the lane's row.

    Strips and experts are whole copies apart, and so lead alike.
    """
    layout, scales = ctx.spec.groups, ctx.params.weight_scales
    row = _column_and_row(ctx, 0, cute.arch.lane_idx() >> 2, half)[1]
    return Int32(scales.base) + row * scales.row_stride * layout.scale_bytes + _shift_along_k(ctx, slice_)


def first_scale(ctx: Matmul, strip: Int32, slice_: Int32, half: int) -> Int32:
    """Returns the address of the first scale of the lane's row, in a half of the strip at this address."""
    layout, address = ctx.spec.groups, _own_row(ctx, strip, half)
    return address if layout.is_aligned else address + (_lead(ctx, slice_, half) & (layout.copy_bytes - 1))


def _scale_words(ctx: Matmul, strip: Int32, slice_: Int32, half: int) -> Iterator[Int32]:
    layout, address = ctx.spec.groups, _own_row(ctx, strip, half)
    count = ceil_div(layout.groups * layout.scale_bytes, 4)
    if layout.is_aligned:
        yield from _aligned_words(address, count)
        return
    lead = _lead(ctx, slice_, half)
    address += lead & (layout.copy_bytes - 4)
    low = memory.load_smem_word(address)
    for i in range(count):
        high = memory.load_smem_word(address + 4 * (i + 1)) if layout.copies > 1 else low
        yield funnel_shift_right(low, high, 8 * lead)
        low = high


def _zero_points(ctx: Matmul, strip: Int32, half: int) -> Iterator[Int32]:
    if not ctx.spec.weights.zero_points:
        return
    layout, index = ctx.spec.groups, cute.arch.lane_idx() >> 2
    row = _column_and_row(ctx, 0, index, half)[1]
    which = select(ctx.params.weight_scales.column_step == 2, index >> 2, half) if ctx.spec.gated else half
    words = _aligned_words(strip + layout.zero_point_offset + 4 * layout.groups * which, layout.groups)
    yield from (word >> 4 * (row & 7) for word in words)


def load_groups(ctx: Matmul, strip: Int32, slice_: Int32, half: int) -> StoredGroups:
    """Returns those of the strip at this address. Each word is loaded only when it is iterated over."""
    return StoredGroups(_scale_words(ctx, strip, slice_, half), _zero_points(ctx, strip, half))


def word_groups(ctx: Matmul, dtype: str, stored: StoredGroups) -> Iterator[Group]:
    """Yields the group of each of the lane's words of one slice."""
    groups = decode_groups(ctx.spec.weights, dtype, stored.scales, cute.arch.lane_idx())
    zero_points = stored.zero_points if ctx.spec.weights.zero_points else itertools.repeat(None)
    words_in_group = max(1, ctx.spec.slice_bytes // _QUAD_BYTES // ctx.spec.groups.groups)
    for group, zero_point in zip(groups, zero_points, strict=False):
        yield from [group._replace(zero_point=zero_point)] * words_in_group
