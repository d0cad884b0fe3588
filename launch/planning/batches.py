"""Plans the experts for padded batches. The padding is neither read nor written."""

from cute_kernels.specs.batches import BatchOrderParams, BatchOrderSpec, BatchScaleParams
from cute_kernels.specs.matmul import InputScaleParams
from cute_kernels.specs.routing import COUNTERS
from launch.arguments.operands import dtype_name
from launch.planning.matmul import Order
from launch.planning.plan import Launch, Plan, named
from launch.planning.rows import ConvertedRows, Rows, static_scale
from launch.planning.stages.quantize import quantization, scratch_input
from launch.planning.stages.tiled import TiledExperts
from launch.problem.batches import BatchProblem
from launch.problem.gpu import Gpu
from launch.scheduling.schedule import BatchSchedule


def _add_order(plan: Plan, problem: BatchProblem) -> tuple[Order, Rows | ConvertedRows]:
    """Returns the rows' order, and where launches can read x."""
    x, experts, rows = problem.x, problem.shape.local_experts, problem.rows
    order = Order(
        rows,
        offsets=plan.scratch("offsets", 4 * (experts + 1)),
        token_of_row=plan.scratch("token_of_row", 4 * rows),
        row_of_slot=plan.scratch("row_of_slot", 4 * rows),
        counters=plan.scratch("counters", 4 * COUNTERS),
    )
    scales, gathered = BatchScaleParams(), InputScaleParams(static_scale(plan, problem.weights.w13))
    if x.scales:
        blocks = x.scales.shape[2]
        gathered = InputScaleParams(plan.scratch("scales of x", 4 * rows * blocks), blocks, 1)
        expert_stride, row_stride, block_stride = x.scales.strides
        scales = BatchScaleParams(
            blocks, named(x.scales.name), expert_stride, row_stride, block_stride, gathered.base
        )
    results = order.offsets, order.token_of_row, order.row_of_slot, order.counters
    params = BatchOrderParams(named(problem.counts.name), experts, problem.capacity, *results, scales)
    plan.add(Launch(BatchOrderSpec(), experts, params))
    source = Rows(named(x.data.name), problem.shape.hidden * x.data.dtype.itemsize)
    return order, ConvertedRows(*source, gathered) if x.is_quantized else source


def plan_batches(gpu: Gpu, problem: BatchProblem, schedule: BatchSchedule) -> Plan:
    plan, weights, dtype = Plan(), problem.weights, dtype_name(problem.x.dtype)
    if problem.rows == 0:
        return plan
    order, x = _add_order(plan, problem)
    if schedule.presorts_input:
        assert isinstance(x, Rows)
        codes = scratch_input(plan, weights.w13, order.rows)
        work = quantization(
            gpu, weights.w13, dtype, x, codes, order.rows, copies=1, row_of_slot=order.row_of_slot
        )
        plan.add(work.for_sparse_rows().launch())
        x = codes
    experts = TiledExperts(plan, gpu, order, dtype)
    h = experts.add_h(weights, schedule, x)
    out = Rows(named(problem.out.name), 2 * weights.hidden)
    experts.add_gemm2(weights.w2, schedule.gemm2, schedule.combine, h, out)
    return plan
