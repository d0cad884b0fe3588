"""Explores every interleaving of a small model of the exchange, with the kernel's own box layout.

Each unit is a block of its own. A rank's blocks run in any order, and its calls one after another.
"""

import pytest

from cute_kernels.specs.comm import BUFFERS, STRATEGIES, Exchange


def block_steps(rule, rank, unit, call, turn):
    """A step is an action, a box (rank, buffer, index), and the value that belongs there."""
    ranks, owner = range(rule.world), unit % rule.world
    audience = [rank] if rule.pull else ranks

    def term(action, writer, reader):
        box = rule.holder(writer, reader), turn, rule.term_box(unit, owner, writer, reader)
        return action, box, (call, unit, writer)

    def total(action, reader):
        return action, (rule.holder(owner, reader), turn, rule.sum_box(unit, owner)), (call, unit, "sum")

    collect = [term("wait", writer, rank) for writer in ranks]
    if not rule.two_shot:
        return [term("write", rank, reader) for reader in audience] + collect
    relay = collect + [total("write", reader) for reader in audience] if rank == owner else []
    return [term("write", rank, owner), *relay, total("wait", rank)]


def program(world, rank, calls, buffers, clears_own_extent):
    """By call, then by block, the steps."""
    last_extent = 0
    for call, (strategy, units) in enumerate(calls):
        rule = Exchange.named(world, strategy)
        extent = rule.extent(units) if clears_own_extent else last_extent
        previous = [(rank, (call - 1) % buffers, index) for index in range(extent)]
        yield [
            block_steps(rule, rank, unit, call, call % buffers)
            + [("clear", box, None) for box in previous[unit::units]]
            for unit in range(units)
        ]
        last_extent = rule.extent(units)


def find_fault(world, calls, buffers=BUFFERS, clears_own_extent=False):
    programs = [[*program(world, rank, calls, buffers, clears_own_extent), []] for rank in range(world)]

    def start(rank, call):
        return call, (0,) * len(programs[rank][call])

    first = tuple(start(rank, 0) for rank in range(world)), frozenset()
    seen, pending = {first}, [first]
    while pending:
        places, filled = pending.pop()
        memory, stuck = dict(filled), any(call < len(calls) for call, _ in places)
        for rank, (call, counters) in enumerate(places):
            blocks = programs[rank][call]
            for block, counter in enumerate(counters):
                for action, box, value in blocks[block][counter : counter + 1]:
                    if action == "wait" and box not in memory:
                        continue
                    if action == "wait" and memory[box] != value:
                        return "a stale value was read"
                    after = {key: held for key, held in (memory | {box: value}).items() if held}
                    moved = tuple(n + (i == block) for i, n in enumerate(counters))
                    place = start(rank, call + 1) if moved == tuple(map(len, blocks)) else (call, moved)
                    state, stuck = (
                        ((*places[:rank], place, *places[rank + 1 :]), frozenset(after.items())),
                        False,
                    )
                    if state not in seen:
                        seen.add(state)
                        pending.append(state)
        if stuck:
            return "a value was lost"
    return None


def calls_of(strategy, sizes=(3, 1, 1, 3, 1)):
    return [(strategy, units) for units in sizes]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_three_buffers_are_enough(strategy):
    assert find_fault(2, calls_of(strategy)) is None
    assert find_fault(3, calls_of(strategy, [1] * 5)) is None


@pytest.mark.parametrize("shift", range(4))
def test_strategies_can_be_mixed(shift):
    assert find_fault(2, list(zip((3 * STRATEGIES)[shift:], [2, 1, 1, 2, 1, 2, 2], strict=False))) is None


@pytest.mark.parametrize("strategy", STRATEGIES[:2])
def test_two_buffers_are_not(strategy):
    assert find_fault(2, calls_of(strategy), buffers=2)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_clearing_the_current_calls_extent_leaves_stale_values(strategy):
    assert find_fault(2, calls_of(strategy), clears_own_extent=True) == "a stale value was read"
