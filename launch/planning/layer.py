"""Plans a whole layer, as three stages: prepare, the experts, and finalize."""

from typing import NamedTuple

from launch.arguments.operands import dtype_name
from launch.planning.combine import add_gemm2_and_sum
from launch.planning.plan import Plan
from launch.planning.rows import ConvertedRows, Rows, readable_if_given, readable_input, scratch_rows
from launch.planning.stages import prepare
from launch.planning.stages.allreduce import Contribution, Result, from_sorted_rows
from launch.planning.stages.decode import DecodeExperts
from launch.planning.stages.finalize import Finalizer
from launch.planning.stages.linear import Products, add_linear
from launch.planning.stages.tiled import TiledExperts
from launch.problem.gpu import Gpu
from launch.problem.layer import LayerProblem
from launch.scheduling.schedule import Combine, DecodeSchedule, Schedule, TiledSchedule


class _ExpertsPlanner(NamedTuple):
    """Adds the launches that take x, by some choices, to each token's weighted rows."""

    plan: Plan
    gpu: Gpu
    problem: LayerProblem
    schedule: Schedule
    choices: prepare.ChoiceSource
    x: Rows | ConvertedRows
    shared: Rows | None  # which is added to their sum

    def add_with_sum(self, out: Rows) -> None:
        schedule, problem = self.schedule.experts, self.problem
        if isinstance(schedule, DecodeSchedule):
            decode = DecodeExperts(self.plan, self.gpu, problem, schedule, self.choices)
            decode.add_gemm2_and_sum(decode.add_gemm1(self.x), self.shared, out)
            return
        tiled, h = self._add_tiled_h(schedule)
        add_gemm2_and_sum(
            tiled,
            problem.weights.w2,
            schedule.gemm2,
            self.schedule.combine,
            problem.shape.slots,
            h,
            self.shared,
            out,
        )

    def add_without_sum(self) -> Contribution:
        """Returns the rows, for the allreduce kernel to sum."""
        schedule, problem, w2 = self.schedule.experts, self.problem, self.problem.weights.w2
        if isinstance(schedule, DecodeSchedule):
            decode = DecodeExperts(self.plan, self.gpu, problem, schedule, self.choices)
            return from_sorted_rows(
                *decode.add_gemm2(decode.add_gemm1(self.x)), problem.shape.slots, self.shared
            )
        tiled, h = self._add_tiled_h(schedule)
        rows = scratch_rows(self.plan, "rows", problem.rows, w2.columns)
        tiled.add_gemm2(w2, schedule.gemm2, self.schedule.combine, h, rows)
        return from_sorted_rows(rows, tiled.order.row_of_slot, problem.shape.slots, self.shared)

    def _add_tiled_h(self, schedule: TiledSchedule) -> tuple[TiledExperts, Rows | ConvertedRows]:
        order, x = prepare.add_sort_and_quantize(
            self.plan, self.gpu, self.problem, schedule, self.choices, self.x
        )
        dtype = dtype_name(self.problem.x.dtype)
        tiled = TiledExperts(self.plan, self.gpu, order, dtype, schedule.early_experts)
        return tiled, tiled.add_h(self.problem.weights, schedule, x)


def _after_shared_layer(routed: _ExpertsPlanner) -> _ExpertsPlanner:
    """Adds the launches of a shared expert that has its own. Their result is the routed experts' `shared`."""
    problem, schedule = routed.problem.shared_layer, routed.schedule.shared_layer
    if problem is None or schedule is None:
        return routed
    out = scratch_rows(routed.plan, "shared expert's output", problem.tokens, problem.shape.hidden)
    choices = prepare.only_shared_choices(routed.choices)
    routed._replace(problem=problem, schedule=schedule, choices=choices).add_with_sum(out)
    return routed._replace(shared=out)


def plan_layer(gpu: Gpu, problem: LayerProblem, schedule: Schedule) -> Plan:
    plan = Plan()
    x = readable_input(plan, problem.x, problem.weights.w13, problem.tokens)
    shared = readable_if_given(plan, problem.shared, problem.tokens)
    products = add_linear(plan, gpu, problem, schedule.linear, x) if isinstance(x, Rows) else Products()
    choices = prepare.describe_choices(plan, problem, products, schedule.experts.routes)
    experts = _after_shared_layer(_ExpertsPlanner(plan, gpu, problem, schedule, choices, x, shared))

    result = Result("out", problem.out, (problem.tokens, problem.shape.hidden), problem.x.dtype)
    finalizer = Finalizer(plan, gpu, result, problem.finalize, schedule.strategy)
    if schedule.combine.method is Combine.NONE:
        finalizer.add_from(experts.add_without_sum())
    else:
        own_sum = finalizer.own_sum()
        experts.add_with_sum(own_sum.rows)
        finalizer.add_after_own_sum(own_sum)
    if problem.tokens == 0:  # only the empty results are needed
        plan.launches.clear()
        plan.group_sum = None
    return plan
