"""The persistent, warp-specialised grouped GEMM for Hopper.

Warpgroup 0 loads: its first warp the weights, the others the tokens. The remaining one or two
warpgroups multiply with WGMMA and run the epilogue.
"""

import cutlass
from cutlass import Float32, Int32, cute
from cutlass.experimental.cuda import TensorMap

from cute_kernels.gemm import loaders
from cute_kernels.gemm.context import Context
from cute_kernels.gemm.epilogues.channelwise import ChannelwiseEpilogue
from cute_kernels.gemm.epilogues.rows import zero_skipped_rows
from cute_kernels.gemm.epilogues.tokenwise import TokenwiseEpilogue
from cute_kernels.gemm.product import Work
from cute_kernels.gemm.wgmma import Accumulating, Promoting
from cute_kernels.primitives import pipeline, tma
from cute_kernels.primitives.pipeline import Position
from cute_kernels.primitives.ptx import keep_parameters
from cute_kernels.primitives.warp import pinned, warp_index
from cute_kernels.specs.gemm import MMA_ROWS, TOKEN_STEP, WARPGROUP, GemmParams, GemmSpec

Epilogue = ChannelwiseEpilogue | TokenwiseEpilogue


def _mainloop(c: Context, group: Int32, sums: cute.Tensor, width: int, at: Position) -> None:
    def hand_over() -> None:
        if c.spec.tile.schedule == "pingpong":
            c.pass_turn(group)

    (Promoting if c.spec.promotes else Accumulating)(c, group, width, hand_over).run(sums, at)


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
    sums = cute.make_rmem_tensor((spec.mma_width // 2, spec.mmas), dtype)
    sums.fill(dtype(0))
    return sums


@cute.jit
def _let_pass(c: Context, at: Position) -> None:
    for _ in cutlass.range(c.steps, unroll=1):
        c.ring.wait_full(at)
        c.ring.release(at)
        at = c.ring.next(at)


@cute.jit
def _multiply_tile(
    c: Context, group: Int32, epilogue: Epilogue, sums: cute.Tensor, work: Work, at: Position
) -> None:
    spec = c.spec
    if cutlass.const_expr(not spec.tokenwise):
        operands = epilogue.fetch(work)
        if cutlass.const_expr(spec.tile.schedule == "pingpong"):
            c.await_turn(group)
        _fitted_mainloop(c, group, sums, range(TOKEN_STEP, spec.tile.tokens + 1, TOKEN_STEP), work.rows, at)
        epilogue.store(work, operands, sums)
    elif group * MMA_ROWS < work.rows:
        own = epilogue.fetch(work)
        _mainloop(c, group, sums, spec.mma_width, at)
        epilogue.store(work, own, sums)
    else:
        _let_pass(c, at)


@cute.jit
def _multiply(c: Context, out: TensorMap, group: Int32, thread: Int32) -> None:
    spec, turns = c.spec, c.spec.consumers // c.spec.sharers
    epilogue = _epilogue(c, out, group, thread)
    sums, at, slot = _zero_sums(spec), pipeline.start(), pipeline.start()
    if cutlass.const_expr(turns > 1):
        at, slot = c.ring.skip(at, group * c.steps), c.queue.skip(slot, group)
        if group == 1:
            c.pass_turn(group)
    work = c.queue.take(slot)
    while work.expert >= 0:
        _multiply_tile(c, group, epilogue, sums, work, at)
        at, slot = c.ring.skip(at, turns * c.steps), c.queue.skip(slot, turns)
        work = c.queue.take(slot)
    if cutlass.const_expr(spec.scatter and not spec.adds):
        zero_skipped_rows(c, 4 * group + (thread >> 5), 4 * spec.consumers)
    if cutlass.const_expr(spec.stores_boxes):
        tma.wait_until_stored()


def _epilogue(c: Context, out: TensorMap, group: Int32, thread: Int32) -> Epilogue:
    if c.spec.tokenwise:
        return TokenwiseEpilogue(c, out, group, thread)
    return ChannelwiseEpilogue(c, group, thread)


@cute.kernel
def grouped_gemm(
    spec: cutlass.Constexpr[GemmSpec],
    weights: cutlass.GridConstant[TensorMap],
    tokens: cutlass.GridConstant[TensorMap],
    out: cutlass.GridConstant[TensorMap],
    p: GemmParams,
) -> None:
    keep_parameters(p, weights, tokens, out)
    c = Context(spec, p)
    thread, warp = cute.arch.thread_idx()[0], warp_index()
    if warp == 1:
        tma.prefetch_map(weights)
        if cutlass.const_expr(not spec.gather):
            tma.prefetch_map(tokens)
        c.ring.initialize(loaders.arrivals(spec), 4 * spec.sharers)
        c.queue.initialize(1, loaders.token_warps(spec) + 4 * spec.sharers)
    cute.arch.sync_threads()

    # The next launch may rely on this order: once it starts, the sort's results are final.
    if cutlass.const_expr(not spec.early_weights):
        cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()

    if warp < 4:
        if cutlass.const_expr(spec.consumers > 1):
            cute.arch.setmaxregister_decrease(spec.loader_registers)
        if warp == 0:
            loaders.schedule_and_load_weights(c, weights)
        elif warp <= loaders.token_warps(spec):
            cute.arch.griddepcontrol_wait()
            loaders.load_tokens(c, tokens, pinned(thread - 32))
    else:
        if cutlass.const_expr(spec.consumers > 1):
            cute.arch.setmaxregister_increase(spec.mma_registers)
        cute.arch.griddepcontrol_wait()
        _multiply(c, out, (warp >> 2) - 1, thread & (WARPGROUP - 1))
