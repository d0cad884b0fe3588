"""The persistent, warp-specialised grouped GEMM.

Warpgroup 0 loads: its first warp the weights, the others the tokens. The next one or two, the
consumers, multiply and run the epilogue. With tcgen05, the first warp of a last one multiplies for them.
"""

import cutlass
from cutlass import Float32, Int32, cute
from cutlass.experimental.cuda import TensorMap

from cute_kernels.gemm import loaders
from cute_kernels.gemm.context import Context
from cute_kernels.gemm.epilogues.channelwise import ChannelwiseEpilogue
from cute_kernels.gemm.epilogues.rows import zero_skipped_rows
from cute_kernels.gemm.epilogues.tokenwise import TokenwiseEpilogue
from cute_kernels.gemm.mainloops import portable, tcgen05, wgmma
from cute_kernels.gemm.product import Work
from cute_kernels.primitives import pipeline, tma, tmem
from cute_kernels.primitives.pipeline import Position
from cute_kernels.primitives.ptx import keep_parameters
from cute_kernels.primitives.warp import pinned, warp_index
from cute_kernels.specs.gemm import ISSUER_REGISTERS, GemmParams, GemmSpec
from cute_kernels.specs.tile import MMA_ROWS, WARPGROUP

Epilogue = ChannelwiseEpilogue | TokenwiseEpilogue


def _mainloop(c: Context, group: Int32, sums: cute.Tensor, rows: Int32, at: Position, held: Position) -> None:
    """`at` is the tile's first stage, and `held` its first buffer in tensor memory."""
    if c.spec.in_tensor_memory:
        tcgen05.run(c, group, sums, rows, at, held)
    else:
        (wgmma if c.spec.tile.mainloop == "wgmma" else portable).run(c, group, sums, rows, at)


def _make_sums(spec: GemmSpec) -> cute.Tensor:
    dtype = Int32 if spec.operand_dtype == "int8" else Float32
    sums = cute.make_rmem_tensor((spec.mma_width // 2, spec.mmas), dtype)
    if spec.tile.mainloop == "wgmma":  # the others clear them for every tile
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
    c: Context, group: Int32, epilogue: Epilogue, sums: cute.Tensor, work: Work, at: Position, held: Position
) -> None:
    spec = c.spec
    if cutlass.const_expr(not spec.tokenwise):
        operands = epilogue.fetch(work)
        if cutlass.const_expr(spec.tile.schedule == "pingpong"):
            c.await_turn(group)
        _mainloop(c, group, sums, work.rows, at, held)
        epilogue.store(work, operands, sums)
    elif group * MMA_ROWS < work.rows:
        own = epilogue.fetch(work)
        _mainloop(c, group, sums, work.rows, at, held)
        epilogue.store(work, own, sums)
    else:
        _let_pass(c, at)


@cute.jit
def _multiply(c: Context, out: TensorMap, group: Int32, thread: Int32) -> None:
    spec, turns = c.spec, c.spec.consumers // c.spec.sharers
    if cutlass.const_expr(spec.first_registers):
        cute.arch.setmaxregister_increase(spec.mma_registers)
    cute.arch.griddepcontrol_wait()
    epilogue = _epilogue(c, out, group, thread)
    sums, at, slot, held = _make_sums(spec), pipeline.start(), pipeline.start(), pipeline.start()
    if cutlass.const_expr(turns > 1):
        at, slot = c.ring.skip(at, group * c.steps), c.queue.skip(slot, group)
        if group == 1:
            c.hand_over(group)
    work = c.queue.take(slot)
    while work.expert >= 0:
        _multiply_tile(c, group, epilogue, sums, work, at, held)
        if cutlass.const_expr(spec.in_tensor_memory):
            held = tcgen05.after_tile(c, held)
        at, slot = c.ring.skip(at, turns * c.steps), c.queue.skip(slot, turns)
        work = c.queue.take(slot)
    if cutlass.const_expr(spec.scatter and not spec.adds):
        zero_skipped_rows(c, warp_index() - 4, 4 * spec.consumers)
    if cutlass.const_expr(spec.stores_boxes):
        tma.wait_until_stored()


def _epilogue(c: Context, out: TensorMap, group: Int32, thread: Int32) -> Epilogue:
    if c.spec.tokenwise:
        return TokenwiseEpilogue(c, out, group, thread)
    return ChannelwiseEpilogue(c, group, thread)


@cute.jit
def _load(c: Context, weights: TensorMap, tokens: TensorMap, warp: Int32, thread: Int32) -> None:
    if cutlass.const_expr(c.spec.first_registers):
        cute.arch.setmaxregister_decrease(c.spec.loader_registers)
    if warp == 0:
        loaders.schedule_and_load_weights(c, weights)
    elif warp <= c.spec.token_warps:
        cute.arch.griddepcontrol_wait()
        loaders.load_tokens(c, tokens, pinned(thread - 32))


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
        c.ring.initialize(spec.stage_fillers, spec.stage_drainers)
        c.queue.initialize(1, spec.work_takers)
    if cutlass.const_expr(spec.in_tensor_memory):
        if warp == 4 * (1 + spec.consumers):
            tcgen05.Buffers(c).allocate()
    cute.arch.sync_threads()
    if cutlass.const_expr(spec.in_tensor_memory):
        tmem.fence("after")

    # The next launch may rely on this order: once it starts, the sort's results are final.
    if cutlass.const_expr(not spec.early_weights):
        cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()

    if warp < 4:
        _load(c, weights, tokens, warp, thread)
    elif cutlass.const_expr(not spec.in_tensor_memory):  # noqa: SIM114
        _multiply(c, out, (warp >> 2) - 1, thread & (WARPGROUP - 1))
    elif warp < 4 * (1 + spec.consumers):
        _multiply(c, out, (warp >> 2) - 1, thread & (WARPGROUP - 1))
    else:
        cute.arch.setmaxregister_decrease(ISSUER_REGISTERS)
        if warp & 3 == 0:
            tcgen05.issue(c)
