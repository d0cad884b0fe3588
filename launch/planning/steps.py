"""Plans the calls that are one step of a layer."""

from launch.arguments.operands import dtype_name
from launch.planning.combine import add_gemm2_and_sum
from launch.planning.matmul import Order
from launch.planning.plan import Plan, address_of
from launch.planning.rows import Rows, readable, readable_if_given, readable_input, writable
from launch.planning.stages import prepare
from launch.planning.stages.allreduce import Result, from_slots, from_tensor
from launch.planning.stages.finalize import Finalizer
from launch.planning.stages.quantize import quantization, scratch_input
from launch.planning.stages.tiled import TiledExperts
from launch.problem.allreduce import AllreduceProblem
from launch.problem.gpu import Gpu
from launch.problem.routing import route_outputs, sort_outputs
from launch.problem.steps import GemmProblem, RouteProblem, SortProblem
from launch.scheduling.schedule import SortSchedule, StepSchedule


def plan_route(problem: RouteProblem) -> Plan:
    plan = Plan()
    ids, weights = plan.outputs(route_outputs(problem.tokens, problem.routing.top_k)).values()
    prepare.add_route(
        plan, problem.routing, prepare.route_params(problem.routing, problem.tokens, ids, weights)
    )
    return plan


def plan_sort(problem: SortProblem, schedule: SortSchedule) -> Plan:
    plan, top_k = Plan(), problem.routing.top_k
    results = plan.outputs(sort_outputs(problem.weights.w2.experts, problem.tokens, top_k))
    prepare.add_sort(
        plan,
        prepare.given_choices(problem, problem.routing),
        schedule,
        Order(problem.tokens * top_k, **results),
    )
    return plan


def _tiled_experts(plan: Plan, gpu: Gpu, problem: GemmProblem) -> TiledExperts:
    order = Order(problem.rows, *map(address_of, problem.order))  # type: ignore[arg-type]
    return TiledExperts(plan, gpu, order, dtype_name(problem.input.dtype))


def plan_gemm1(gpu: Gpu, problem: GemmProblem, schedule: StepSchedule) -> Plan:
    plan, w13, tokens = Plan(), problem.matrix, problem.tokens
    experts = _tiled_experts(plan, gpu, problem)
    x = readable_input(plan, problem.input, w13, tokens)
    if w13.input_format and isinstance(x, Rows):
        codes = scratch_input(plan, w13, tokens, gathered=True)
        plan.add(quantization(gpu, w13, experts.dtype, x, codes, tokens).launch())
        x = codes
    h = writable(plan, "out", problem.out, (problem.rows, w13.columns), problem.input.dtype, whole=False)
    experts.add_gemm1(w13, schedule.gemm, x, h.rows, gather=not problem.has_only_offsets)
    h.finish(plan)
    return plan


def plan_gemm2(gpu: Gpu, problem: GemmProblem, schedule: StepSchedule) -> Plan:
    plan, w2, tokens = Plan(), problem.matrix, problem.tokens
    experts = _tiled_experts(plan, gpu, problem)
    h = experts.quantized_h(w2, readable_input(plan, problem.input, w2, problem.rows))
    shared = readable_if_given(plan, problem.shared, tokens)
    out = writable(
        plan,
        "out",
        problem.out,
        (tokens, w2.columns),
        problem.input.dtype,
        whole=not problem.has_only_offsets,
    )
    add_gemm2_and_sum(experts, w2, *schedule, problem.shape.top_k, h, shared, out.rows)
    out.finish(plan)
    return plan


def plan_allreduce(gpu: Gpu, problem: AllreduceProblem, strategy: str | None) -> Plan:
    plan, rows = Plan(), problem.rows
    if problem.slots:
        contribution = from_slots(plan, rows, problem.slots, problem.tokens)
    else:
        contribution = from_tensor(readable(plan, rows, problem.tokens))
    result = Result("out", problem.out, (problem.tokens, problem.hidden), rows.dtype)
    Finalizer(plan, gpu, result, problem.finalize, strategy).add_from(contribution)
    return plan
