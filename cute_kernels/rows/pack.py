"""Packs tokens into the messages of an all-to-all, and quantises them on the way.

A block holds its token's whole row in registers, so x is read once however many ranks it goes to. Each warp
finds those ranks for itself, with a lane for each choice.

A block prefetches the token of its successor in the next wave. Messages are stored as the first to leave L2,
or they would evict that token before it is read.
"""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from cute_kernels.numerics.quantize import block_scale, dynamic_scale, quantize_vector
from cute_kernels.numerics.vectors import max_or_nan, packed_amax, widen
from cute_kernels.primitives import memory
from cute_kernels.primitives.memory import Vector, store_word
from cute_kernels.primitives.ptx import keep_parameters
from cute_kernels.primitives.scalar import bits_float, select
from cute_kernels.primitives.warp import count_lanes, reduce_float, reduce_int, warp_index
from cute_kernels.routing import choices
from cute_kernels.routing.tally import first_message, message_of
from cute_kernels.specs.base import VECTOR, WARP
from cute_kernels.specs.formats import SCALE_BLOCK
from cute_kernels.specs.pack import LANE_VECTORS, WARP_BYTES, PackParams, PackSpec, rank_slots

_SPAN_BYTES = 16 * WARP  # a vector for each lane
_BLOCK_LANES = SCALE_BLOCK // VECTOR  # that share a block scale
_NO_MESSAGE = 2**31 - 1


class _Choice(NamedTuple):
    """One of a token's choices, as it is sent."""

    expert: Int32  # -1 if it is skipped
    weight: Float32


class _Payload(NamedTuple):
    """A thread's part of a message."""

    pieces: list[Vector]  # one for each vector of x: the vector itself, or its codes
    scale: Float32
    scale_index: Int32  # among the message's scales. A thread whose index is past them has none.


def _distinct(slots: int, row: Int32) -> Int32:
    """Returns the s-th lowest of the lanes' messages to lane s, or -1 if there are fewer."""
    lane, found = cute.arch.lane_idx(), Int32(-1)
    for slot in range(slots):
        lowest = reduce_int("min", row)
        found = select((lane == slot) & (lowest != _NO_MESSAGE), lowest, found)
        row = select(row == lowest, Int32(_NO_MESSAGE), row)
    return found


def _first_byte() -> Int32:
    """Returns where this thread's first vector lies in a row of x. Its others follow a span apart."""
    return warp_index() * WARP_BYTES + 16 * cute.arch.lane_idx()


def _token_scale(spec: PackSpec, vectors: list[Vector]) -> Float32:
    assert spec.target is not None
    peaks = memory.smem_array(memory.smem_base(), Float32)
    own = packed_amax(spec.dtype, [word for words in vectors for word in words])
    peaks[warp_index()] = reduce_float(max_or_nan, own)
    cute.arch.sync_threads()
    peak = reduce_float(max_or_nan, peaks[cutlass.min(cute.arch.lane_idx(), spec.warps - 1)])
    return dynamic_scale(spec.target.element, peak)


def _quantized(spec: PackSpec, params: PackParams, vectors: list[Vector]) -> _Payload:
    assert spec.target is not None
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
    shift = 1 if spec.target else 0  # codes take half the bytes
    message, first = _message(params, row), _first_byte()
    for offset, piece in zip(range(0, WARP_BYTES, _SPAN_BYTES), payload.pieces, strict=True):
        address = message + Int64(first >> shift) + (offset >> shift)
        memory.store_streaming(address, piece, first + offset < params.x_bytes)
    scale_address = message + Int64(params.scales_offset + 4 * payload.scale_index)
    store_word(scale_address, payload.scale, payload.scale_index < params.scales)


def _store_choices(spec: PackSpec, params: PackParams, row: Int32, choice: _Choice, index: Int32) -> None:
    """Stores the id and the weight of the choice with this index, if there is one."""
    address, top_k = _message(params, row) + Int64(params.ids_offset + 4 * index), spec.choices.top_k
    store_word(address, choice.expert, index < top_k)
    store_word(address + 4 * top_k, choice.weight, index < top_k)


@cute.jit
def _send(spec: PackSpec, params: PackParams, rows: Int32, payload: _Payload, choice: _Choice) -> None:
    """Writes the token's messages, whose numbers the first lanes have."""
    for slot in cutlass.range(count_lanes(rows >= 0), unroll=1):
        row = cute.arch.shuffle_sync(rows, slot)
        _store_payload(spec, params, row, payload)
        if cutlass.const_expr(spec.exact):
            _store_choices(spec, params, row, choice, cute.arch.thread_idx()[0])


@cute.jit
def _tell_every_rank(spec: PackSpec, params: PackParams, token: Int32, choice: _Choice) -> None:
    for rank in cutlass.range(warp_index(), spec.choices.local_experts, spec.warps, unroll=1):
        _store_choices(spec, params, rank * params.capacity + token, choice, cute.arch.lane_idx())


def _store_shared_choice(params: PackParams, token: Int32) -> None:
    offset, gates = 4 * Int64(token), params.choices.gates
    wanted = (params.shared_ids != 0) & (cute.arch.thread_idx()[0] == 0)
    gate = bits_float(memory.load_generic_word(gates + offset, wanted & (gates != 0)))
    store_word(params.shared_ids + offset, Int32(0), wanted)
    store_word(params.shared_weights + offset, select(gates != 0, gate, 1.0), wanted)


def _pack_token(spec: PackSpec, params: PackParams, token: Int32) -> None:
    thread, world, top_k = cute.arch.thread_idx()[0], spec.choices.local_experts, spec.choices.top_k
    slot = choices.Slot(token, cutlass.min(cute.arch.lane_idx(), top_k - 1), False)  # spare lanes repeat
    source = spec.choices, params.choices, slot
    given, weight = choices.load_id(*source), choices.load_routed_weight(*source)
    first = _first_byte()
    start = params.x + Int64(token) * params.x_pitch + Int64(first)
    vectors = [
        memory.load_vector(start + offset, first + offset < params.x_bytes)
        for offset in range(0, WARP_BYTES, _SPAN_BYTES)
    ]
    rank = choices.bin_of(*source, given)
    choice = _Choice(select(rank < world, Int32(given), -1), weight)
    payload = _quantized(spec, params, vectors) if spec.target else _as_given(params, token, vectors)

    if spec.exact:
        row = message_of(world, params.tally, cutlass.min(rank, world - 1), token)
    else:
        row = rank * params.capacity + token
    slots = rank_slots(world, top_k)
    rows = _distinct(slots, select(rank < world, row, _NO_MESSAGE))
    _send(spec, params, rows, payload, choice)
    if not spec.exact:
        _tell_every_rank(spec, params, token, choice)
    store_word(params.row_of_slot + 4 * Int64(token * slots + thread), rows, thread < slots)
    choices.count_choice(*source, given, thread < top_k)
    _store_shared_choice(params, token)


@cute.jit
def _store_counts(spec: PackSpec, params: PackParams) -> None:
    world = spec.choices.local_experts
    for rank in cutlass.range(cute.arch.thread_idx()[0], world, spec.threads, unroll=1):
        start, end = [first_message(world, params.tally, rank + i, Int32(0)) for i in range(2)]
        counts = [end - start, params.choices.route.tokens]
        memory.store_words(params.counts + 8 * Int64(rank), counts, Boolean(True))


def _prefetch_token(spec: PackSpec, params: PackParams, token: Int32) -> None:
    wanted = (token < params.choices.route.tokens) & (cute.arch.thread_idx()[0] == 0)
    memory.prefetch_bytes_to_l2(params.x + Int64(token) * params.x_pitch, params.x_bytes, wanted)
    choices.prefetch_slot(spec.choices, params.choices, choices.first_slot(token), wanted)


@cute.kernel
def pack(spec: cutlass.Constexpr[PackSpec], params: PackParams) -> None:
    keep_parameters(params)
    cute.arch.griddepcontrol_launch_dependents()
    token = cute.arch.block_idx()[0]
    if token < params.wave_blocks:
        _prefetch_token(spec, params, token)
    if token == 0:
        choices.prefetch_map(spec.choices, params.choices)
    cute.arch.griddepcontrol_wait()
    _prefetch_token(spec, params, token + params.wave_blocks)
    if token < params.choices.route.tokens:
        _pack_token(spec, params, token)
    if cutlass.const_expr(spec.exact):
        if token == 0:
            _store_counts(spec, params)
    elif token >= params.choices.route.tokens:
        _tell_every_rank(spec, params, token, _Choice(Int32(-1), Float32(0.0)))
