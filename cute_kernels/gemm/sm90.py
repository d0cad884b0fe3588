"""The persistent, warp-specialised grouped GEMM for Hopper.

Warpgroup 0 loads: its first warp the weights, the others the tokens. The remaining one or two
warpgroups multiply with WGMMA and run the epilogue.
"""

import cutlass
from cutlass import Float32, Int32, cute
from cutlass.experimental.cuda import TensorMap

from cute_kernels.gemm import loaders
from cute_kernels.gemm.context import Context
from cute_kernels.gemm.epilogue import FIRST_BARRIER, Epilogue, zero_skipped_rows
from cute_kernels.gemm.wgmma import mainloop_for
from cute_kernels.primitives import pipeline, tma
from cute_kernels.primitives.cluster import sync_cluster
from cute_kernels.primitives.pipeline import Position
from cute_kernels.primitives.ptx import keep_parameters
from cute_kernels.primitives.warp import warp_index
from cute_kernels.specs.gemm import TOKEN_STEP, WARPGROUP, GemmParams, GemmSpec

_TURN_BARRIER = FIRST_BARRIER + 2  # and the next


def _await_turn(group: Int32) -> None:
    cute.arch.barrier(barrier_id=_TURN_BARRIER + group, number_of_threads=2 * WARPGROUP)


def _pass_turn(group: Int32) -> None:
    cute.arch.barrier_arrive(barrier_id=_TURN_BARRIER + 1 - group, number_of_threads=2 * WARPGROUP)


def _mainloop(c: Context, group: Int32, sums: cute.Tensor, width: int, at: Position) -> None:
    def hand_over() -> None:
        if c.spec.tile.schedule == "pingpong":
            _pass_turn(group)

    mainloop_for(c.spec, width)(c, group, width, hand_over).run(sums, at)


@cute.jit
def _fitted_mainloop(
    c: Context, group: Int32, sums: cute.Tensor, widths: range, rows: Int32, at: Position
) -> None:
    """A WGMMA's width is part of its opcode: bisect to the narrowest mainloop that holds the rows."""
    half = len(widths) // 2
    if cutlass.const_expr(half == 0):
        _mainloop(c, group, sums, widths[0], at)
    elif rows <= widths[half - 1]:
        _fitted_mainloop(c, group, sums, widths[:half], rows, at)
    else:
        _fitted_mainloop(c, group, sums, widths[half:], rows, at)


def _zero_sums(spec: GemmSpec) -> cute.Tensor:
    dtype = Int32 if spec.quant and spec.quant.codes == "int8" else Float32
    sums = cute.make_rmem_tensor((spec.tile.tokens // 2, spec.mmas), dtype)
    sums.fill(dtype(0))
    return sums


@cute.jit
def _multiply(c: Context, group: Int32, thread: Int32) -> None:
    spec = c.spec
    pingpong = spec.tile.schedule == "pingpong"
    epilogue = Epilogue(c, group, thread)
    sums = _zero_sums(spec)
    widths = range(TOKEN_STEP, spec.tile.tokens + 1, TOKEN_STEP)
    first, turns, at = c.cluster, 1, pipeline.start()
    if cutlass.const_expr(pingpong):
        first, turns, at = c.cluster + group * c.clusters, 2, c.ring.skip(at, group * c.steps)
        if group == 1:
            _pass_turn(group)
    for index in range(first, c.scheduler.total_work(), turns * c.clusters):
        work = c.scheduler.locate(index)
        operands = epilogue.fetch(work)
        if cutlass.const_expr(pingpong):
            _await_turn(group)
        _fitted_mainloop(c, group, sums, widths, work.rows, at)
        epilogue.store(work, operands, sums)
        at = c.ring.skip(at, turns * c.steps)
    if cutlass.const_expr(spec.scatter):
        zero_skipped_rows(c, 4 * group + (thread >> 5), 4 * spec.consumers)


@cute.kernel
def grouped_gemm(
    spec: cutlass.Constexpr[GemmSpec],
    weights: cutlass.GridConstant[TensorMap],
    tokens: cutlass.GridConstant[TensorMap],
    p: GemmParams,
) -> None:
    keep_parameters(p, weights, tokens)
    c = Context(spec, p)
    thread, warp = cute.arch.thread_idx()[0], warp_index()
    if warp == 1:
        tma.prefetch_map(weights)
        if cutlass.const_expr(not spec.gather):
            tma.prefetch_map(tokens)
        c.ring.initialize(loaders.arrivals(spec), 4 * spec.sharers)
    if cutlass.const_expr(spec.tile.cluster > 1):
        sync_cluster()

    # The next launch may rely on this order: once it starts, the sort's results are final.
    if cutlass.const_expr(not spec.early_weights):
        cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()
    if warp == 0:
        c.scheduler.fill_table()
    cute.arch.sync_threads()

    if warp < 4:
        if cutlass.const_expr(spec.consumers > 1):
            cute.arch.setmaxregister_decrease(spec.loader_registers)
        if warp == 0:
            loaders.load_weights(c, weights)
        else:
            cute.arch.griddepcontrol_wait()
            if cutlass.const_expr(spec.gather):
                loaders.gather_tokens(c, thread - 32)
            elif warp == 1:
                loaders.load_sorted_tokens(c, tokens)
    else:
        if cutlass.const_expr(spec.consumers > 1):
            cute.arch.setmaxregister_increase(spec.mma_registers)
        cute.arch.griddepcontrol_wait()
        _multiply(c, (warp >> 2) - 1, thread & (WARPGROUP - 1))
