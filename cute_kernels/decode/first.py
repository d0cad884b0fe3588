"""From logits, or given choices, to h. Blocks take equal numbers of units, of whichever experts."""

import functools

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from cute_kernels.decode import grouping, hints, stream
from cute_kernels.decode.context import Columns, Context, Units
from cute_kernels.gemm.product import address_of, load_static_scale
from cute_kernels.numerics.quantize import e4m3_pairs
from cute_kernels.primitives.memory import global_array, prefetch_to_l2, row_address, store_generic
from cute_kernels.primitives.ptx import keep_parameters
from cute_kernels.primitives.scalar import Divisor, divide_up, divisor, unpack
from cute_kernels.routing import choices
from cute_kernels.specs.decode import FirstSpec, StreamParams


def _own_units(c: Context, groups: Int32, blocks: Divisor) -> Units:
    block, tiles = cute.arch.block_idx()[0], c.columns.tiles.value
    (group, part), (end_group, end_part) = (blocks.divide(groups * b) for b in (block, block + 1))
    first, end = (blocks.divide(tiles * fraction)[0] for fraction in (part, end_part))
    return Units(group, first, (end_group - group) * tiles + end)


def _prefetch_inputs(c: Context) -> None:
    """The first loads after the wait then find their pages mapped, and their lines in L2."""
    spec, p = c.spec.choices, c.choices
    if spec.rule is None:
        for pointer in (choices.id_pointer, choices.weight_pointer):
            prefetch_to_l2(pointer(spec, p, c.first_slot + c.thread).toint(), c.thread < c.slots)
    else:
        route, token = p.route, c.first_token + c.warp
        row = global_array(route.logits, spec.rule.logits_dtype) + Int64(token) * route.logits_token_stride
        address = (row + Int64(32 * c.lane) * route.logits_expert_stride).toint()
        prefetch_to_l2(address, (c.warp < c.tokens) & (32 * c.lane < spec.experts))
    x = row_address(c.p.x, c.first_token, c.p.x_pitch)
    prefetch_to_l2(x + Int64(128 * c.thread), 64 * c.thread < c.p.depth)


def _write(
    c: Context, static_scale: Float32, row: Int32, column: Int32, word: Int32, wanted: Boolean
) -> None:
    if c.spec.coding:
        (code,) = e4m3_pairs(c.spec.coding, unpack(c.spec.dtype, word), static_scale)
        store_generic(address_of(c, c.first_slot + row, column), code, 8, wanted)
    else:
        store_generic(address_of(c, c.first_slot + row, 2 * column), word, 16, wanted)


def _make_h(c: Context, most_rows: Divisor, blocks: Divisor) -> None:
    static_scale = load_static_scale(c)
    crowded = c.spec.choices.rule and c.spec.encodes  # registers cannot hold both x and the logits
    started = stream.start_one_row(c) if c.spec.one_row and not crowded else None
    units = _own_units(c, grouping.group_choices(c, most_rows), blocks)
    write = functools.partial(_write, c, static_scale)
    if c.spec.one_row:
        stream.run_at_once(c, units, Int32(1), started or stream.start_one_row(c), write)
    else:
        stream.run(c, units, write)


@cute.kernel
def decode_first(spec: cutlass.Constexpr[FirstSpec], p: StreamParams) -> None:
    keep_parameters(p)
    tiles = divisor(divide_up(p.gemm.columns, spec.tile_columns))
    c = Context(spec, p, Columns(Int32(0), p.gemm.columns, tiles))
    _prefetch_inputs(c)
    most_rows, blocks = grouping.prepare(c), divisor(cute.arch.grid_dim()[0])
    # The second kernel relies on this order: once it starts, the choices are final.
    cute.arch.griddepcontrol_wait()
    hints.withdraw(c)
    cute.arch.griddepcontrol_launch_dependents()
    _make_h(c, most_rows, blocks)
    hints.give(c)  # in case there were no units
