"""Makes h from logits, or from given choices. Blocks take equal numbers of units, of whichever experts."""

import functools

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from cute_kernels.decode import grouping, hints, stream
from cute_kernels.decode.context import Columns, Context, Units, find_member
from cute_kernels.matmul.scales import load_static_output_scale
from cute_kernels.numerics.interleave import interleaved_column
from cute_kernels.numerics.quantize import code_pairs
from cute_kernels.primitives.memory import global_array, prefetch_to_l2, row_address, store_generic
from cute_kernels.primitives.ptx import keep_parameters
from cute_kernels.primitives.scalar import Divisor, unpack
from cute_kernels.routing import choices
from cute_kernels.specs.decode import DecodeGemm1Spec, DecodeParams


def _own_units(ctx: Context, row_tiles: Int32) -> Units:
    (_, block, blocks), column_tiles = ctx.member, ctx.columns.column_tiles.value
    (row_tile, part), (end_row_tile, end_part) = (blocks.divide(row_tiles * b) for b in (block, block + 1))
    first, end = (blocks.divide(column_tiles * fraction)[0] for fraction in (part, end_part))
    return Units(row_tile, first, (end_row_tile - row_tile) * column_tiles + end)


def _prefetch_inputs(ctx: Context) -> None:
    """Prefetches what is read first after the PDL wait, so that its pages are mapped and its lines in L2."""
    spec, params = ctx.spec.choices, ctx.choices
    if spec.rule is None:
        slot = choices.locate_slot(spec, ctx.first_slot + ctx.thread)
        choices.prefetch_slot(spec, params, slot, ctx.thread < ctx.slots)
    else:
        route, token = params.route, ctx.first_token + ctx.warp
        row = global_array(route.logits, spec.rule.logits_dtype) + Int64(token) * route.logits_token_stride
        address = (row + Int64(32 * ctx.lane) * route.logits_expert_stride).toint()
        prefetch_to_l2(address, (ctx.warp < ctx.tokens) & (32 * ctx.lane < spec.experts))
    x = row_address(ctx.params.x, ctx.first_token, ctx.params.x_pitch)
    prefetch_to_l2(x + Int64(128 * ctx.thread), 64 * ctx.thread < ctx.input_depth)


def _write(
    ctx: Context, static_scale: Float32, row: Int32, column: Int32, word: Int32, wanted: Boolean
) -> None:
    output = ctx.spec.converted_output
    if output and output.is_quantized:
        (code,) = code_pairs(output, unpack(ctx.spec.out_dtype, word), static_scale)
        store_generic(ctx.output_address(ctx.first_slot + row, column), code, 8, wanted)
    else:
        place = interleaved_column(column) if output else column
        store_generic(ctx.output_address(ctx.first_slot + row, 2 * place), word, 16, wanted)


def _make_h(ctx: Context, most_rows: Divisor) -> None:
    static_scale = load_static_output_scale(ctx)
    lacks_registers = ctx.spec.choices.rule and ctx.spec.packs_input  # for both x and the logits
    started = stream.start_one_row(ctx) if ctx.spec.has_one_input_row and not lacks_registers else None
    units = _own_units(ctx, grouping.group_choices(ctx, most_rows))
    write = functools.partial(_write, ctx, static_scale)
    if ctx.spec.has_one_input_row:
        stream.run_at_once(ctx, units, Int32(1), started or stream.start_one_row(ctx), write)
    else:
        stream.run(ctx, units, write)


@cute.kernel
def decode_gemm1(spec: cutlass.Constexpr[DecodeGemm1Spec], params: DecodeParams) -> None:
    keep_parameters(params)
    column_tiles = Divisor(*params.column_tiles)
    ctx = Context(
        spec, params, find_member(spec, params), Columns(Int32(0), params.matmul.columns, column_tiles)
    )
    _prefetch_inputs(ctx)
    most_rows = grouping.prepare(ctx)
    cute.arch.griddepcontrol_wait()
    hints.clear(ctx)
    cute.arch.griddepcontrol_launch_dependents()
    _make_h(ctx, most_rows)
    hints.signal(ctx)  # in case there were no units
