"""Plans a whole layer, as three stages: prepare, the experts, and finalize."""

from launch.arguments.operands import dtype_name
from launch.planning.combine import add_gemm2_and_sum
from launch.planning.plan import Plan
from launch.planning.rows import readable_if_given, readable_input, scratch_rows
from launch.planning.stages import prepare
from launch.planning.stages.allreduce import Result, from_sorted_rows
from launch.planning.stages.decode import DecodeExperts
from launch.planning.stages.finalize import Finalizer
from launch.planning.stages.tiled import TiledExperts
from launch.problem.gpu import Gpu
from launch.problem.layer import LayerProblem
from launch.scheduling.schedule import Combine, DecodeSchedule, Schedule, TiledSchedule


class _LayerPlanner:
    def __init__(self, gpu: Gpu, problem: LayerProblem, schedule: Schedule) -> None:
        self.plan, self.gpu, self.problem, self.combine = Plan(), gpu, problem, schedule.combine
        self.x = readable_input(self.plan, problem.x, problem.weights.w13, problem.tokens)
        self.shared = readable_if_given(self.plan, problem.shared, problem.tokens)
        result = Result("out", problem.out, (problem.tokens, problem.shape.hidden), problem.x.dtype)
        self.finalizer = Finalizer(self.plan, gpu, result, problem.finalize, schedule.strategy)

    def add_decode(self, schedule: DecodeSchedule) -> None:
        choices = prepare.describe_choices(self.plan, self.problem)
        experts = DecodeExperts(self.plan, self.gpu, self.problem, schedule, choices)
        h = experts.add_gemm1(self.x)
        if self.combine.method is Combine.NONE:
            rows, row_of_slot = experts.add_gemm2(h)
            self.finalizer.add_from(
                from_sorted_rows(rows, row_of_slot, self.problem.shape.top_k, self.shared)
            )
        else:
            own_sum = self.finalizer.own_sum()
            experts.add_gemm2_and_sum(h, self.shared, own_sum.rows)
            self.finalizer.add_after_own_sum(own_sum)

    def add_tiled(self, schedule: TiledSchedule) -> None:
        w2, top_k = self.problem.weights.w2, self.problem.shape.top_k
        order, x = prepare.add_sort_and_quantize(self.plan, self.gpu, self.problem, schedule, self.x)
        experts = TiledExperts(self.plan, self.gpu, order, dtype_name(self.problem.x.dtype))
        h = experts.add_h(self.problem.weights, schedule, x)
        if self.combine.method is Combine.NONE:
            rows = scratch_rows(self.plan, "rows", order.rows, w2.columns)
            experts.add_gemm2(w2, schedule.gemm2, self.combine, h, rows)
            self.finalizer.add_from(from_sorted_rows(rows, order.row_of_slot, top_k, self.shared))
        else:
            own_sum = self.finalizer.own_sum()
            add_gemm2_and_sum(experts, w2, schedule.gemm2, self.combine, top_k, h, self.shared, own_sum.rows)
            self.finalizer.add_after_own_sum(own_sum)


def plan_layer(gpu: Gpu, problem: LayerProblem, schedule: Schedule) -> Plan:
    planner = _LayerPlanner(gpu, problem, schedule)
    if isinstance(schedule.experts, DecodeSchedule):
        planner.add_decode(schedule.experts)
    else:
        planner.add_tiled(schedule.experts)
    if problem.tokens == 0:  # only the empty results are needed
        planner.plan.launches.clear()
        planner.plan.group_sum = None
    return planner.plan
