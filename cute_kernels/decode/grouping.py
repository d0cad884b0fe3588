"""Every block routes and groups the choices for itself, which is sooner done than heard from another.

A thread looks after one slot. Experts get their rows and groups in the order in which they are first
chosen. Up to 32 slots take one warp; more find one another through a mask of slots for each expert.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from cute_kernels.decode.context import Context, group_entry
from cute_kernels.primitives import memory
from cute_kernels.primitives.memory import shared_array
from cute_kernels.primitives.scalar import Divisor, divide, divide_up, divisor, select
from cute_kernels.primitives.warp import lanes_with_same, meet, sum_of_lower_lanes
from cute_kernels.routing import choices
from cute_kernels.routing.route import choose
from cute_kernels.specs.decode import WARPS
from cute_kernels.specs.routing import RoutingRule

Weigh = Callable[[], Float32]
_GROUP = 2**16  # counts of rows and of groups are summed in one word
_IDS, _WEIGHTS, _STARTS, _TOTALS = range(4)  # arrays in the spare bytes


class _Choice(NamedTuple):
    expert: Int32  # local
    served: Boolean


class _Rank(NamedTuple):
    earlier: Int32  # slots with the same expert
    peers: Int32  # all such slots
    first_slot: Int32


def _spare(c: Context, index: int, dtype: type = Int32) -> cute.Pointer:
    return shared_array(c.shared + c.spec.layout.spare + 4 * c.spec.slots * index, dtype)


def _mask(c: Context, word: Int32 | int, expert: Int32) -> Int32:
    return c.shared + c.spec.layout.window + 4 * (word * c.spec.choices.local_experts + expert)


@cute.jit
def prepare(c: Context) -> Divisor:
    """All that need not wait for the choices. Returns the most rows in a group."""
    if not c.spec.lone and c.slots > 32:
        words = divide_up(c.slots, 32) * c.spec.choices.local_experts
        for i in cutlass.range(c.thread, words, c.spec.threads, unroll=1):
            memory.store_shared_word(_mask(c, 0, i), Int32(0))
        cute.arch.sync_threads()
    return divisor(cutlass.min(c.spec.group_rows, c.window.rows))


def _routed(c: Context, rule: RoutingRule, token: Int32) -> tuple[Int32, Weigh]:
    """By a whole warp. One block of the first kernel reports the ids."""
    (expert, weigh), slot = choose(rule, c.choices.route, token), token * rule.top_k + c.lane
    if c.spec.gather:
        reports = (cute.arch.block_idx()[0] == 0) & (c.lane < rule.top_k)
        memory.store_word(c.choices.route.ids + 4 * Int64(slot), expert, reports)
    return expert, weigh


@cute.jit
def _route(c: Context, rule: RoutingRule) -> None:
    ids, weights = _spare(c, _IDS), _spare(c, _WEIGHTS, Float32)
    for token in cutlass.range(c.warp, c.tokens, WARPS, unroll=1):
        expert, weigh = _routed(c, rule, token)
        weight = weigh()
        if c.lane < rule.top_k:
            ids[token * rule.top_k + c.lane], weights[token * rule.top_k + c.lane] = expert, weight
    cute.arch.sync_threads()


def _own_choice(c: Context) -> tuple[_Choice, Weigh]:
    spec, p, slot = c.spec.choices, c.choices, c.first_slot + cutlass.min(c.thread, c.slots - 1)
    if spec.rule and c.spec.lone:
        expert, weigh = _routed(c, spec.rule, c.first_token)
    else:
        ids = _spare(c, _IDS) + slot if spec.rule else choices.id_pointer(spec, p, slot)
        weights = _spare(c, _WEIGHTS, Float32) + slot if spec.rule else choices.weight_pointer(spec, p, slot)
        expert, weigh = ids[0], functools.partial(Float32, weights[0])
    expert = choices.bin_of(spec, p, divide(slot, spec.top_k)[0], expert)
    return _Choice(expert, (c.thread < c.slots) & (expert < spec.local_experts)), weigh


def _count_in(c: Context, rank: _Rank, word: Int32 | int, mask: Int32) -> _Rank:
    lower = cute.arch.popc(mask & ((Int32(1) << c.lane) - 1))
    return _Rank(
        select(c.warp == word, rank.peers + lower, rank.earlier),
        rank.peers + cute.arch.popc(mask),
        select(rank.peers == 0, 32 * word + cute.arch.popc((mask - 1) & ~mask), rank.first_slot),
    )


def _claims(choice: _Choice, rank: _Rank, most: Divisor) -> tuple[Int32, Int32]:
    """The rows and groups of the experts that lower lanes chose first, and with this lane's."""
    groups = most.divide(rank.peers + most.value - 1)[0]
    own = select(choice.served & (rank.earlier == 0), rank.peers + _GROUP * groups, 0)
    lower = sum_of_lower_lanes(own)
    return lower, lower + own


@cute.jit
def _enter(c: Context, choice: _Choice, weight: Float32, rank: _Rank, start: Int32, most: Divisor) -> None:
    (group, first_row), (later, within) = divide(start, _GROUP), most.divide(rank.earlier)
    row = first_row + rank.earlier
    if choice.served:
        c.token_of_row[row], c.weight_of_row[row] = divide(c.thread, c.spec.choices.top_k)[0], weight
        if within == 0:
            rows = cutlass.min(most.value, rank.peers - rank.earlier)
            c.groups[group + later] = group_entry(choice.expert, row, rows)
    if c.thread < c.slots:
        c.row_of_slot[c.thread] = select(choice.served, row, -1)


@cute.jit
def _group_by_slots(c: Context) -> None:
    """A skipped slot costs as much as any other. It reads expert 0, and its row is ignored."""
    if c.warp == 0:
        choice, weigh = _own_choice(c)
        c.groups[c.lane] = group_entry(select(choice.served, choice.expert, 0), c.lane, Int32(1))
        c.row_of_slot[c.lane] = select(choice.served, c.lane, -1)
        meet(c.spec.threads)
        c.weight_of_row[c.lane] = weigh()  # the other warps are loading already
    else:
        meet(c.spec.threads)


@cute.jit
def _group_in_warp(c: Context, most: Divisor) -> Int32:
    totals = _spare(c, _TOTALS)
    if c.warp == 0:
        choice, weigh = _own_choice(c)
        peers = lanes_with_same(select(choice.served, choice.expert, -1))
        rank = _count_in(c, _Rank(*[Int32(0)] * 3), 0, peers)
        lower, upper = _claims(choice, rank, most)
        _enter(c, choice, weigh(), rank, cute.arch.shuffle_sync(lower, rank.first_slot), most)
        if c.lane == 31:
            totals[0] = upper
    cute.arch.sync_threads()
    return totals[0]


@cute.jit
def _group_in_block(c: Context, most: Divisor) -> Int32:
    choice, weigh = _own_choice(c)
    starts, totals, words = _spare(c, _STARTS), _spare(c, _TOTALS), divide_up(c.slots, 32)
    if choice.served:
        memory.set_shared_bits(_mask(c, c.warp, choice.expert), Int32(1) << c.lane)
    cute.arch.sync_threads()
    rank = _Rank(*[Int32(0)] * 3)
    if c.warp < words:
        for word in cutlass.range(words, unroll=1):
            mask = shared_array(_mask(c, word, select(choice.served, choice.expert, 0)), Int32)[0]
            rank = _count_in(c, rank, word, mask)
        starts[c.thread], upper = _claims(choice, rank, most)
        if c.lane == 31:
            totals[c.warp] = upper
    cute.arch.sync_threads()
    start, total = starts[select(choice.served, rank.first_slot, 0)], Int32(0)
    for warp in cutlass.range(words, unroll=1):
        start += select(warp == rank.first_slot >> 5, total, 0)
        total += totals[warp]
    _enter(c, choice, weigh(), rank, start, most)
    cute.arch.sync_threads()
    return total


@cute.jit
def group_choices(c: Context, most: Divisor) -> Int32:
    """Fills the block's tables, and returns the number of groups."""
    if cutlass.const_expr(c.spec.choices.rule is not None and not c.spec.lone):
        _route(c, c.spec.choices.rule)
    total = Int32(0)
    if cutlass.const_expr(c.spec.slots_are_groups):
        _group_by_slots(c)
        total = Int32(c.spec.choices.top_k * _GROUP)
    elif cutlass.const_expr(c.spec.lone):  # noqa: SIM114
        total = _group_in_warp(c, most)
    elif c.slots <= 32:
        total = _group_in_warp(c, most)
    else:
        total = _group_in_block(c, most)
    return divide(total, _GROUP)[0]
