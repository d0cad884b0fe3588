"""Multiplies a few tokens by a router's weights, and by a shared expert's gate.

The time goes to waiting for loads, so each lane loads its operands straight to registers, 16 bytes at once.
A dot product does not depend on the order of K, so they are multiplied where they land. That is done in
TF32, which holds either 16-bit type exactly, and an fp32 weight as two terms.

A tile of fewer than eight rows is folded: an MMA's rows and columns hold several parts of each, and the
products of like parts are added. Every lane then has something to load.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from cute_kernels.numerics.scores import sigmoid, stored_logit
from cute_kernels.numerics.vectors import widen
from cute_kernels.primitives import memory
from cute_kernels.primitives.memory import Vector
from cute_kernels.primitives.mma import mma_sync
from cute_kernels.primitives.ptx import keep_parameters
from cute_kernels.primitives.scalar import bits_float, divide, float_bits, select
from cute_kernels.primitives.warp import sum_float, warp_index
from cute_kernels.specs.base import VECTOR, WARP
from cute_kernels.specs.linear import WARPS, LinearParams, LinearSpec, SpanParams

_QUAD_ELEMENTS = 4 * VECTOR  # of a row, that four lanes load together
_LOAD_REGISTERS = 32  # of a lane, for the loads that are in flight
_TF32_MASK = -(1 << 13)


class _Row(NamedTuple):
    """A row of either operand."""

    address: Int64
    exists: Boolean


def _prefetch(span: SpanParams) -> None:
    first = cute.arch.block_idx()[0] * span.block_bytes
    size = cutlass.min(span.block_bytes, span.total_bytes - first)
    memory.prefetch_bytes_to_l2(span.base + Int64(first), size, (cute.arch.thread_idx()[0] == 0) & (size > 0))


def _own_rows(spec: LinearSpec, first: Int32, octets: int) -> list[Int32]:
    """Returns the lane's row, or its token, in each octet of a tile."""
    own = first + divide(cute.arch.lane_idx() >> 2, spec.folds)[0]
    return [own + VECTOR * octet for octet in range(octets)]


def _is_gate(params: LinearParams, row: Int32) -> Boolean:
    return (row == params.experts) & (params.gate != 0)


def _weight_row(params: LinearParams, row: Int32) -> _Row:
    address = memory.row_address(params.weights, row, params.weight_pitch)
    return _Row(
        select(row < params.experts, address, params.gate), (row < params.experts) | _is_gate(params, row)
    )


def _load(dtype: str, row: _Row, column: Int32, depth: Int32) -> Vector:
    """Returns eight elements from a column on, which are zeros if they do not exist."""
    size, wanted = memory.DTYPES[dtype].width // 8, row.exists & (column < depth)
    starts = [row.address + Int64(size * column) + byte for byte in range(0, size * VECTOR, 16)]
    return [word for start in starts for word in memory.load_vector(start, wanted)]


def _tf32_terms(dtype: str, words: Vector) -> Iterator[Vector]:
    """Yields eight elements as one or two terms. The tensor cores ignore the bits that TF32 lacks."""
    if dtype != "float32":
        yield [float_bits(value) for value in widen(dtype, words)]
        return
    yield words
    yield [float_bits(bits_float(word) - bits_float(word & _TF32_MASK)) for word in words]


def _multiply(
    spec: LinearSpec, weights: list[Vector], tokens: list[Vector], acc: list[Float32]
) -> list[Float32]:
    """Returns the accumulators, with one step's products added. They lie by strip, and then by octet."""
    inputs = [term for words in tokens for term in _tf32_terms(spec.x_dtype, words)]
    strips = [weights[first : first + 2] for first in range(0, spec.row_octets, 2)]
    sums = [acc[first : first + 4] for first in range(0, len(acc), 4)]
    for strip, halves in enumerate(strips):
        for terms in zip(*(_tf32_terms(spec.weight_dtype, words) for words in halves), strict=True):
            upper, lower = terms[0], terms[-1]
            for k, (octet, x) in itertools.product(range(0, VECTOR, 2), enumerate(inputs)):
                a, place = [upper[k], lower[k], upper[k + 1], lower[k + 1]], strip * spec.token_octets + octet
                sums[place] = list(mma_sync("tf32", a, x[k : k + 2], sums[place]))
    return [value for four in sums for value in four]


def _steps_at_once(spec: LinearSpec) -> int:
    step_registers = 4 * spec.token_octets + spec.row_octets * (8 if spec.weight_dtype == "float32" else 4)
    return max(1, _LOAD_REGISTERS // step_registers)


def _add_steps(
    spec: LinearSpec,
    params: LinearParams,
    rows: list[_Row],
    tokens: list[_Row],
    first: Int32,
    acc: list[Float32],
) -> list[Float32]:
    """Loads a few steps, all before the first is multiplied. A step gives every lane eight elements."""
    own = first + VECTOR * (cute.arch.lane_idx() & (4 * spec.folds - 1))
    columns = [own + step * WARPS * _QUAD_ELEMENTS * spec.folds for step in range(_steps_at_once(spec))]
    loaded = [
        (
            [_load(spec.weight_dtype, row, column, params.depth) for row in rows],
            [_load(spec.x_dtype, token, column, params.depth) for token in tokens],
        )
        for column in columns
    ]
    for weights, inputs in loaded:
        acc = _multiply(spec, weights, inputs, acc)
    return acc


def _partial_sum(spec: LinearSpec, warp: Int32 | int, row: Int32, column: Int32) -> Int32:
    """Returns where a warp leaves its sum for one row and column of the MMAs."""
    return memory.smem_base() + 4 * (
        (warp * VECTOR * spec.row_octets + row) * VECTOR * spec.token_octets + column
    )


def _leave_partial_sums(spec: LinearSpec, acc: list[Float32]) -> None:
    lane = cute.arch.lane_idx()
    for row_octet, token_octet in itertools.product(range(spec.row_octets), range(spec.token_octets)):
        strip, half = divmod(row_octet, 2)
        first = 4 * (strip * spec.token_octets + token_octet) + 2 * half
        row, column = VECTOR * row_octet + (lane >> 2), VECTOR * token_octet + 2 * (lane & 3)
        words = [float_bits(value) for value in acc[first : first + 2]]
        memory.store_smem_words(_partial_sum(spec, warp_index(), row, column), words)


def _sums(spec: LinearSpec) -> int:
    """Returns how many sums over the warps a tile has: one for each fold of each logit."""
    return spec.tile.rows * spec.tile.tokens * spec.folds


def _finish(
    spec: LinearSpec, params: LinearParams, first_row: Int32, first_token: Int32, index: Int32
) -> None:
    """Adds up one fold of one logit, and then stores the logit. A whole warp calls this."""
    logit, fold = divide(index & (_sums(spec) - 1), spec.folds)
    tile_row, tile_token = divide(logit, spec.tile.tokens)
    row, token = first_row + tile_row, first_token + tile_token
    places = [
        _partial_sum(spec, warp, spec.folds * tile_row + fold, spec.folds * tile_token + fold)
        for warp in range(WARPS)
    ]
    total = sum_float(sum(memory.smem_array(place, Float32)[0] for place in places), spec.folds)
    stores = (index == spec.folds * logit) & (token < params.tokens)
    memory.store_word(params.gates + 4 * Int64(token), sigmoid(total), stores & _is_gate(params, row))
    if spec.bias_dtype:
        total += Float32(
            memory.global_array(params.bias, spec.bias_dtype)[cutlass.min(row, params.experts - 1)]
        )
    address = memory.row_address(params.logits + Int64(4 * row), token, 4 * params.experts)
    memory.store_word(address, stored_logit(spec.logits, total), stores & (row < params.experts))


@cute.kernel
def linear(spec: cutlass.Constexpr[LinearSpec], params: LinearParams) -> None:
    keep_parameters(params)
    cute.arch.griddepcontrol_launch_dependents()
    _prefetch(params.own_span)
    token_tile, row_tile = divide(cute.arch.block_idx()[0], params.row_tiles)
    first_row, first_token = row_tile * spec.tile.rows, token_tile * spec.tile.tokens
    rows = [_weight_row(params, row) for row in _own_rows(spec, first_row, spec.row_octets)]
    tokens = [
        _Row(memory.row_address(params.x, token, params.x_pitch), token < params.tokens)
        for token in _own_rows(spec, first_token, spec.token_octets)
    ]
    acc = [Float32(0.0)] * (4 * spec.token_octets * max(1, spec.row_octets // 2))
    step = _QUAD_ELEMENTS * spec.folds
    cute.arch.griddepcontrol_wait()
    for first in cutlass.range(
        warp_index() * step, params.depth, _steps_at_once(spec) * WARPS * step, unroll=1
    ):
        acc = _add_steps(spec, params, rows, tokens, first, acc)
    _prefetch(params.shared_w13_span)
    _prefetch(params.shared_w2_span)
    _leave_partial_sums(spec, acc)
    cute.arch.sync_threads()
    count = max(WARP, _sums(spec))
    for index in cutlass.range(cute.arch.thread_idx()[0], count, spec.threads, unroll=1):
        _finish(spec, params, first_row, first_token, index)
