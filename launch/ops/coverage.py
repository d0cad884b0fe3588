"""Lists all that a call can select, over a range of token counts.

Compiling ahead, warming up and sizing a workspace are built on this, so none of them repeats a decision.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

from cute_kernels.specs.base import KernelSpec
from launch.ops import dispatch
from launch.planning.plan import Plan
from launch.problem import BatchProblem, LayerProblem, Problem
from launch.problem.gpu import Gpu
from launch.scheduling.decode import MOST_TEAMS
from launch.tuning import selection, strategies


def _boundaries(gpu: Gpu, problem: Problem) -> set[int]:
    """Returns token counts between which no decision changes and then changes back."""
    counts = set(range(MOST_TEAMS + 1))
    if isinstance(problem, LayerProblem):
        counts |= strategies.boundaries(problem.finalize, problem.shape.hidden)
        counts |= _boundaries(gpu, shared) if (shared := problem.shared_layer) else set()
    if isinstance(problem, LayerProblem | BatchProblem) and problem.constraints.tactic is None:
        counts |= selection.boundaries(gpu, problem.shape)
    return counts


def schedules(gpu: Gpu, problem: Problem, max_tokens: int) -> Iterator[tuple[Problem, Any]]:
    """Yields every schedule that the call has with 1 to `max_tokens` tokens, in the order of their counts.

    With each comes the problem at the largest count in a run of counts that have it.
    """

    @functools.cache
    def schedule_at(tokens: int) -> Any:
        return dispatch.select(gpu, problem._replace(tokens=tokens))

    def run_ends(low: int, high: int) -> list[int]:
        if schedule_at(low) == schedule_at(high):
            return [high]
        middle = (low + high) // 2
        return run_ends(low, middle) + run_ends(middle + 1, high)

    boundaries = sorted({max_tokens, *(count for count in _boundaries(gpu, problem) if count < max_tokens)})
    ends = [end for before, last in itertools.pairwise(boundaries) for end in run_ends(before + 1, last)]
    for _, run in itertools.groupby(ends, schedule_at):
        tokens = max(run)
        yield problem._replace(tokens=tokens), schedule_at(tokens)


def plans(gpu: Gpu, problem: Problem, max_tokens: int) -> Iterator[Plan]:
    """Yields the largest plan of each of the call's schedules."""
    return (dispatch.plan(gpu, *scheduled) for scheduled in schedules(gpu, problem, max_tokens))


def kernels(gpu: Gpu, problem: Problem, max_tokens: int) -> set[KernelSpec]:
    """Returns every kernel that the call launches with 1 to `max_tokens` tokens."""
    return {launch.spec for plan in plans(gpu, problem, max_tokens) for launch in plan.launches}
