"""Numbers the messages of an all-to-all with no gaps: by their ranks, and then by their tokens.

One short launch makes a `Tally`, whose blocks need nothing from one another. The kernel that packs a token
then adds up its messages' numbers for itself.
"""

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from cute_kernels.primitives import memory
from cute_kernels.primitives.memory import global_array
from cute_kernels.primitives.ptx import keep_parameters
from cute_kernels.primitives.scalar import divide, select
from cute_kernels.primitives.warp import exclusive_prefix_sum, reduce_int, warp_index
from cute_kernels.routing import choices
from cute_kernels.specs.pack import MOST_WARPS, RUN_TOKENS, Tally, TallyParams, TallySpec


def _prefetch_part(spec: TallySpec, params: TallyParams) -> None:
    """Starts the part's choices and the map on their way to L2, with a token for each thread."""
    thread, part_tokens = cute.arch.thread_idx()[0], params.tally.part_runs * RUN_TOKENS
    token = cute.arch.block_idx()[0] * part_tokens + thread
    wanted = (thread < part_tokens) & (token < params.choices.route.tokens)
    choices.prefetch_slot(spec.choices, params.choices, choices.first_slot(token), wanted)
    choices.prefetch_map(spec.choices, params.choices)


@cute.jit
def _mark_tokens(spec: TallySpec, params: TallyParams, masks: cute.Pointer) -> None:
    """Sets each token's bit in its ranks' masks. Two choices on one rank set the same bit."""
    world, top_k = spec.choices.local_experts, spec.choices.top_k
    part_tokens = params.tally.part_runs * RUN_TOKENS
    first = cute.arch.block_idx()[0] * part_tokens
    slots = cutlass.min(part_tokens, params.choices.route.tokens - first) * top_k
    for slot in cutlass.range(cute.arch.thread_idx()[0], slots, spec.threads, unroll=1):
        rank = choices.bin_of_slot(spec.choices, params.choices, first * top_k + slot)
        run, bit = divide(divide(slot, top_k)[0], RUN_TOKENS)
        if rank < world:
            memory.smem_atomic_or(Int32(masks.toint()) + 4 * (run * world + rank), Int32(1) << bit)


@cute.jit
def _store_runs(world: int, tally: Tally, masks: cute.Pointer, rank: Int32) -> Int32:
    """Returns how many of the part's tokens go to a rank, or 0 if there is no such rank."""
    count, first_run = Int32(0), cute.arch.block_idx()[0] * tally.part_runs
    if rank < world:
        for run in cutlass.range(tally.part_runs, unroll=4):
            mask, address = (
                masks[run * world + rank],
                tally.runs + 8 * Int64((first_run + run) * world + rank),
            )
            memory.store_words(address, [count, mask], Boolean(True))
            count += cute.arch.popc(mask)
    return count


@cute.kernel
def tally_ranks(spec: cutlass.Constexpr[TallySpec], params: TallyParams) -> None:
    keep_parameters(params)
    cute.arch.griddepcontrol_launch_dependents()
    _prefetch_part(spec, params)
    thread, lane, warp = cute.arch.thread_idx()[0], cute.arch.lane_idx(), warp_index()
    world, warp_totals = spec.choices.local_experts, memory.smem_array(memory.smem_base(), Int32)
    masks = warp_totals + MOST_WARPS
    for index in cutlass.range(thread, params.tally.part_runs * world, spec.threads, unroll=1):
        masks[index] = Int32(0)
    cute.arch.sync_threads()
    cute.arch.griddepcontrol_wait()
    _mark_tokens(spec, params, masks)
    cute.arch.sync_threads()

    count = _store_runs(world, params.tally, masks, thread)
    end = exclusive_prefix_sum(count) + count
    if lane == 31:
        warp_totals[warp] = end
    cute.arch.sync_threads()
    end += reduce_int("add", select(lane < warp, warp_totals[lane], 0))
    starts = params.tally.starts + 4 * Int64(cute.arch.block_idx()[0] * (world + 1))
    memory.store_word(starts, Int32(0), thread == 0)
    memory.store_word(starts + 4 * Int64(thread + 1), end, thread < world)


@cute.jit
def first_message(world: int, tally: Tally, rank: Int32, token: Int32) -> Int32:
    """Returns how many messages go to lower ranks, or to this one from the parts before the token's."""
    starts, total = global_array(tally.starts, Int32) + rank, Int32(0)
    for part in cutlass.range(tally.parts, unroll=4):
        is_earlier = (part + 1) * tally.part_runs * RUN_TOKENS <= token
        total += starts[part * (world + 1) + Int32(is_earlier)]
    return total


def message_of(world: int, tally: Tally, rank: Int32, token: Int32) -> Int32:
    """Returns the number of a token's message to a rank."""
    run, bit = divide(token, RUN_TOKENS)
    address = tally.runs + 8 * Int64(run * world + rank)
    earlier, mask = memory.load_word(address), memory.load_word(address + 4)
    return first_message(world, tally, rank, token) + earlier + cute.arch.popc(mask & ((Int32(1) << bit) - 1))
