"""The persistent, warp-specialised grouped GEMM.

Warpgroup 0 is the producer: its first warp loads the weights, and the others the tokens. The next one or
two, the consumers, multiply and run the epilogue. With tcgen05, one warp of a last one multiplies for them.
"""

from typing import Any

import cutlass
from cutlass import Float32, Int32, cute
from cutlass.experimental.cuda import TensorMap

from cute_kernels.gemm import handover, loaders
from cute_kernels.gemm.context import Context
from cute_kernels.gemm.epilogues.channelwise import ChannelwiseEpilogue
from cute_kernels.gemm.epilogues.logits import LogitsEpilogue
from cute_kernels.gemm.epilogues.rows import zero_skipped_rows
from cute_kernels.gemm.epilogues.tokenwise import TokenwiseEpilogue
from cute_kernels.gemm.mainloops import portable, tcgen05, wgmma
from cute_kernels.matmul.context import WorkTile
from cute_kernels.primitives import tma, tmem
from cute_kernels.primitives.pipeline import PipelineState, initial_state
from cute_kernels.primitives.ptx import keep_parameters
from cute_kernels.primitives.warp import keep_in_register, warp_index
from cute_kernels.specs.base import WARP, WARPGROUP
from cute_kernels.specs.gemm.spec import GemmParams, GemmSpec
from cute_kernels.specs.tile import MMA_ROWS

Epilogue = ChannelwiseEpilogue | TokenwiseEpilogue | LogitsEpilogue
_WARPS = WARPGROUP // WARP  # in a warpgroup


def _mainloop(
    ctx: Context,
    warpgroup: Int32,
    acc: cute.Tensor,
    rows: Int32,
    state: PipelineState,
    tmem_state: PipelineState,
) -> None:
    """Fills `acc`. `state` is the tile's first stage, and `tmem_state` its first buffer in tensor memory."""
    if ctx.spec.mainloop.in_tensor_memory:
        tcgen05.run(ctx, warpgroup, acc, rows, state, tmem_state)
    else:
        {"wgmma": wgmma, "mma": portable}[ctx.spec.tile.mainloop].run(ctx, warpgroup, acc, rows, state)


def _make_acc(ctx: Context) -> cute.Tensor:
    spec, dtype = ctx.spec, Float32 if ctx.spec.promotes else ctx.product_dtype
    acc = cute.make_rmem_tensor((spec.mma_widths[-1] // 2, spec.mmas), dtype)
    if spec.tile.mainloop == "wgmma":  # the others clear them for every tile
        acc.fill(dtype(0))
    return acc


def _make_epilogue(ctx: Context, out: TensorMap, warpgroup: Int32, thread: Int32) -> Epilogue:
    if ctx.spec.logits:
        return LogitsEpilogue(ctx, warpgroup, thread)
    if ctx.spec.orientation.tokens_are_m:
        return TokenwiseEpilogue(ctx, out, warpgroup, thread)
    return ChannelwiseEpilogue(ctx, warpgroup, thread)


@cute.jit
def _skip_tile(ctx: Context, state: PipelineState) -> None:
    """Releases a tile's stages unread, for a warpgroup that has none of its tokens."""
    for _ in cutlass.range(ctx.steps, unroll=1):
        ctx.pipeline.consumer_wait(state)
        ctx.pipeline.consumer_release(state)
        state = ctx.pipeline.next(state)


@cute.jit
def _run_tile(
    ctx: Context,
    warpgroup: Int32,
    epilogue: Any,  # an `Epilogue`, which takes back what it has fetched
    acc: cute.Tensor,
    work: WorkTile,
    state: PipelineState,
    tmem_state: PipelineState,
) -> None:
    if cutlass.const_expr(not ctx.spec.orientation.tokens_are_m):
        operands = epilogue.fetch(work)
        if cutlass.const_expr(ctx.spec.tile.schedule == "pingpong"):
            ctx.acquire_tensor_cores(warpgroup)
        _mainloop(ctx, warpgroup, acc, work.rows, state, tmem_state)
        epilogue.store(work, operands, acc)
    elif warpgroup * MMA_ROWS < work.rows:
        own = epilogue.fetch(work)
        _mainloop(ctx, warpgroup, acc, work.rows, state, tmem_state)
        epilogue.store(work, own, acc)
    else:
        _skip_tile(ctx, state)


@cute.jit
def _consume(ctx: Context, out: TensorMap, warpgroup: Int32, thread: Int32) -> None:
    spec = ctx.spec
    stride = spec.warps.consumers // spec.tile.warpgroups_per_tile  # in tiles: 2 if they take turns
    if cutlass.const_expr(spec.warps.registers is not None):
        cute.arch.setmaxregister_increase(spec.warps.registers.consumer)  # type: ignore[union-attr]
    handover.begin_consuming(ctx)
    epilogue = _make_epilogue(ctx, out, warpgroup, thread)
    acc = _make_acc(ctx)
    state, queue_state, tmem_state = initial_state(), initial_state(), initial_state()
    if cutlass.const_expr(stride > 1):
        state = ctx.pipeline.advance(state, warpgroup * ctx.steps)
        queue_state = ctx.queue.advance(queue_state, warpgroup)
        if warpgroup == 1:
            ctx.release_tensor_cores(warpgroup)
    work = ctx.queue.pop(queue_state)
    handover.report(ctx, Int32(0), work)
    while work.expert >= 0:
        _run_tile(ctx, warpgroup, epilogue, acc, work, state, tmem_state)
        if cutlass.const_expr(spec.mainloop.in_tensor_memory):
            tmem_state = tcgen05.after_tile(ctx, tmem_state)
        state = ctx.pipeline.advance(state, stride * ctx.steps)
        queue_state = ctx.queue.advance(queue_state, stride)
        finished_expert = work.expert
        work = ctx.queue.pop(queue_state)
        handover.report(ctx, finished_expert, work)
    if cutlass.const_expr(spec.scatter and not spec.atomic and not spec.keeps_skipped_rows):
        zero_skipped_rows(ctx, warp_index() - _WARPS, _WARPS * spec.warps.consumers)
    if cutlass.const_expr(spec.tma_store):
        tma.wait_until_stored()


@cute.jit
def _produce(
    ctx: Context, weights: loaders.WeightMaps, tokens: TensorMap, warp: Int32, thread: Int32
) -> None:
    if cutlass.const_expr(ctx.spec.warps.registers is not None):
        cute.arch.setmaxregister_decrease(ctx.spec.warps.registers.producer)  # type: ignore[union-attr]
    if warp == 0:
        loaders.schedule_and_load_weights(ctx, weights)
    elif warp <= ctx.spec.warps.token_warps:
        if cutlass.const_expr(not ctx.spec.early_weights):  # GEMM2's loader waits tile by tile
            cute.arch.griddepcontrol_wait()
        loaders.load_tokens(ctx, tokens, keep_in_register(thread - WARP))


@cute.kernel
def grouped_gemm(
    spec: cutlass.Constexpr[GemmSpec],
    weights: cutlass.GridConstant[TensorMap],
    tokens: cutlass.GridConstant[TensorMap],
    out: cutlass.GridConstant[TensorMap],
    shared_weights: cutlass.GridConstant[TensorMap],
    params: GemmParams,
) -> None:
    keep_parameters(params, weights, tokens, out, shared_weights)
    ctx = Context(spec, params)
    thread, warp = cute.arch.thread_idx()[0], warp_index()
    issuer_warp = _WARPS * (1 + spec.warps.consumers)
    if warp == 1:
        tma.prefetch_map(weights)
        if cutlass.const_expr(not spec.gather):
            tma.prefetch_map(tokens)
        ctx.pipeline.initialize(spec.warps.producer_arrivals, spec.warps.consumer_arrivals)
        ctx.queue.initialize(1, spec.warps.queue_arrivals)
    if cutlass.const_expr(spec.mainloop.in_tensor_memory):
        if warp == issuer_warp:
            tcgen05.AccumulatorPipeline(ctx).allocate()
    cute.arch.sync_threads()
    if cutlass.const_expr(spec.mainloop.in_tensor_memory):
        tmem.fence("after")

    if cutlass.const_expr(not spec.early_weights):
        cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()

    if warp < _WARPS:
        _produce(ctx, (weights, shared_weights), tokens, warp, thread)
    elif cutlass.const_expr(not spec.mainloop.in_tensor_memory):  # noqa: SIM114
        _consume(ctx, out, (warp >> 2) - 1, thread & (WARPGROUP - 1))
    elif warp < issuer_warp:
        _consume(ctx, out, (warp >> 2) - 1, thread & (WARPGROUP - 1))
    else:
        cute.arch.setmaxregister_decrease(spec.warps.registers.issuer)
        if warp & 3 == 0:
            tcgen05.issue(ctx)
