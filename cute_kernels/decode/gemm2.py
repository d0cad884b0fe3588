"""Makes the output from h. A block takes some columns of every expert, so it can finish their sums alone."""

import functools

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from cute_kernels.decode import grouping, hints, stream
from cute_kernels.decode.context import Columns, Context, Member, Units, find_member
from cute_kernels.numerics.vectors import sum_in_order
from cute_kernels.primitives import memory
from cute_kernels.primitives.ptx import keep_parameters
from cute_kernels.primitives.scalar import Divisor, divide, divide_up, divisor, select
from cute_kernels.specs.base import VECTOR
from cute_kernels.specs.decode import CombineParams, DecodeGemm2Params, DecodeGemm2Spec


def _own_columns(spec: DecodeGemm2Spec, member: Member, columns: Int32) -> Columns:
    block, blocks = member.index, member.blocks.value
    first, end = (VECTOR * divide(divide(columns, VECTOR)[0] * b, blocks)[0] for b in (block, block + 1))
    column_tiles = divisor(divide_up(end - first, spec.tile_columns))
    uniform = cute.arch.make_warp_uniform
    return Columns(uniform(first), uniform(end), Divisor(*map(uniform, column_tiles)))


def _output(ctx: Context, combine: CombineParams, token: Int32, column: Int32) -> Int64:
    return memory.row_address(combine.out + Int64(2 * column), ctx.first_token + token, combine.out_pitch)


def _weighted(
    ctx: Context, spec: DecodeGemm2Spec, combine: CombineParams, row: Int32, column: Int32
) -> Int64:
    """Returns the generic address of one column of a weighted row."""
    if spec.scatters:
        return _output(ctx, combine, Int32(0) if spec.single_token else ctx.token_of_row[row], column)
    in_smem = memory.generic_address(ctx.smem + spec.smem.spare) - Int64(2 * ctx.columns.first)
    base = select(
        combine.smem_pitch != 0,
        in_smem,
        memory.row_address(ctx.params.out, ctx.first_slot, ctx.params.out_pitch),
    )
    pitch = select(combine.smem_pitch != 0, combine.smem_pitch, ctx.params.out_pitch)
    return memory.row_address(base + Int64(2 * column), row, pitch)


def _write(
    ctx: Context,
    spec: DecodeGemm2Spec,
    combine: CombineParams,
    row: Int32,
    column: Int32,
    word: Int32,
    wanted: Boolean,
) -> None:
    if spec.scatters and spec.slots_are_row_tiles:
        wanted &= ctx.row_of_slot[0] >= 0
    memory.store_generic(_weighted(ctx, spec, combine, row, column), word, 16, wanted)


def _combine_pair(
    ctx: Context, spec: DecodeGemm2Spec, combine: CombineParams, token: Int32, column: Int32
) -> None:
    top_k = spec.choices.top_k
    rows = [ctx.row_of_slot[token * top_k + choice] for choice in range(top_k)]
    if spec.scatters:
        memory.store_word(_output(ctx, combine, token, column), Int32(0), rows[0] < 0)
        return
    words = [memory.load_generic_word(_weighted(ctx, spec, combine, row, column), row >= 0) for row in rows]
    if spec.shared:
        shared = combine.shared + Int64(ctx.first_token + token) * combine.shared_pitch
        words.append(memory.load_word(shared + Int64(2 * column)))
    memory.store_word(
        _output(ctx, combine, token, column), *sum_in_order(spec.out_dtype, [[word] for word in words])
    )


@cute.jit
def _combine(ctx: Context, spec: cutlass.Constexpr[DecodeGemm2Spec], combine: CombineParams) -> None:
    pairs = divisor((ctx.columns.end - ctx.columns.first) >> 1)
    if cutlass.const_expr(not spec.scatters):
        cute.arch.sync_threads()
    for index in cutlass.range(ctx.thread, ctx.tokens * pairs.value, spec.threads, unroll=1):
        token, pair = pairs.divide(index)
        _combine_pair(ctx, spec, combine, token, ctx.columns.first + 2 * pair)


@cute.jit
def _publish_rows(ctx: Context, combine: CombineParams) -> None:
    """Writes `row_of_slot` for the launch that sums, before that launch is released."""
    if (ctx.member.index == 0) & (ctx.thread < ctx.slots):
        row, table = ctx.row_of_slot[ctx.thread], memory.global_array(combine.row_of_slot, Int32)
        table[ctx.first_slot + ctx.thread] = select(row >= 0, ctx.first_slot + row, row)
        memory.fence_device()
    cute.arch.sync_threads()


@cute.kernel
def decode_gemm2(spec: cutlass.Constexpr[DecodeGemm2Spec], params: DecodeGemm2Params) -> None:
    keep_parameters(params)
    member = find_member(spec, params.decode)
    ctx = Context(spec, params.decode, member, _own_columns(spec, member, params.decode.matmul.columns))
    row_tiles = grouping.group_choices(ctx, grouping.prepare(ctx))
    if cutlass.const_expr(not spec.combines):
        _publish_rows(ctx, params.combine)
    cute.arch.griddepcontrol_launch_dependents()
    hints.wait_for_signal(ctx)
    units = Units(Int32(0), Int32(0), row_tiles * ctx.columns.column_tiles.value)
    write = functools.partial(_write, ctx, spec, params.combine)
    if cutlass.const_expr(spec.has_one_window):
        stream.run_at_once(ctx, units, row_tiles, None, write)
    else:
        stream.run(ctx, units, write)
        cute.arch.griddepcontrol_wait()  # in case there were no units
    if cutlass.const_expr(spec.combines):
        _combine(ctx, spec, params.combine)
