"""Sends each kind of problem to its own selection and its own planner."""

from typing import Any

from typing_extensions import assert_never

from launch.planning import steps
from launch.planning.all_to_all import plan_pack, plan_sum
from launch.planning.batches import plan_batches
from launch.planning.layer import plan_layer
from launch.planning.plan import Plan
from launch.problem import (
    AllreduceProblem,
    BatchProblem,
    GemmProblem,
    LayerProblem,
    PackProblem,
    Problem,
    RouteProblem,
    SortProblem,
    SumProblem,
)
from launch.problem.gpu import Gpu
from launch.problem.layer import Constraints
from launch.scheduling.layer import select_batches, select_layer, select_step
from launch.scheduling.linear import select_linear
from launch.scheduling.schedule import Schedule
from launch.scheduling.tiled import select_sort
from launch.tuning.selection import tactic_for
from launch.tuning.strategies import strategy_for


def _select_layer(gpu: Gpu, problem: LayerProblem) -> Schedule:
    tokens, shape, constraints = problem.tokens, problem.shape, problem.constraints
    strategy = strategy_for(problem.finalize, tokens, shape.hidden, constraints.batch_invariant)
    schedule = select_layer(gpu, problem, tactic_for(gpu, shape, tokens, constraints), strategy)
    if shared := problem.shared_layer:
        return schedule._replace(shared_layer=_select_layer(gpu, shared))
    return schedule


def select(gpu: Gpu, problem: Problem) -> Any:
    """Returns all of a call's decisions, in the record that its kind of planner takes."""
    match problem:
        case LayerProblem():
            return _select_layer(gpu, problem)
        case BatchProblem(tokens=tokens, shape=shape, constraints=constraints):
            return select_batches(gpu, problem, tactic_for(gpu, shape, tokens, constraints))
        case GemmProblem():
            return select_step(
                gpu, problem, tactic_for(gpu, problem.shape, problem.tokens, Constraints(problem.tactic))
            )
        case AllreduceProblem():
            return strategy_for(problem.finalize, problem.tokens, problem.hidden)
        case SortProblem():
            return select_sort(problem.tokens, problem.routing.top_k)
        case PackProblem():
            if problem.call.constraints.tactic:  # a bad one is refused now, before anything is sent
                _select_layer(gpu, problem.layer)
            return select_linear(gpu, problem.layer, decodes=False)
        case RouteProblem() | SumProblem():
            return None
        case _:
            assert_never(problem)


def plan(gpu: Gpu, problem: Problem, schedule: Any) -> Plan:
    match problem:
        case LayerProblem():
            return plan_layer(gpu, problem, schedule)
        case BatchProblem():
            return plan_batches(gpu, problem, schedule)
        case GemmProblem():
            return (steps.plan_gemm1 if problem.is_gemm1 else steps.plan_gemm2)(gpu, problem, schedule)
        case AllreduceProblem():
            return steps.plan_allreduce(gpu, problem, schedule)
        case SortProblem():
            return steps.plan_sort(problem, schedule)
        case RouteProblem():
            return steps.plan_route(problem)
        case PackProblem():
            return plan_pack(gpu, problem, schedule)
        case SumProblem():
            return plan_sum(gpu, problem)
        case _:
            assert_never(problem)
