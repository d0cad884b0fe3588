"""Chooses how ranks make a sum: from a table if there is one, or else by the size of the message."""

from cute_kernels.specs.base import ceil_div
from launch.problem.finalize import Finalize, Ranks
from launch.problem.tactic import GROUP
from launch.tuning.space import nearby_bucket, reach_ends

_MIB = 2**20


def one_shot_limit(world: int) -> int:
    """Returns the bytes of the largest message for which one-shot is the default.

    One-shot sends `world - 1` such messages, and two-shot fewer than 2, in twice the steps.
    """
    return 32 * _MIB if world <= 2 else 2 * _MIB if world <= 4 else _MIB // 2


def default_strategy(ranks: Ranks, tokens: int, hidden: int, fused_only: bool = False) -> str:
    """Returns the first that fits of the table's, one-shot and two-shot, or else `GROUP`.

    Over slow links only the table's comes before `GROUP`, unless the sum has to be fused.
    """
    wishes = ["one_shot", "two_shot"] if 2 * tokens * hidden <= one_shot_limit(ranks.world) else ["two_shot"]
    if ranks.slow_link_reason and not fused_only:
        wishes = []
    bucket = nearby_bucket(ceil_div(tokens * hidden, ranks.hidden), ranks.measured)
    if bucket and not (fused_only and ranks.measured[bucket] == GROUP):
        wishes.insert(0, ranks.measured[bucket])
    return next((wish for wish in wishes if ranks.can_run(wish, tokens, hidden)), GROUP)


def strategy_for(
    finalize: Finalize | None, tokens: int, hidden: int, batch_invariant: bool = False
) -> str | None:
    """Returns the strategy that a call will use, or None if it has only one rank."""
    if finalize is None or finalize.ranks is None:
        return None
    ranks, requested = finalize.ranks, finalize.strategy
    chosen = requested or default_strategy(ranks, tokens, hidden, fused_only=batch_invariant)
    if chosen == GROUP and batch_invariant:  # the order of its additions depends on the message's size
        obstacle = ranks.no_memory_reason or ranks.why_too_large(tokens, hidden)
        raise ValueError(f"batch_invariant=True needs the fused sum over ranks, but {obstacle}")
    if ranks.can_run(chosen, tokens, hidden):
        return chosen
    if requested is None:
        raise ValueError(ranks.why_too_large(tokens, hidden))
    if requested == GROUP:
        raise ValueError("strategy='group' needs a group, and a local Communicator has none")
    if ranks.no_memory_reason:
        raise ValueError(f"strategy={requested!r} needs peer memory, but {ranks.no_memory_reason}")
    raise ValueError(f"{ranks.why_too_large(tokens, hidden, requested)} as {requested!r}")


def boundaries(finalize: Finalize | None, hidden: int) -> set[int]:
    """Returns every token count after which a table may give another strategy."""
    if finalize is None or finalize.ranks is None:
        return set()
    return {end * finalize.ranks.hidden // hidden for end in reach_ends(finalize.ranks.measured)}
