"""From h to the output. A block takes some columns of every expert, so it can finish their sums alone."""

import functools

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from cute_kernels.decode import grouping, hints, stream
from cute_kernels.decode.context import Columns, Context, Units
from cute_kernels.numerics.vectors import sum_in_order
from cute_kernels.primitives import memory
from cute_kernels.primitives.ptx import keep_parameters
from cute_kernels.primitives.scalar import Divisor, divide, divide_up, divisor, select
from cute_kernels.specs.base import VECTOR
from cute_kernels.specs.decode import SecondParams, SecondSpec, SumParams


def _own_columns(spec: SecondSpec, columns: Int32) -> Columns:
    block, blocks = cute.arch.block_idx()[0], cute.arch.grid_dim()[0]
    first, end = (VECTOR * divide(divide(columns, VECTOR)[0] * b, blocks)[0] for b in (block, block + 1))
    tiles = divisor(divide_up(end - first, spec.tile_columns))
    uniform = cute.arch.make_warp_uniform
    return Columns(uniform(first), uniform(end), Divisor(*map(uniform, tiles)))


def _output(c: Context, p: SumParams, token: Int32, column: Int32) -> Int64:
    return memory.row_address(p.out + Int64(2 * column), c.first_token + token, p.out_pitch)


def _weighted(c: Context, spec: SecondSpec, p: SumParams, row: Int32, column: Int32) -> Int64:
    """The generic address of a weighted row's column."""
    if spec.scatters:
        return _output(c, p, Int32(0) if spec.lone else c.token_of_row[row], column)
    near = memory.generic_address(c.shared + spec.layout.spare) - Int64(2 * c.columns.first)
    base = select(p.near_pitch != 0, near, memory.row_address(c.p.out, c.first_slot, c.p.out_pitch))
    pitch = select(p.near_pitch != 0, p.near_pitch, c.p.out_pitch)
    return memory.row_address(base + Int64(2 * column), row, pitch)


def _write(
    c: Context, spec: SecondSpec, p: SumParams, row: Int32, column: Int32, word: Int32, wanted: Boolean
) -> None:
    if spec.scatters and spec.slots_are_groups:
        wanted &= c.row_of_slot[0] >= 0
    memory.store_generic(_weighted(c, spec, p, row, column), word, 16, wanted)


def _sum_pair(c: Context, spec: SecondSpec, p: SumParams, token: Int32, column: Int32) -> None:
    top_k = spec.choices.top_k
    rows = [c.row_of_slot[token * top_k + choice] for choice in range(top_k)]
    if spec.scatters:
        memory.store_word(_output(c, p, token, column), Int32(0), rows[0] < 0)
        return
    words = [memory.load_generic_word(_weighted(c, spec, p, row, column), row >= 0) for row in rows]
    if spec.shared:
        shared = p.shared + Int64(c.first_token + token) * p.shared_pitch
        words.append(memory.load_word(shared + Int64(2 * column)))
    memory.store_word(_output(c, p, token, column), *sum_in_order(spec.dtype, [[word] for word in words]))


@cute.jit
def _sum(c: Context, spec: cutlass.Constexpr[SecondSpec], p: SumParams) -> None:
    pairs = divisor((c.columns.end - c.columns.first) >> 1)
    if cutlass.const_expr(not spec.scatters):
        cute.arch.sync_threads()
    for index in cutlass.range(c.thread, c.tokens * pairs.value, spec.threads, unroll=1):
        token, pair = pairs.divide(index)
        _sum_pair(c, spec, p, token, c.columns.first + 2 * pair)


@cute.jit
def _publish_rows(c: Context, p: SumParams) -> None:
    """The launch that sums reads them without waiting."""
    if (cute.arch.block_idx()[0] == 0) & (c.thread < c.slots):
        row, table = c.row_of_slot[c.thread], memory.global_array(p.row_of_slot, Int32)
        table[c.first_slot + c.thread] = select(row >= 0, c.first_slot + row, row)
        memory.fence_device()
    cute.arch.sync_threads()


@cute.kernel
def decode_second(spec: cutlass.Constexpr[SecondSpec], p: SecondParams) -> None:
    keep_parameters(p)
    c = Context(spec, p.stream, _own_columns(spec, p.stream.gemm.columns))
    groups = grouping.group_choices(c, grouping.prepare(c))
    if cutlass.const_expr(not spec.sums):
        _publish_rows(c, p.sum)
    cute.arch.griddepcontrol_launch_dependents()
    hints.await_one(c)
    units = Units(Int32(0), Int32(0), groups * c.columns.tiles.value)
    write = functools.partial(_write, c, spec, p.sum)
    if cutlass.const_expr(spec.roomy):
        stream.run_at_once(c, units, groups, None, write)
    else:
        stream.run(c, units, write)
        cute.arch.griddepcontrol_wait()  # in case there were no units
    if cutlass.const_expr(spec.sums):
        _sum(c, spec, p.sum)
