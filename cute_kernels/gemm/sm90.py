"""The persistent, warp-specialised grouped GEMM for Hopper.

Warpgroup 0 loads: its first warp the weights, the others the tokens. The remaining one or two
warpgroups multiply with WGMMA and run the epilogue.
"""

import cutlass
from cutlass import Float32, Int32, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.experimental.cuda import TensorMap
from cutlass.utils.hopper_helpers import make_trivial_tiled_mma

from cute_kernels.gemm import loaders
from cute_kernels.gemm.context import Context
from cute_kernels.gemm.epilogue import FIRST_BARRIER, Epilogue, zero_skipped_rows
from cute_kernels.primitives import pipeline, tma
from cute_kernels.primitives.memory import DTYPES, shared_array
from cute_kernels.primitives.pipeline import Position
from cute_kernels.primitives.ptx import keep_parameters
from cute_kernels.primitives.warp import warp_index
from cute_kernels.specs.gemm import (
    MMA_CHANNELS,
    SLICE,
    SLICE_BYTES,
    TOKEN_STEP,
    WARPGROUP,
    GemmParams,
    GemmSpec,
)

_TURN_BARRIER = FIRST_BARRIER + 2  # and the next
_LOADER_REGISTERS, _MMA_REGISTERS = 56, 224


def _slice(spec: GemmSpec, address: Int32, rows: int) -> cute.Tensor:
    dtype = DTYPES[spec.dtype]
    swizzle = warpgroup.make_smem_layout_atom(warpgroup.SmemLayoutAtomKind.K_SW128, dtype).inner
    pointer = cute.recast_ptr(shared_array(address, dtype, align=1024), swizzle, dtype)
    return cute.make_tensor(pointer, cute.make_layout((rows, SLICE), stride=(SLICE, 1)))


def _issue_stage(c: Context, group: Int32, sums: cute.Tensor, width: int, at: Position, step: Int32) -> None:
    """Starts one stage's WGMMAs, on the part of `sums` that belongs to the first `width` tokens."""
    spec, dtype, major = c.spec, DTYPES[c.spec.dtype], OperandMajorMode.K
    mma = make_trivial_tiled_mma(dtype, dtype, major, major, Float32, (1, 1, 1), (MMA_CHANNELS, width))
    threads = mma.get_slice(0)
    fragment = cute.make_layout(mma.partition_shape_C((MMA_CHANNELS, width)))
    first_channel = group * (spec.mmas * MMA_CHANNELS) if spec.sharers > 1 else 0
    warpgroup.fence()
    for i in range(spec.slices):
        tokens = mma.make_fragment_B(threads.partition_B(_slice(spec, c.tokens_slice(at.stage, i), width)))
        for k in range(SLICE // 16):
            mma.set(warpgroup.Field.ACCUMULATE, step > 0 if i == k == 0 else True)
            for m in range(spec.mmas):
                address = c.weights_slice(at.stage, i) + (first_channel + m * MMA_CHANNELS) * SLICE_BYTES
                weights = mma.make_fragment_A(threads.partition_A(_slice(spec, address, MMA_CHANNELS)))
                part = cute.make_tensor(sums[None, m].iterator, fragment)
                cute.gemm(mma, part, weights[None, None, k], tokens[None, None, k], part)
    warpgroup.commit_group()


def _await_turn(group: Int32) -> None:
    cute.arch.barrier(barrier_id=_TURN_BARRIER + group, number_of_threads=2 * WARPGROUP)


def _pass_turn(group: Int32) -> None:
    cute.arch.barrier_arrive(barrier_id=_TURN_BARRIER + 1 - group, number_of_threads=2 * WARPGROUP)


@cute.jit
def _mainloop(c: Context, group: Int32, sums: cute.Tensor, width: int, at: Position) -> None:
    """One tile's product. A stage is freed while the next one's WGMMAs run."""
    previous = at
    for step in cutlass.range(c.steps, unroll=1):
        c.ring.wait_full(at)
        _issue_stage(c, group, sums, width, at, step)
        warpgroup.wait_group(1)
        if step > 0:
            c.ring.release(previous)
        previous = at
        at = c.ring.next(at)
    if cutlass.const_expr(c.spec.tile.schedule == "pingpong"):
        _pass_turn(group)
    warpgroup.wait_group(0)
    c.ring.release(previous)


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


@cute.jit
def _multiply(c: Context, group: Int32, thread: Int32) -> None:
    spec = c.spec
    pingpong = spec.tile.schedule == "pingpong"
    epilogue = Epilogue(c, group, thread)
    sums = cute.make_rmem_tensor((spec.tile.tokens // 2, spec.mmas), Float32)
    sums.fill(0.0)
    widths = range(TOKEN_STEP, spec.tile.tokens + 1, TOKEN_STEP)
    first, turns, at = c.block, 1, pipeline.start()
    if cutlass.const_expr(pingpong):
        first, turns, at = c.block + group * c.blocks, 2, c.ring.skip(at, group * c.steps)
        if group == 1:
            _pass_turn(group)
    for index in range(first, c.scheduler.total_work(), turns * c.blocks):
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
        c.ring.initialize(1 + (loaders.GATHER_THREADS if spec.gather else 1), 4 * spec.sharers)

    # The next launch may rely on this order: once it starts, the sort's results are final.
    if cutlass.const_expr(not spec.early_weights):
        cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()
    if warp == 0:
        c.scheduler.fill_table()
    cute.arch.sync_threads()

    if warp < 4:
        if cutlass.const_expr(spec.consumers > 1):
            cute.arch.setmaxregister_decrease(_LOADER_REGISTERS)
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
            cute.arch.setmaxregister_increase(_MMA_REGISTERS)
        cute.arch.griddepcontrol_wait()
        _multiply(c, (warp >> 2) - 1, thread & (WARPGROUP - 1))
