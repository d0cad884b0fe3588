"""Packs tokens into the messages of an all-to-all, and quantises them on the way.

A block holds its token's whole row in registers, so x is read once however many ranks it goes to. Each warp
finds those ranks for itself, with a lane for each choice.
"""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from cute_kernels.numerics.quantize import block_scale, dynamic_scale, quantize_vector
from cute_kernels.numerics.vectors import max_or_nan, packed_amax, widen
from cute_kernels.primitives import memory
from cute_kernels.primitives.memory import Vector, global_array, store_word
from cute_kernels.primitives.ptx import keep_parameters
from cute_kernels.primitives.scalar import bits_float, select
from cute_kernels.primitives.warp import reduce_float, reduce_int, warp_index
from cute_kernels.routing import choices
from cute_kernels.specs.base import VECTOR, WARP
from cute_kernels.specs.formats import SCALE_BLOCK
from cute_kernels.specs.pack import (
    LANE_VECTORS,
    WARP_BYTES,
    PackParams,
    PackSpec,
    RanksParams,
    RanksSpec,
    rank_slots,
)
from cute_kernels.specs.routing import ChoiceParams, Choices

_SPAN_BYTES = 16 * WARP  # a vector for each lane
_BLOCK_LANES = SCALE_BLOCK // VECTOR  # that share a block scale


class _Payload(NamedTuple):
    """A thread's part of a message."""

    pieces: list[Vector]  # one for each vector of x: the vector itself, or its codes
    scale: Float32
    scale_index: Int32  # among the message's scales. A thread whose index is past them has none.


def _slots(spec: Choices) -> int:
    return rank_slots(spec.local_experts, spec.top_k)


def _lane_choice(spec: Choices, token: Int32) -> choices.Slot:
    """Returns the choice that this lane reads. Spare lanes repeat the last."""
    return choices.Slot(token, cutlass.min(cute.arch.lane_idx(), spec.top_k - 1), False)


def _distinct_ranks(spec: Choices, rank: Int32) -> Int32:
    """Returns the s-th lowest of the lanes' ranks to lane s, or -1 if there are fewer."""
    lane, nowhere, found = cute.arch.lane_idx(), Int32(spec.local_experts), Int32(-1)
    for slot in range(_slots(spec)):
        lowest = reduce_int("min", rank)
        found = select((lane == slot) & (lowest < nowhere), lowest, found)
        rank = select(rank == lowest, nowhere, rank)
    return found


def _slot_address(spec: Choices, base: Int64, token: Int32) -> Int64:
    return base + 4 * Int64(token * _slots(spec) + cute.arch.lane_idx())


def _list_ranks(spec: Choices, params: ChoiceParams, token: Int32, base: Int64) -> None:
    choice = _lane_choice(spec, token)
    rank = choices.bin_of(spec, params, choice, choices.load_id(spec, params, choice))
    ranks = _distinct_ranks(spec, rank)
    store_word(_slot_address(spec, base, token), ranks, cute.arch.lane_idx() < _slots(spec))


@cute.kernel
def list_ranks(spec: cutlass.Constexpr[RanksSpec], params: RanksParams) -> None:
    keep_parameters(params)
    cute.arch.griddepcontrol_launch_dependents()
    cute.arch.griddepcontrol_wait()
    token = cute.arch.block_idx()[0] * (spec.threads // WARP) + warp_index()
    if token < params.choices.route.tokens:
        _list_ranks(spec.choices, params.choices, token, params.rank_of_slot)


def _first_byte() -> Int32:
    """Returns where this thread's first vector lies in a row of x. Its others follow a span apart."""
    return warp_index() * WARP_BYTES + 16 * cute.arch.lane_idx()


def _token_scale(spec: PackSpec, vectors: list[Vector]) -> Float32:
    assert spec.dtype and spec.target  # noqa: PT018
    peaks = memory.smem_array(memory.smem_base(), Float32)
    own = packed_amax(spec.dtype, [word for words in vectors for word in words])
    peaks[warp_index()] = reduce_float(max_or_nan, own)
    cute.arch.sync_threads()
    peak = reduce_float(max_or_nan, peaks[cutlass.min(cute.arch.lane_idx(), spec.warps - 1)])
    return dynamic_scale(spec.target.element, peak)


def _quantized(spec: PackSpec, params: PackParams, vectors: list[Vector]) -> _Payload:
    assert spec.dtype and spec.target  # noqa: PT018
    target, values = spec.target, [widen(spec.dtype, words) for words in vectors]
    if not target.by_block:
        scale = _token_scale(spec, vectors)
        return _Payload([quantize_vector(target, v, scale) for v in values], scale, cute.arch.thread_idx()[0])
    scales = [block_scale(target.element, v) for v in values]
    codes: list[Vector] = [quantize_vector(target, v, s) for v, s in zip(values, scales, strict=True)]
    # Lane i of each half warp keeps the scale of its span i, so that one store writes all of the warp's.
    lane = cute.arch.lane_idx()
    span, kept = lane & (_BLOCK_LANES - 1), scales[0]
    for i in range(1, LANE_VECTORS):
        kept = select(span == i, scales[i], kept)
    index = 2 * (warp_index() * LANE_VECTORS + span) + Int32(lane >= _BLOCK_LANES)
    return _Payload(codes, kept, select(span < LANE_VECTORS, index, params.scales))


def _as_given(params: PackParams, token: Int32, vectors: list[Vector]) -> _Payload:
    thread, (base, row_stride, block_stride) = cute.arch.thread_idx()[0], params.given_scales
    address = base + 4 * (Int64(token) * row_stride + Int64(thread) * block_stride)
    return _Payload(vectors, bits_float(memory.load_generic_word(address, thread < params.scales)), thread)


def _message(params: PackParams, row: Int32) -> Int64:
    return params.messages + Int64(row) * params.pitch


def _store_payload(spec: PackSpec, params: PackParams, row: Int32, payload: _Payload) -> None:
    store, shift = (memory.store_words, 1) if spec.target else (memory.store_vector, 0)
    message, first = _message(params, row), _first_byte()
    for i, piece in enumerate(payload.pieces):
        wanted = (row >= 0) & (first + i * _SPAN_BYTES < params.x_bytes)
        store(message + Int64(first >> shift) + (i * _SPAN_BYTES >> shift), piece, wanted)
    has_scale = (row >= 0) & (payload.scale_index < params.scales)
    store_word(message + Int64(params.scales_offset + 4 * payload.scale_index), payload.scale, has_scale)


def _store_choices(
    spec: PackSpec, params: PackParams, row: Int32, expert: Int32, weight: Float32, wanted: Boolean | bool
) -> None:
    lane, top_k = cute.arch.lane_idx(), spec.choices.top_k
    address = _message(params, row) + Int64(params.ids_offset + 4 * lane)
    store_word(address, expert, (lane < top_k) & wanted)
    store_word(address + 4 * top_k, weight, (lane < top_k) & wanted)


@cute.jit
def _tell_every_rank(
    spec: PackSpec, params: PackParams, token: Int32, expert: Int32, weight: Float32
) -> None:
    for rank in cutlass.range(warp_index(), spec.choices.local_experts, spec.warps, unroll=1):
        _store_choices(spec, params, rank * params.capacity + token, expert, weight, True)


def _store_shared_choice(params: PackParams, token: Int32) -> None:
    offset, gates = 4 * Int64(token), params.choices.gates
    wanted = (params.shared_ids != 0) & (cute.arch.thread_idx()[0] == 0)
    gate = bits_float(memory.load_generic_word(gates + offset, wanted & (gates != 0)))
    store_word(params.shared_ids + offset, Int32(0), wanted)
    store_word(params.shared_weights + offset, select(gates != 0, gate, 1.0), wanted)


def _pack_token(spec: PackSpec, params: PackParams, token: Int32) -> None:
    lane, warp, slots = cute.arch.lane_idx(), warp_index(), _slots(spec.choices)
    source = spec.choices, params.choices, _lane_choice(spec.choices, token)
    given, weight = choices.load_id(*source), choices.load_routed_weight(*source)
    own_slot = _slot_address(spec.choices, params.row_of_slot, token)
    rows = memory.load_integer(own_slot, "int32", lane < slots) if spec.exact else None
    first = _first_byte()
    start = params.x + Int64(token) * params.x_pitch + Int64(first)
    vectors = [
        memory.load_vector(start + offset, first + offset < params.x_bytes)
        for offset in range(0, WARP_BYTES, _SPAN_BYTES)
    ]
    rank = choices.bin_of(*source, given)
    expert = select(rank < spec.choices.local_experts, Int32(given), -1)
    payload = _quantized(spec, params, vectors) if spec.target else _as_given(params, token, vectors)
    if rows is None:
        ranks = _distinct_ranks(spec.choices, rank)
        rows = select(ranks >= 0, ranks * params.capacity + token, -1)
        store_word(own_slot, rows, (warp == 0) & (lane < slots))

    for slot in range(slots):
        row = cute.arch.shuffle_sync(rows, slot)
        _store_payload(spec, params, row, payload)
        if spec.exact:
            _store_choices(spec, params, row, expert, weight, (row >= 0) & (warp == slot % spec.warps))
    if not spec.exact:
        _tell_every_rank(spec, params, token, expert, weight)
    choices.count_choice(*source, given, (warp == 0) & (lane < spec.choices.top_k))
    _store_shared_choice(params, token)


@cute.jit
def _store_counts(spec: PackSpec, params: PackParams) -> None:
    offsets = global_array(params.offsets, Int32)
    for rank in cutlass.range(cute.arch.thread_idx()[0], spec.choices.local_experts, spec.threads, unroll=1):
        counts = [offsets[rank + 1] - offsets[rank], params.choices.route.tokens]
        memory.store_words(params.counts + 8 * Int64(rank), counts, Boolean(True))


@cute.kernel
def pack(spec: cutlass.Constexpr[PackSpec], params: PackParams) -> None:
    keep_parameters(params)
    cute.arch.griddepcontrol_launch_dependents()
    token = cute.arch.block_idx()[0]
    prefetches = (token < params.prefetched) & (cute.arch.thread_idx()[0] == 0)
    memory.prefetch_bytes_to_l2(params.x + Int64(token) * params.x_pitch, params.x_bytes, prefetches)
    cute.arch.griddepcontrol_wait()
    if token < params.choices.route.tokens:
        _pack_token(spec, params, token)
    if cutlass.const_expr(spec.exact):
        if token == 0:
            _store_counts(spec, params)
    elif token >= params.choices.route.tokens:
        _tell_every_rank(spec, params, token, Int32(-1), Float32(0.0))
