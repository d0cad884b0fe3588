"""Checks a call's arguments, and turns them into a typed problem. Nothing after this refuses a tensor."""

from launch.problem.all_to_all import PackProblem, SumProblem
from launch.problem.allreduce import AllreduceProblem
from launch.problem.batches import BatchProblem
from launch.problem.layer import LayerProblem
from launch.problem.steps import GemmProblem, RouteProblem, SortProblem

Problem = (
    LayerProblem
    | BatchProblem
    | AllreduceProblem
    | RouteProblem
    | SortProblem
    | GemmProblem
    | PackProblem
    | SumProblem
)
