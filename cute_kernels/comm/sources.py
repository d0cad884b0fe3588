"""A rank's contribution to one token, rounded to the activations' type."""

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from cute_kernels.comm.context import Context
from cute_kernels.numerics.vectors import add, narrow, sum_in_order, widen
from cute_kernels.primitives import memory
from cute_kernels.primitives.memory import Vector, global_array
from cute_kernels.primitives.scalar import select
from cute_kernels.specs.base import VECTOR

_GROUP = 4  # slots in one turn of a loop


def _shared(c: Context, token: Int32) -> list[Vector]:
    return [c.load(c.p.shared, c.p.shared_pitch, token)] if c.spec.source.shared else []


def _sorted(c: Context, token: Int32) -> Vector:
    top_k, row_of_slot = c.spec.source.top_k, global_array(c.p.row_of_slot, Int32)
    rows = [row_of_slot[token * top_k + choice] for choice in range(top_k)]
    terms = [c.load(c.p.x, c.p.x_pitch, row, row >= 0) for row in rows]
    return sum_in_order(c.spec.dtype, terms + _shared(c, token))


def _active_slots(c: Context) -> Int32:
    if c.spec.source.active_dtype is None:
        return c.p.slots
    count = Int64(global_array(c.p.active, c.spec.source.active_dtype)[0])
    return Int32(cutlass.max(Int64(0), cutlass.min(count, Int64(c.p.slots))))


def _expert_of(c: Context, slot: Int32) -> Int32 | Int64:
    dtype = c.spec.source.ids_dtype
    if dtype is None:
        return slot
    return memory.load_integer((global_array(c.p.expert_ids, dtype) + slot).toint(), dtype, slot < c.p.slots)


def _slot_weight(c: Context, token: Int32, expert: Int32 | Int64, in_use: Boolean) -> tuple[Float32, Boolean]:
    """A slot's weight, and whether the slot counts: it is in use, by an expert that has weights."""
    p = c.p
    counts = in_use & (expert >= 0) & (Int64(expert) < Int64(p.experts))
    at = Int64(select(counts, expert, 0)) * p.weights_expert_stride + Int64(token) * p.weights_token_stride
    return Float32(global_array(p.weights, c.spec.source.weights_dtype)[at]), counts


def _staged(c: Context, index: Int32) -> Int32:
    """A thread reads back only what it staged itself, so no barrier is needed."""
    return memory.shared_base() + c.spec.staging_offset + 16 * (index * c.spec.threads + c.thread)


def _stage_group(c: Context, address: Int64, index: Int32, wanted: Int32) -> Int64:
    """`wanted` has a bit for each slot. Returns the address of the next group."""
    for i in range(_GROUP):
        memory.stage_vector(_staged(c, index + i), address, wanted & (1 << i) != 0)
        address += c.p.slot_pitch
    return address


def _add_group(c: Context, index: Int32, weight: Float32, total: list[Float32]) -> list[Float32]:
    """Lane i holds the weight of the i-th staged slot."""
    for i in range(_GROUP):
        scale, row = (
            cute.arch.shuffle_sync(weight, index + i),
            memory.load_shared_vector(_staged(c, index + i)),
        )
        total = add(total, [scale * value for value in widen(c.spec.dtype, row)])
    return total


@cute.jit
def _dense(c: Context, token: Int32) -> Vector:
    active, shared, lane = _active_slots(c), _shared(c, token), cute.arch.lane_idx()
    expert = _expert_of(c, lane)  # ahead of the loop, so that its load need not wait for the count's
    address, total = c.address(c.p.x, c.p.x_pitch, token), [Float32(0.0)] * VECTOR
    for first in cutlass.range(0, active, c.spec.staged_slots, unroll=1):
        weight, counts = _slot_weight(c, token, expert, first + lane < active)
        wanted = select(c.inside, cute.arch.vote_ballot_sync(counts), 0)
        slots = cutlass.min(active - first, c.spec.staged_slots)
        for index in cutlass.range(0, slots, _GROUP, unroll=1):
            address = _stage_group(c, address, index, wanted >> index)
        expert = _expert_of(c, first + c.spec.staged_slots + lane)
        memory.wait_until_staged()
        weight = select(counts, weight, 0.0)
        for index in cutlass.range(0, slots, _GROUP, unroll=1):
            total = _add_group(c, index, weight, total)
    if cutlass.const_expr(c.spec.source.shared):
        total = add(total, widen(c.spec.dtype, shared[0]))
    return narrow(c.spec.dtype, total)


@cute.jit
def prefetch_indices(c: Context) -> None:
    """The loads of rows depend on these. One block asks, since L2 serves a line to one warp at a time."""
    if c.block == 0:
        if cutlass.const_expr(c.spec.source.active_dtype is not None):
            memory.prefetch_to_l2(c.p.active)
        if cutlass.const_expr(c.spec.source.ids_dtype is not None):
            memory.prefetch_to_l2(c.p.expert_ids)


def contribution(c: Context, token: Int32) -> Vector:
    if c.spec.source.kind == "tensor":
        return c.load(c.p.x, c.p.x_pitch, token)
    return _sorted(c, token) if c.spec.source.kind == "sorted" else _dense(c, token)
