"""Every block routes the tokens and groups them by expert for itself, which is faster than being told.

A thread looks after one slot. Experts get their rows and row tiles in the order in which they are first
chosen. Up to 32 slots take one warp; more find one another through a mask of slots for each expert.
"""

from collections.abc import Callable
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from cute_kernels.decode.context import Context, pack_row_tile
from cute_kernels.primitives import memory
from cute_kernels.primitives.memory import smem_array
from cute_kernels.primitives.scalar import Divisor, divide, divide_up, divisor, select
from cute_kernels.primitives.warp import exclusive_prefix_sum, match_any, named_barrier
from cute_kernels.routing import choices
from cute_kernels.routing.route import choose
from cute_kernels.specs.routing import RoutingRule

Weigh = Callable[[], Float32]
_ROW_TILE = 2**16  # counts of rows and of row tiles are summed in one word
_IDS, _WEIGHTS, _STARTS, _TOTALS = range(4)  # arrays in the spare bytes


class _Choice(NamedTuple):
    expert: Int32  # local
    served: Boolean


class _Rank(NamedTuple):
    earlier: Int32  # slots with the same expert
    peers: Int32  # all such slots
    first_slot: Int32


def _spare(ctx: Context, index: int, dtype: type = Int32) -> cute.Pointer:
    return smem_array(ctx.smem + ctx.spec.smem.spare + 4 * ctx.spec.slots * index, dtype)


def _mask(ctx: Context, word: Int32 | int, expert: Int32) -> Int32:
    return ctx.smem + ctx.spec.smem.window + 4 * (word * ctx.spec.choices.local_experts + expert)


@cute.jit
def prepare(ctx: Context) -> Divisor:
    """Does all that need not wait for the choices, and returns the most rows in a row tile."""
    if not ctx.spec.single_token and ctx.slots > 32:
        words = divide_up(ctx.slots, 32) * ctx.spec.choices.local_experts
        for i in cutlass.range(ctx.thread, words, ctx.spec.threads, unroll=1):
            memory.store_smem_word(_mask(ctx, 0, i), Int32(0))
        cute.arch.sync_threads()
    return divisor(cutlass.min(ctx.spec.tile_rows, ctx.window.rows))


def _reports(ctx: Context) -> Boolean:
    """Returns whether this is the one block, of its team's two launches, that reports the choices."""
    return Boolean(ctx.spec.gather) & (ctx.member.index == 0)


def _routed(ctx: Context, rule: RoutingRule, token: Int32) -> tuple[Int32, Weigh]:
    """Routes a token, with a whole warp."""
    route = ctx.choices.route
    expert, weigh = choose(rule, route, token)
    if not ctx.spec.gather:
        return expert, weigh

    def reported(array: Int64, value: Int32 | Float32) -> Int32 | Float32:
        place = array + 4 * Int64(token * rule.top_k + ctx.lane)
        memory.store_word(place, value, _reports(ctx) & (ctx.lane < rule.top_k))
        return value

    return reported(route.ids, expert), lambda: reported(route.weights, weigh())


@cute.jit
def _route(ctx: Context, rule: RoutingRule) -> None:
    ids, weights = _spare(ctx, _IDS), _spare(ctx, _WEIGHTS, Float32)
    for token in cutlass.range(ctx.warp, ctx.tokens, ctx.spec.warps, unroll=1):
        expert, weigh = _routed(ctx, rule, token)
        weight = weigh()
        if ctx.lane < rule.top_k:
            ids[token * rule.top_k + ctx.lane], weights[token * rule.top_k + ctx.lane] = expert, weight
    cute.arch.sync_threads()


def _read_choice(ctx: Context, slot: choices.Slot) -> tuple[Int32 | Int64, Weigh]:
    spec, params = ctx.spec.choices, ctx.choices
    if spec.rule is None:
        expert, weight = choices.load_id(spec, params, slot), choices.load_routed_weight(spec, params, slot)
    elif ctx.spec.single_token:
        expert, weigh = _routed(ctx, spec.rule, ctx.first_token)
        needs_first = spec.shared_slot and spec.map_dtype
        return cute.arch.shuffle_sync(expert, slot.choice) if needs_first else expert, weigh
    else:
        index = slot.token * spec.rule.top_k + slot.choice
        expert, weight = _spare(ctx, _IDS)[index], _spare(ctx, _WEIGHTS, Float32)[index]
    return expert, lambda: weight


def _own_choice(ctx: Context) -> tuple[_Choice, Weigh]:
    """Returns the thread's choice, and a function that gives its weight and counts it. Call that once."""
    spec, params, exists = ctx.spec.choices, ctx.choices, ctx.thread < ctx.slots
    slot = choices.locate_slot(spec, ctx.first_slot + cutlass.min(ctx.thread, ctx.slots - 1))
    expert, weigh_routed = _read_choice(ctx, slot)

    def weigh() -> Float32:
        if ctx.spec.gather:
            choices.count_choice(spec, params, slot, expert, exists & _reports(ctx))
        return choices.weight_of(spec, params, slot, weigh_routed())

    bin_ = choices.bin_of(spec, params, slot, expert)
    return _Choice(bin_, exists & (bin_ < spec.local_experts)), weigh


def _count_in(ctx: Context, rank: _Rank, word: Int32 | int, mask: Int32) -> _Rank:
    lower = cute.arch.popc(mask & ((Int32(1) << ctx.lane) - 1))
    return _Rank(
        select(ctx.warp == word, rank.peers + lower, rank.earlier),
        rank.peers + cute.arch.popc(mask),
        select(rank.peers == 0, 32 * word + cute.arch.popc((mask - 1) & ~mask), rank.first_slot),
    )


def _claims(choice: _Choice, rank: _Rank, most: Divisor) -> tuple[Int32, Int32]:
    """Returns the rows and row tiles of the experts first chosen by lower lanes, and by those or this."""
    row_tiles = most.divide(rank.peers + most.value - 1)[0]
    own = select(choice.served & (rank.earlier == 0), rank.peers + _ROW_TILE * row_tiles, 0)
    lower = exclusive_prefix_sum(own)
    return lower, lower + own


@cute.jit
def _enter(ctx: Context, choice: _Choice, weight: Float32, rank: _Rank, start: Int32, most: Divisor) -> None:
    (row_tile, first_row), (later, within) = divide(start, _ROW_TILE), most.divide(rank.earlier)
    row = first_row + rank.earlier
    if choice.served:
        ctx.token_of_row[row], ctx.weight_of_row[row] = divide(ctx.thread, ctx.spec.choices.top_k)[0], weight
        if within == 0:
            rows = cutlass.min(most.value, rank.peers - rank.earlier)
            ctx.row_tiles[row_tile + later] = pack_row_tile(choice.expert, row, rows)
    if ctx.thread < ctx.slots:
        ctx.row_of_slot[ctx.thread] = select(choice.served, row, -1)


@cute.jit
def _group_by_slots(ctx: Context) -> None:
    """Makes each slot a row tile. A skipped one reads expert 0, and its row is ignored."""
    if ctx.warp == 0:
        choice, weigh = _own_choice(ctx)
        ctx.row_tiles[ctx.lane] = pack_row_tile(select(choice.served, choice.expert, 0), ctx.lane, Int32(1))
        ctx.row_of_slot[ctx.lane] = select(choice.served, ctx.lane, -1)
        named_barrier(ctx.spec.threads)
        ctx.weight_of_row[ctx.lane] = weigh()  # the other warps are loading already
    else:
        named_barrier(ctx.spec.threads)


@cute.jit
def _group_in_warp(ctx: Context, most: Divisor) -> Int32:
    totals = _spare(ctx, _TOTALS)
    if ctx.warp == 0:
        choice, weigh = _own_choice(ctx)
        peers = match_any(select(choice.served, choice.expert, -1))
        rank = _count_in(ctx, _Rank(*[Int32(0)] * 3), 0, peers)
        lower, upper = _claims(choice, rank, most)
        _enter(ctx, choice, weigh(), rank, cute.arch.shuffle_sync(lower, rank.first_slot), most)
        if ctx.lane == 31:
            totals[0] = upper
    cute.arch.sync_threads()
    return totals[0]


@cute.jit
def _group_in_block(ctx: Context, most: Divisor) -> Int32:
    choice, weigh = _own_choice(ctx)
    starts, totals, words = _spare(ctx, _STARTS), _spare(ctx, _TOTALS), divide_up(ctx.slots, 32)
    if choice.served:
        memory.smem_atomic_or(_mask(ctx, ctx.warp, choice.expert), Int32(1) << ctx.lane)
    cute.arch.sync_threads()
    rank = _Rank(*[Int32(0)] * 3)
    if ctx.warp < words:
        for word in cutlass.range(words, unroll=1):
            mask = smem_array(_mask(ctx, word, select(choice.served, choice.expert, 0)), Int32)[0]
            rank = _count_in(ctx, rank, word, mask)
        starts[ctx.thread], upper = _claims(choice, rank, most)
        if ctx.lane == 31:
            totals[ctx.warp] = upper
    cute.arch.sync_threads()
    start, total = starts[select(choice.served, rank.first_slot, 0)], Int32(0)
    for warp in cutlass.range(words, unroll=1):
        start += select(warp == rank.first_slot >> 5, total, 0)
        total += totals[warp]
    _enter(ctx, choice, weigh(), rank, start, most)
    cute.arch.sync_threads()
    return total


@cute.jit
def group_choices(ctx: Context, most: Divisor) -> Int32:
    """Fills the block's tables, and returns the number of row tiles."""
    if cutlass.const_expr(ctx.spec.choices.rule is not None and not ctx.spec.single_token):
        _route(ctx, ctx.spec.choices.rule)
    total = Int32(0)
    if cutlass.const_expr(ctx.spec.slots_are_row_tiles):
        _group_by_slots(ctx)
        total = Int32(ctx.spec.choices.top_k * _ROW_TILE)
    elif cutlass.const_expr(ctx.spec.single_token):  # noqa: SIM114
        total = _group_in_warp(ctx, most)
    elif ctx.slots <= 32:
        total = _group_in_warp(ctx, most)
    else:
        total = _group_in_block(ctx, most)
    return divide(total, _ROW_TILE)[0]
