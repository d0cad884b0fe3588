"""Joins the tiled GEMM2 to the launches that sum its rows. With slabs, the two take turns."""

from cute_kernels.specs.rows import ReduceSpec
from launch.planning.matmul import Slab, slabs_of
from launch.planning.rows import ConvertedRows, Rows, scratch_rows
from launch.planning.stages.finalize import add_reduce
from launch.planning.stages.tiled import TiledExperts
from launch.problem.weights import Matrix
from launch.scheduling.schedule import Combine, CombineSchedule, GemmSchedule


def add_gemm2_and_sum(
    experts: TiledExperts,
    w2: Matrix,
    gemm2: GemmSchedule,
    combine: CombineSchedule,
    top_k: int,
    h: Rows | ConvertedRows,
    shared: Rows | None,
    out: Rows,
) -> None:
    plan, order = experts.plan, experts.order
    tokens = order.rows // top_k
    if combine.method is Combine.REDUCE:
        spec = ReduceSpec(experts.dtype, top_k, shared is not None)
        rows = scratch_rows(plan, "rows", order.rows, combine.slab_columns).base
        for slab in slabs_of(w2.columns, combine.slab_columns):
            experts.add_gemm2(w2, gemm2, combine, h, Rows(rows, 2 * slab.columns), slab)
            add_reduce(plan, spec, tokens, slab, rows, order.row_of_slot, shared, out)
        return
    if combine.method is Combine.ATOMIC:  # it adds to `shared`, or to zeros
        spec = ReduceSpec(experts.dtype, 0, shared is not None)
        add_reduce(plan, spec, tokens, Slab(0, 0, w2.columns), 0, order.row_of_slot, shared, out)
    experts.add_gemm2(w2, gemm2, combine, h, out)
