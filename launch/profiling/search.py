"""Finds one bucket's fastest tactic, by varying one GEMM's tile at a time in the whole layer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from cute_kernels.specs.tile import Tile
from launch.problem.tactic import Tactic
from launch.profiling.referee import Referee

_SHORT_RACE, _LONG_RACE = 0.1, 0.3  # seconds
_LONG_TOKENS = 1024  # from here the power cap moves the clocks


class ProfileError(RuntimeError):
    """No tactic worked, or the trials could not be set up."""


class Winner(NamedTuple):
    tactic: Tactic
    us: float
    model_us: float | None  # of the cost model's own pick, if that works


def _working_pair(
    referee: Referee, gemm1_tiles: Sequence[Tile], gemm2_tiles: Sequence[Tile]
) -> Tactic | None:
    """Returns any tactic that works, or None. Each attempt changes both tiles, as either may have failed."""
    for shift in range(2):
        for i in range(max(len(gemm1_tiles), len(gemm2_tiles))):
            tactic = Tactic(
                gemm1=gemm1_tiles[i % len(gemm1_tiles)], gemm2=gemm2_tiles[(i + shift) % len(gemm2_tiles)]
            )
            if referee.race([tactic], 0):
                return tactic
    return None


def _seconds(referee: Referee) -> float:
    return _LONG_RACE if referee.tokens >= _LONG_TOKENS else _SHORT_RACE


def _best_two(referee: Referee, base: Tactic, gemm: str, tiles: Sequence[Tile]) -> list[Tactic]:
    """Returns the two fastest tactics that differ from `base` in one GEMM's tile.

    GEMM2's tile also serves `deterministic=False`, so it is timed in both ways of summing.
    """
    changes: list[dict[str, Any]] = [{gemm: tile} for tile in tiles]
    times = referee.race(
        [replace(base, **change) for change in changes], _seconds(referee), both_sums=gemm == "gemm2"
    )
    return sorted(times, key=times.__getitem__)[:2] or [base]


def search(
    referee: Referee, gemm1_tiles: Sequence[Tile], gemm2_tiles: Sequence[Tile], decode: bool | None
) -> Winner:
    """Returns the fastest tactic. The candidates of each GEMM come with the most promising first.

    `decode` is whether the cost model prefers the decode kernels, or None if they cannot run.
    """
    times, predicted = (
        dict[Tactic, float](),
        Tactic(gemm1=gemm1_tiles[0], gemm2=gemm2_tiles[0], decode=bool(decode)),
    )
    if start := _working_pair(referee, gemm1_tiles, gemm2_tiles):
        # GEMM1 may go twice: with few tokens, its best tile depends on what GEMM2 can overlap with it.
        by_gemm1 = _best_two(referee, start, "gemm1", gemm1_tiles)
        by_gemm2 = _best_two(referee, by_gemm1[0], "gemm2", gemm2_tiles)
        if by_gemm2[0].gemm2 != start.gemm2:
            by_gemm1 = _best_two(referee, by_gemm2[0], "gemm1", gemm1_tiles)
        finalists = [replace(first, gemm2=second.gemm2) for first in by_gemm1 for second in by_gemm2]
        if decode is not None:
            finalists.append(replace(finalists[0], decode=True))
        times = referee.race([*finalists, start, predicted], 1.5 * _seconds(referee))
    if not times:
        reasons = "\n".join(f"  {tactic}: {reason}" for tactic, reason in referee.rejected.items())
        raise ProfileError(f"no tactic works:\n{reasons}")
    best = min(times, key=times.__getitem__)
    return Winner(best, times[best], times.get(predicted))
