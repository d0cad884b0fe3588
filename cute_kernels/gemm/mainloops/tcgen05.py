"""One tile's product on Blackwell's tensor cores.

One warp issues the MMAs, into a ring of buffers in tensor memory. The consumers fetch a full buffer into
registers and free it at once, so the next is multiplied while they run the epilogue. A buffer holds a whole
tile's product or, with block scales, one slice's, which the consumers scale and add up.
"""

import cutlass
from cutlass import Boolean, Int32, cute

from cute_kernels.gemm import scales
from cute_kernels.gemm.context import Context
from cute_kernels.primitives import pipeline, tma, tmem
from cute_kernels.primitives.memory import shared_array
from cute_kernels.primitives.mma import MMA_BYTES
from cute_kernels.primitives.pipeline import Position, Ring, arrive
from cute_kernels.primitives.scalar import multiply_add
from cute_kernels.primitives.warp import warp_index
from cute_kernels.specs import tcgen05
from cute_kernels.specs.base import round_up
from cute_kernels.specs.gemm import SLICE_BYTES
from cute_kernels.specs.tile import TOKEN_STEP


class Buffers(Ring):
    """The issuer's commit fills one, and each consumer warp frees it."""

    def __init__(self, c: Context) -> None:
        spec = self.spec = c.spec
        super().__init__(c.shared + spec.layout.tensor_memory, spec.buffers)
        self.answer = c.shared + spec.layout.tensor_memory + 2 * 8 * spec.buffers

    def allocate(self) -> None:
        """By the issuer, ahead of the block's barrier."""
        self.initialize(1, 4 * self.spec.sharers)
        tmem.allocate(self.answer, self.spec.allocated_columns)
        tmem.fence("before")

    def base(self) -> Int32:
        return cute.arch.make_warp_uniform(shared_array(self.answer, Int32)[0])

    def column(self, held: Position, group: Int32 | int) -> Int32:
        return held.stage * self.spec.buffer_columns + group * self.spec.tile.tokens

    def acquire(self, held: Position) -> None:
        self.wait_empty(held)
        tmem.fence("after")


def _issue_slice(
    c: Context,
    base: Int32,
    held: Position,
    stage: Int32,
    index: int,
    instruction: Int32,
    adds: Boolean | bool,
) -> None:
    for group in range(c.spec.sharers):
        sums, weights = base + Buffers(c).column(held, group), c.weights_slice(stage, index)
        for k in range(0, SLICE_BYTES, MMA_BYTES):
            a = tcgen05.operand(weights, group * tcgen05.ROWS * SLICE_BYTES + k)
            b = tcgen05.operand(c.tokens_slice(stage, index), k)
            tmem.multiply(c.spec.operand_dtype, sums, a, b, instruction, True if k else adds)


def _await_stage(c: Context, at: Position) -> None:
    c.ring.wait_full(at)
    if c.spec.gather:
        tma.publish_shared()
    tmem.fence("after")


@cute.jit
def _issue_tile(c: Context, base: Int32, instruction: Int32, at: Position, held: Position) -> None:
    """The MMAs free the stages."""
    buffers = Buffers(c)
    buffers.acquire(held)
    for step in cutlass.range(c.steps, unroll=1):
        _await_stage(c, at)
        for index in cutlass.range_constexpr(c.spec.slices):
            _issue_slice(c, base, held, at.stage, index, instruction, step + index > 0)
        tmem.commit(c.ring.empty(at))
        at = c.ring.next(at)
    tmem.commit(buffers.full(held))


@cute.jit
def _issue_by_slices(c: Context, base: Int32, instruction: Int32, at: Position, held: Position) -> None:
    """The consumers free the stages, once they have both the products and the scales."""
    buffers = Buffers(c)
    for _ in cutlass.range(c.steps, unroll=1):
        _await_stage(c, at)
        for index in cutlass.range_constexpr(c.spec.slices):
            buffers.acquire(held)
            _issue_slice(c, base, held, at.stage, index, instruction, False)
            tmem.commit(buffers.full(held))
            held = buffers.next(held)
        at = c.ring.next(at)


def after_tile(c: Context, held: Position) -> Position:
    return Buffers(c).skip(held, c.steps * c.spec.slices if c.spec.block_scaled else 1)


@cute.jit
def issue(c: Context) -> None:
    """All that the issuing warp does."""
    buffers = Buffers(c)
    issue_tile = _issue_by_slices if cutlass.const_expr(c.spec.block_scaled) else _issue_tile
    base, at, slot, held = buffers.base(), pipeline.start(), pipeline.start(), pipeline.start()
    work = c.queue.take(slot)
    while work.expert >= 0:
        instruction = tcgen05.instruction(c.spec.operand_dtype, round_up(work.rows, TOKEN_STEP))
        issue_tile(c, base, instruction, at, held)
        at, slot, held = c.ring.skip(at, c.steps), c.queue.next(slot), after_tile(c, held)
        work = c.queue.take(slot)
    for _ in cutlass.range_constexpr(buffers.stages):  # until nothing is left to fetch
        buffers.acquire(held)
        held = buffers.next(held)
    tmem.free(base, c.spec.allocated_columns)


def _fetch_tokens(
    c: Context, group: Int32, sums: cute.Tensor, first: Int32, tokens: range, stage: Int32, index: int
) -> None:
    mmas, warp = range(c.spec.mmas), warp_index() & 3
    addresses = [first + tcgen05.place(16 * c.strip(warp, mma), tokens.start) for mma in mmas]
    scaled = c.spec.block_scaled
    factors = scales.channelwise_factors(c, stage, index, group, mmas, tokens) if scaled else []
    for mma, values in enumerate(tmem.load(addresses, len(tokens), sums.element_type)):
        for i, value in enumerate(values):
            at = tokens.start // 2 + i, mma
            sums[at] = multiply_add(value, factors[mma][i], sums[at]) if scaled else value


@cute.jit
def _fetch(
    c: Context, group: Int32, sums: cute.Tensor, rows: Int32, held: Position, stage: Int32, index: int
) -> None:
    """Columns past the MMAs' N hold stale values. They are never stored."""
    buffers, tokens = Buffers(c), range(c.spec.tile.tokens)
    first = buffers.base() + buffers.column(held, group)
    step = TOKEN_STEP * (2 if len(tokens) <= 128 else 1)  # as many as there are registers for
    buffers.wait_full(held)
    tmem.fence("after")
    for start in cutlass.range_constexpr(0, len(tokens), step):
        if start < rows:
            _fetch_tokens(c, group, sums, first, tokens[start : start + step], stage, index)
    tmem.fence("before")
    arrive(buffers.empty(held))


@cute.jit
def run(c: Context, group: Int32, sums: cute.Tensor, rows: Int32, at: Position, held: Position) -> None:
    sums.fill(sums.element_type(0))
    if cutlass.const_expr(not c.spec.block_scaled):
        _fetch(c, group, sums, rows, held, at.stage, 0)
    else:
        for _ in cutlass.range(c.steps, unroll=1):
            c.ring.wait_full(at)
            for index in cutlass.range_constexpr(c.spec.slices):
                _fetch(c, group, sums, rows, held, at.stage, index)
                held = Buffers(c).next(held)
            arrive(c.ring.empty(at))
            at = c.ring.next(at)
