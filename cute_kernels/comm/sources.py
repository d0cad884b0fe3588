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


def _shared(ctx: Context, token: Int32) -> list[Vector]:
    return [ctx.load(ctx.params.shared, ctx.params.shared_pitch, token)] if ctx.spec.source.shared else []


def _sorted(ctx: Context, token: Int32) -> Vector:
    top_k, row_of_slot = ctx.spec.source.top_k, global_array(ctx.params.row_of_slot, Int32)
    rows = [row_of_slot[token * top_k + choice] for choice in range(top_k)]
    terms = [ctx.load(ctx.params.x, ctx.params.x_pitch, row, row >= 0) for row in rows]
    return sum_in_order(ctx.spec.dtype, terms + _shared(ctx, token))


def _active_slots(ctx: Context) -> Int32:
    if ctx.spec.source.active_dtype is None:
        return ctx.params.slots
    count = Int64(global_array(ctx.params.active, ctx.spec.source.active_dtype)[0])
    return Int32(cutlass.max(Int64(0), cutlass.min(count, Int64(ctx.params.slots))))


def _expert_of(ctx: Context, slot: Int32) -> Int32 | Int64:
    dtype = ctx.spec.source.ids_dtype
    if dtype is None:
        return slot
    return memory.load_integer(
        (global_array(ctx.params.expert_ids, dtype) + slot).toint(), dtype, slot < ctx.params.slots
    )


def _slot_weight(
    ctx: Context, token: Int32, expert: Int32 | Int64, in_use: Boolean
) -> tuple[Float32, Boolean]:
    """Returns a slot's weight, and whether the slot counts: it is in use, by an expert that has weights."""
    params = ctx.params
    counts = in_use & (expert >= 0) & (Int64(expert) < Int64(params.experts))
    index = (
        Int64(select(counts, expert, 0)) * params.weights_expert_stride
        + Int64(token) * params.weights_token_stride
    )
    return Float32(global_array(params.weights, ctx.spec.source.weights_dtype)[index]), counts


def _staged(ctx: Context, index: Int32) -> Int32:
    """Returns where a slot's vector is staged. Only its own thread reads it, so it needs no barrier."""
    return memory.smem_base() + ctx.spec.staging_offset + 16 * (index * ctx.spec.threads + ctx.thread)


def _stage_group(ctx: Context, address: Int64, index: Int32, wanted: Int32) -> Int64:
    """Starts copying the slots whose bits are set in `wanted`, and returns the address of the next ones."""
    for i in range(_GROUP):
        memory.cp_async_16(_staged(ctx, index + i), address, wanted & (1 << i) != 0)
        address += ctx.params.slot_pitch
    return address


def _add_group(ctx: Context, index: Int32, weight: Float32, total: list[Float32]) -> list[Float32]:
    """Adds staged slots to the total. Lane i holds the weight of the i-th."""
    for i in range(_GROUP):
        scale, row = (
            cute.arch.shuffle_sync(weight, index + i),
            memory.load_smem_vector(_staged(ctx, index + i)),
        )
        total = add(total, [scale * value for value in widen(ctx.spec.dtype, row)])
    return total


@cute.jit
def _dense(ctx: Context, token: Int32) -> Vector:
    active, shared, lane = _active_slots(ctx), _shared(ctx, token), cute.arch.lane_idx()
    expert = _expert_of(ctx, lane)  # ahead of the loop, so that its load need not wait for the count's
    address, total = ctx.address(ctx.params.x, ctx.params.x_pitch, token), [Float32(0.0)] * VECTOR
    for first in cutlass.range(0, active, ctx.spec.staged_slots, unroll=1):
        weight, counts = _slot_weight(ctx, token, expert, first + lane < active)
        wanted = select(ctx.inside, cute.arch.vote_ballot_sync(counts), 0)
        slots = cutlass.min(active - first, ctx.spec.staged_slots)
        for index in cutlass.range(0, slots, _GROUP, unroll=1):
            address = _stage_group(ctx, address, index, wanted >> index)
        expert = _expert_of(ctx, first + ctx.spec.staged_slots + lane)
        memory.cp_async_wait_all()
        weight = select(counts, weight, 0.0)
        for index in cutlass.range(0, slots, _GROUP, unroll=1):
            total = _add_group(ctx, index, weight, total)
    if cutlass.const_expr(ctx.spec.source.shared):
        total = add(total, widen(ctx.spec.dtype, shared[0]))
    return narrow(ctx.spec.dtype, total)


@cute.jit
def prefetch_indices(ctx: Context) -> None:
    """Prefetches what the rows' loads depend on, in one block: L2 serves a line to one warp at a time."""
    if ctx.block == 0:
        if cutlass.const_expr(ctx.spec.source.active_dtype is not None):
            memory.prefetch_to_l2(ctx.params.active)
        if cutlass.const_expr(ctx.spec.source.ids_dtype is not None):
            memory.prefetch_to_l2(ctx.params.expert_ids)


def contribution(ctx: Context, token: Int32) -> Vector:
    if ctx.spec.source.kind == "tensor":
        return ctx.load(ctx.params.x, ctx.params.x_pitch, token)
    return _sorted(ctx, token) if ctx.spec.source.kind == "sorted" else _dense(ctx, token)
