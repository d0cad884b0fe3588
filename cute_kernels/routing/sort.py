"""A stable counting sort of slots by expert.

Blocks take consecutive tokens and warps consecutive slots. Each warp has a cursor for every bin in
shared memory: first the number of its slots in that bin, then the row that its next one gets.

A block also needs the other blocks' counts. It takes them itself, or reads them in a second launch.
"""

import cutlass
from cutlass import Boolean, Float32, Int32, cute

from cute_kernels.primitives import memory
from cute_kernels.primitives.memory import global_array
from cute_kernels.primitives.ptx import keep_parameters
from cute_kernels.primitives.scalar import divide, divide_up, select
from cute_kernels.primitives.warp import exclusive_prefix_sum, match_any, reduce_int, warp_index
from cute_kernels.routing import choices
from cute_kernels.routing.choices import bin_of_slot
from cute_kernels.routing.route import route_token
from cute_kernels.rows.quantize import quantize_part
from cute_kernels.specs.base import ceil_div
from cute_kernels.specs.routing import COUNTERS, SortParams, SortSpec

_BATCH = 8  # slots that a thread loads together


def _others(spec: SortSpec, cursors: cute.Pointer) -> cute.Pointer:
    """Returns the array that counts each bin's slots in earlier blocks, and then in later ones."""
    return cursors + spec.warps * (spec.bins + 1)


@cute.jit
def _count_others(spec: SortSpec, params: SortParams, counts: cute.Pointer, first: Int32, own: Int32) -> None:
    """Counts the slots of all other blocks. This block has `own` slots from `first`."""
    others = params.choices.route.tokens * spec.choices.top_k - own
    for start in cutlass.range(cute.arch.thread_idx()[0], others, _BATCH * spec.threads, unroll=1):
        places = [cutlass.min(start + i * spec.threads, others - 1) for i in range(_BATCH)]
        bins = [bin_of_slot(spec.choices, params.choices, select(n < first, n, n + own)) for n in places]
        for i in cutlass.range_constexpr(_BATCH):
            if start + i * spec.threads < others:
                memory.smem_atomic_increment(
                    Int32(counts.toint()) + 4 * (bins[i] + Int32(places[i] >= first) * spec.bins)
                )


def _block_count(spec: SortSpec, cursors: cute.Pointer, bin_: Int32) -> Int32:
    return sum(cursors[warp * spec.bins + bin_] for warp in range(spec.warps))


@cute.jit
def _grid_counts(
    spec: SortSpec, params: SortParams, cursors: cute.Pointer, bin_: Int32
) -> tuple[Int32, Int32]:
    """Returns how many of a bin's slots are in earlier blocks, and how many in all blocks."""
    earlier, total = Int32(0), Int32(0)
    if bin_ < spec.bins:
        if cutlass.const_expr(spec.phase == "whole"):
            earlier, later = (_others(spec, cursors)[side * spec.bins + bin_] for side in range(2))
            total = earlier + _block_count(spec, cursors, bin_) + later
        else:
            for block in cutlass.range(params.blocks, unroll=16):
                count = global_array(params.histograms, Int32)[block * spec.bins + bin_]
                earlier += select(block < cute.arch.block_idx()[0], count, 0)
                total += count
    return earlier, total


@cute.jit
def _counts_to_rows(spec: SortSpec, params: SortParams, cursors: cute.Pointer) -> None:
    """Turns every cursor from a count into a first row, and writes the offsets."""
    warp, lane = warp_index(), cute.arch.lane_idx()
    share = ceil_div(spec.bins, spec.threads)
    bins = [cute.arch.thread_idx()[0] * share + i for i in range(share)]
    counts = [_grid_counts(spec, params, cursors, bin_) for bin_ in bins]

    mine = sum([total for _, total in counts])
    offset = exclusive_prefix_sum(mine)
    warp_totals = cursors + spec.warps * spec.bins
    if lane == 31:
        warp_totals[warp] = offset + mine
    cute.arch.sync_threads()
    offset += reduce_int("add", select(lane < warp, warp_totals[lane & (spec.warps - 1)], 0))

    for i in cutlass.range_constexpr(share):
        if bins[i] < spec.bins:
            if cute.arch.block_idx()[0] == 0:
                global_array(params.offsets, Int32)[bins[i]] = offset
            row = offset + counts[i][0]
            sizes = [cursors[owner * spec.bins + bins[i]] for owner in range(spec.warps)]
            for owner in cutlass.range_constexpr(spec.warps):
                cursors[owner * spec.bins + bins[i]] = row
                row += sizes[owner]
        offset += counts[i][1]
    cute.arch.sync_threads()


def _read_slot(spec: SortSpec, params: SortParams, index: Int32, counts: Boolean) -> tuple[Int32, Float32]:
    """Returns a slot's bin and its weight. If it `counts`, it is added to the experts' load."""
    source = spec.choices, params.choices, choices.locate_slot(spec.choices, index)
    expert, weight = choices.load_id(*source), choices.weight_of(*source, choices.load_routed_weight(*source))
    choices.count_choice(*source, expert, counts)
    return choices.bin_of(*source, expert), weight


def _prefetch_weight(spec: SortSpec, params: SortParams, index: Int32) -> None:
    if spec.choices.routed_slots:
        slot = choices.locate_slot(spec.choices, index)
        memory.prefetch(choices.weight_pointer(spec.choices, params.choices, slot).toint())


@cute.jit
def _place(spec: SortSpec, params: SortParams, cursors: cute.Pointer, first: Int32, end: Int32) -> None:
    """Gives one warp's slots their rows, 32 at a time."""
    lane = cute.arch.lane_idx()
    for start in range(first, end, 32):
        slot = cutlass.min(start + lane, end - 1)
        real = start + lane < end
        bin_, weight = _read_slot(spec, params, slot, real)
        peers = match_any(select(real, bin_, -1))
        row = cursors[bin_] + cute.arch.popc(peers & ((Int32(1) << lane) - 1))
        cute.arch.sync_warp()
        if real:
            if peers & (Int32(-2) << lane) == 0:  # the last of its bin
                cursors[bin_] = row + 1
            global_array(params.token_of_row, Int32)[row] = divide(slot, spec.choices.top_k)[0]
            global_array(params.weight_of_row, Float32)[row] = weight
            global_array(params.row_of_slot, Int32)[slot] = select(bin_ < spec.choices.local_experts, row, -1)
        cute.arch.sync_warp()


@cute.jit
def _sort_block(spec: SortSpec, params: SortParams) -> None:
    thread, block, warp = cute.arch.thread_idx()[0], cute.arch.block_idx()[0], warp_index()
    cursors = memory.smem_array(memory.smem_base(), Int32)
    own_cursors, others = cursors + warp * spec.bins, _others(spec, cursors)
    for bin_ in range(cute.arch.lane_idx(), spec.bins, 32):
        own_cursors[bin_] = Int32(0)
    for index in range(thread, 2 * spec.bins, spec.threads):
        others[index] = Int32(0)
    cute.arch.sync_threads()

    first_token, top_k = block * params.block_tokens, spec.choices.top_k
    tokens = cutlass.min(params.block_tokens, params.choices.route.tokens - first_token)
    span = 32 * divide_up(tokens * top_k, spec.threads)
    first = first_token * top_k + warp * span
    end = cutlass.min(first + span, (first_token + tokens) * top_k)
    cute.arch.griddepcontrol_wait()

    if cutlass.const_expr(spec.choices.rule is not None):
        if warp < tokens:
            route_token(spec.choices.rule, params.choices.route, warp)
        cute.arch.sync_threads()
    elif cutlass.const_expr(spec.phase == "whole"):
        _count_others(spec, params, others, first_token * top_k, tokens * top_k)

    for slot in range(first + cute.arch.lane_idx(), end, 32):
        _prefetch_weight(spec, params, slot)
        memory.smem_atomic_increment(
            Int32(own_cursors.toint()) + 4 * bin_of_slot(spec.choices, params.choices, slot)
        )
    cute.arch.sync_threads()

    if cutlass.const_expr(spec.phase == "count"):
        for bin_ in range(thread, spec.bins, spec.threads):
            global_array(params.histograms, Int32)[block * spec.bins + bin_] = _block_count(
                spec, cursors, bin_
            )
    else:
        if (params.counters != 0) & (block == 0) & (thread < COUNTERS):
            global_array(params.counters, Int32)[thread] = Int32(0)
        _counts_to_rows(spec, params, cursors)
        _place(spec, params, own_cursors, first, end)


@cute.kernel
def sort(spec: cutlass.Constexpr[SortSpec], params: SortParams) -> None:
    keep_parameters(params)
    cute.arch.griddepcontrol_launch_dependents()
    spare = cute.arch.block_idx()[0] - params.blocks
    if cutlass.const_expr(spec.quantize is None):  # noqa: SIM114
        _sort_block(spec, params)
    elif spare < 0:
        _sort_block(spec, params)
    else:
        cute.arch.griddepcontrol_wait()
        quantize_part(spec.quantize, params.quantize, spare * spec.warps + warp_index())
