"""A stable counting sort of slots by expert.

Blocks take consecutive tokens and warps consecutive slots. Each warp has a cursor for every bin in
shared memory: first the number of its slots in that bin, then the row that its next one gets.

A block also needs the other blocks' counts. It takes them itself, or reads them in a second launch.
"""

import cutlass
from cutlass import Float32, Int32, cute

from cute_kernels.primitives import memory
from cute_kernels.primitives.memory import global_array
from cute_kernels.primitives.ptx import keep_parameters
from cute_kernels.primitives.scalar import divide, divide_up, select
from cute_kernels.primitives.warp import lanes_with_same, reduce_int, sum_of_lower_lanes, warp_index
from cute_kernels.routing.choices import bin_of_slot, weight_pointer
from cute_kernels.routing.route import route_token
from cute_kernels.rows.quantize import quantize_part
from cute_kernels.specs.base import ceil_div
from cute_kernels.specs.routing import COUNTERS, SortParams, SortSpec

_BATCH = 8  # slots that a thread loads together


def _others(spec: SortSpec, cursors: cute.Pointer) -> cute.Pointer:
    """Each bin's slots in earlier blocks, and then in later ones."""
    return cursors + spec.warps * (spec.bins + 1)


@cute.jit
def _count_others(spec: SortSpec, p: SortParams, counts: cute.Pointer, first: Int32, own: Int32) -> None:
    """This block has `own` slots from `first`."""
    others = p.choices.route.tokens * spec.choices.top_k - own
    for start in cutlass.range(cute.arch.thread_idx()[0], others, _BATCH * spec.threads, unroll=1):
        places = [cutlass.min(start + i * spec.threads, others - 1) for i in range(_BATCH)]
        bins = [bin_of_slot(spec.choices, p.choices, select(n < first, n, n + own)) for n in places]
        for i in cutlass.range_constexpr(_BATCH):
            if start + i * spec.threads < others:
                memory.count_shared(
                    Int32(counts.toint()) + 4 * (bins[i] + Int32(places[i] >= first) * spec.bins)
                )


def _block_count(spec: SortSpec, cursors: cute.Pointer, bin_: Int32) -> Int32:
    return sum(cursors[warp * spec.bins + bin_] for warp in range(spec.warps))


@cute.jit
def _grid_counts(spec: SortSpec, p: SortParams, cursors: cute.Pointer, bin_: Int32) -> tuple[Int32, Int32]:
    """A bin's slots in earlier blocks, and in all blocks."""
    earlier, total = Int32(0), Int32(0)
    if bin_ < spec.bins:
        if cutlass.const_expr(spec.phase == "whole"):
            earlier, later = (_others(spec, cursors)[side * spec.bins + bin_] for side in range(2))
            total = earlier + _block_count(spec, cursors, bin_) + later
        else:
            for block in cutlass.range(p.blocks, unroll=16):
                count = global_array(p.histograms, Int32)[block * spec.bins + bin_]
                earlier += select(block < cute.arch.block_idx()[0], count, 0)
                total += count
    return earlier, total


@cute.jit
def _counts_to_rows(spec: SortSpec, p: SortParams, cursors: cute.Pointer) -> None:
    """Turns every cursor from a count into a first row, and writes the offsets."""
    warp, lane = warp_index(), cute.arch.lane_idx()
    share = ceil_div(spec.bins, spec.threads)
    bins = [cute.arch.thread_idx()[0] * share + i for i in range(share)]
    counts = [_grid_counts(spec, p, cursors, bin_) for bin_ in bins]

    mine = sum([total for _, total in counts])
    offset = sum_of_lower_lanes(mine)
    warp_totals = cursors + spec.warps * spec.bins
    if lane == 31:
        warp_totals[warp] = offset + mine
    cute.arch.sync_threads()
    offset += reduce_int("add", select(lane < warp, warp_totals[lane & (spec.warps - 1)], 0))

    for i in cutlass.range_constexpr(share):
        if bins[i] < spec.bins:
            if cute.arch.block_idx()[0] == 0:
                global_array(p.offsets, Int32)[bins[i]] = offset
            row = offset + counts[i][0]
            sizes = [cursors[owner * spec.bins + bins[i]] for owner in range(spec.warps)]
            for owner in cutlass.range_constexpr(spec.warps):
                cursors[owner * spec.bins + bins[i]] = row
                row += sizes[owner]
        offset += counts[i][1]
    cute.arch.sync_threads()


@cute.jit
def _place(spec: SortSpec, p: SortParams, cursors: cute.Pointer, first: Int32, end: Int32) -> None:
    """One warp gives its slots their rows, 32 at a time."""
    lane = cute.arch.lane_idx()
    for start in range(first, end, 32):
        slot = cutlass.min(start + lane, end - 1)
        real = start + lane < end
        bin_ = bin_of_slot(spec.choices, p.choices, slot)
        weight = Float32(weight_pointer(spec.choices, p.choices, slot)[0])
        peers = lanes_with_same(select(real, bin_, -1))
        row = cursors[bin_] + cute.arch.popc(peers & ((Int32(1) << lane) - 1))
        cute.arch.sync_warp()
        if real:
            if peers & (Int32(-2) << lane) == 0:  # the last of its bin
                cursors[bin_] = row + 1
            global_array(p.token_of_row, Int32)[row] = divide(slot, spec.choices.top_k)[0]
            global_array(p.weight_of_row, Float32)[row] = weight
            global_array(p.row_of_slot, Int32)[slot] = select(bin_ < spec.choices.local_experts, row, -1)
        cute.arch.sync_warp()


@cute.jit
def _sort_block(spec: SortSpec, p: SortParams) -> None:
    thread, block, warp = cute.arch.thread_idx()[0], cute.arch.block_idx()[0], warp_index()
    cursors = memory.shared_array(memory.shared_base(), Int32)
    own_cursors, others = cursors + warp * spec.bins, _others(spec, cursors)
    for bin_ in range(cute.arch.lane_idx(), spec.bins, 32):
        own_cursors[bin_] = Int32(0)
    for index in range(thread, 2 * spec.bins, spec.threads):
        others[index] = Int32(0)
    cute.arch.sync_threads()

    first_token, top_k = block * p.block_tokens, spec.choices.top_k
    tokens = cutlass.min(p.block_tokens, p.choices.route.tokens - first_token)
    span = 32 * divide_up(tokens * top_k, spec.threads)
    first = first_token * top_k + warp * span
    end = cutlass.min(first + span, (first_token + tokens) * top_k)
    cute.arch.griddepcontrol_wait()

    if cutlass.const_expr(spec.choices.rule is not None):
        if warp < tokens:
            route_token(spec.choices.rule, p.choices.route, warp)
        cute.arch.sync_threads()
    elif cutlass.const_expr(spec.phase == "whole"):
        _count_others(spec, p, others, first_token * top_k, tokens * top_k)

    for slot in range(first + cute.arch.lane_idx(), end, 32):
        memory.prefetch(weight_pointer(spec.choices, p.choices, slot).toint())
        memory.count_shared(Int32(own_cursors.toint()) + 4 * bin_of_slot(spec.choices, p.choices, slot))
    cute.arch.sync_threads()

    if cutlass.const_expr(spec.phase == "count"):
        for bin_ in range(thread, spec.bins, spec.threads):
            global_array(p.histograms, Int32)[block * spec.bins + bin_] = _block_count(spec, cursors, bin_)
    else:
        if (p.counters != 0) & (block == 0) & (thread < COUNTERS):
            global_array(p.counters, Int32)[thread] = Int32(0)
        _counts_to_rows(spec, p, cursors)
        _place(spec, p, own_cursors, first, end)


@cute.kernel
def sort(spec: cutlass.Constexpr[SortSpec], p: SortParams) -> None:
    keep_parameters(p)
    cute.arch.griddepcontrol_launch_dependents()
    spare = cute.arch.block_idx()[0] - p.blocks
    if cutlass.const_expr(spec.quantize is None):  # noqa: SIM114
        _sort_block(spec, p)
    elif spare < 0:
        _sort_block(spec, p)
    else:
        cute.arch.griddepcontrol_wait()
        quantize_part(spec.quantize, p.quantize, spare * spec.warps + warp_index())
