"""Decides a whole layer's schedule, that of padded batches, or that of a GEMM alone."""

from launch.problem.batches import BatchProblem
from launch.problem.gpu import Gpu
from launch.problem.layer import LayerProblem
from launch.problem.shape import LayerShape
from launch.problem.steps import GemmProblem
from launch.problem.tactic import GROUP, Tactic
from launch.scheduling import slabs
from launch.scheduling.decode import select_decode
from launch.scheduling.linear import select_linear
from launch.scheduling.schedule import BatchSchedule, Combine, CombineSchedule, Schedule, StepSchedule
from launch.scheduling.tiled import select_gemm1, select_gemm2, select_tiled


def _in_fixed_order(shape: LayerShape, tokens: int, has_shared: bool) -> CombineSchedule:
    if shape.slots == 1 and not has_shared:
        return CombineSchedule(Combine.SCATTER, shape.hidden)
    return CombineSchedule(Combine.REDUCE, slabs.stored_slab_columns(shape, tokens))


def _select_combine(gpu: Gpu, problem: LayerProblem, decodes: bool, strategy: str | None) -> CombineSchedule:
    shape, tokens = problem.shape, problem.tokens
    fixed = _in_fixed_order(shape, tokens, bool(problem.shared or problem.shared_apart))
    if problem.finalize and strategy != GROUP and fixed.slab_columns == shape.hidden:
        return CombineSchedule(Combine.NONE, shape.hidden)  # the allreduce kernel sums them
    if decodes:
        return CombineSchedule(Combine.IN_BLOCK, shape.hidden)
    may_be_atomic = not problem.constraints.deterministic and problem.finalize is None and shape.slots > 1
    if may_be_atomic and (columns := slabs.atomic_slab_columns(gpu, shape, tokens)):
        return CombineSchedule(Combine.ATOMIC, columns)
    return fixed


def select_layer(gpu: Gpu, problem: LayerProblem, tactic: Tactic, strategy: str | None = None) -> Schedule:
    decodes = tactic.decode and problem.shape.can_decode(problem.tokens)
    combine = _select_combine(gpu, problem, decodes, strategy)
    experts = (
        select_decode(gpu, problem, combine.method)
        if decodes
        else select_tiled(gpu, problem, tactic, combine)
    )
    return Schedule(experts, combine, strategy, select_linear(gpu, problem, decodes))


def select_batches(gpu: Gpu, problem: BatchProblem, tactic: Tactic) -> BatchSchedule:
    shape, w13, w2 = problem.shape, problem.weights.w13, problem.weights.w2
    combine = CombineSchedule(Combine.UNPACK, shape.hidden)
    expected_rows = problem.tokens * shape.top_k * shape.local_experts // shape.experts
    return BatchSchedule(
        presorts_input=w13.input_format is not None and not problem.x.is_quantized,
        gemm1=select_gemm1(gpu, shape, w13, tactic.gemm1, w2),
        gemm2=select_gemm2(gpu, shape, w2, tactic.gemm2, expected_rows, combine),
        combine=combine,
    )


def select_step(gpu: Gpu, problem: GemmProblem, tactic: Tactic) -> StepSchedule:
    shape, matrix = problem.shape, problem.matrix
    combine = CombineSchedule(Combine.NONE, matrix.columns)
    if problem.is_gemm1:
        return StepSchedule(select_gemm1(gpu, shape, matrix, tactic.gemm1), combine)
    if not problem.has_only_offsets:
        combine = _in_fixed_order(shape, problem.tokens, problem.shared is not None)
    return StepSchedule(select_gemm2(gpu, shape, matrix, tactic.gemm2, problem.rows, combine), combine)
