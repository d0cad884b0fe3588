"""Decides how a rank's tokens are routed and ordered before an all-to-all."""

from typing import NamedTuple

from launch.problem.all_to_all import PackProblem
from launch.problem.gpu import Gpu
from launch.scheduling.linear import select_linear
from launch.scheduling.schedule import LinearSchedule, SortSchedule
from launch.scheduling.tiled import select_sort


class PackSchedule(NamedTuple):
    linear: LinearSchedule
    sort: SortSchedule | None  # by rank, if the sizes are exact


def select_pack(gpu: Gpu, problem: PackProblem) -> PackSchedule:
    sort = select_sort(problem.tokens, problem.slots) if problem.capacity.exact else None
    return PackSchedule(select_linear(gpu, problem.layer, decodes=False), sort)
