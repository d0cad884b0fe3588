"""From one warpgroup's sums to rows of the output.

For each 64 channels, a thread holds two channels, 8 apart, of two adjacent tokens in every eight:
`sums[4 * octet + 2 * half + token, mma]`. The output wants tokens as rows, so a few tokens at a
time are transposed into shared memory and leave it in 16-byte vectors.
"""

from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32, Int64, cute

from cute_kernels.gemm.context import Context
from cute_kernels.gemm.scheduler import Work
from cute_kernels.numerics.activations import activate
from cute_kernels.primitives import memory
from cute_kernels.primitives.invariant import Invariant
from cute_kernels.primitives.memory import global_array, shared_array
from cute_kernels.primitives.scalar import divide, pack
from cute_kernels.specs.base import VECTOR
from cute_kernels.specs.gemm import STAGING_BYTES, TOKEN_STEP, WARPGROUP

FIRST_BARRIER = 1  # and the next: one named barrier for each warpgroup


class Operands(NamedTuple):
    """A thread's share of what the epilogue reads from global memory."""

    weights: list[Float32]
    targets: list[Int32]
    biases: list[Float32]  # by 2 * mma + half


class Epilogue(Invariant):
    def __init__(self, c: Context, group: Int32, thread: Int32) -> None:
        spec = self.spec = c.spec
        self.p, self.group, self.thread = c.p, group, thread
        self.columns = spec.tile_columns // spec.sharers
        self.column_offset = group * self.columns if spec.sharers > 1 else 0
        self.chunk_tokens = STAGING_BYTES // (2 * self.columns)
        self.staging = c.shared + spec.layout.staging + group * (2 * STAGING_BYTES)
        self.weights = c.shared + spec.layout.row_facts + group * spec.row_facts_bytes
        self.targets = self.weights + (4 * spec.tile.tokens if spec.weighting else 0)

    def fetch(self, work: Work) -> Operands:
        """Called before the mainloop, which hides the latency."""
        spec, p = self.spec, self.p
        starts = range(0, spec.tile.tokens, WARPGROUP)
        rows = [work.first_row + cutlass.min(start + self.thread, work.rows - 1) for start in starts]
        halves = [(mma, half) for mma in range(spec.mmas) for half in range(2)]
        return Operands(
            [global_array(p.weight_of_row, Float32)[row] for row in rows if spec.weighting],
            [global_array(p.token_of_row, Int32)[row] for row in rows if spec.scatter],
            [self._bias(work, mma, half) for mma, half in halves if spec.bias_dtype],
        )

    @cute.jit
    def store(self, work: Work, operands: Operands, sums: cute.Tensor) -> None:
        self._sync()  # the last tile has left shared memory
        if cutlass.const_expr(self.spec.row_facts_bytes > 0):
            self._share(shared_array(self.weights, Float32), operands.weights)
            self._share(shared_array(self.targets, Int32), operands.targets)
            self._sync()
        for first in cutlass.range_constexpr(0, self.spec.tile.tokens, self.chunk_tokens):
            if first < work.rows:
                self._store_chunk(work, operands, sums, first)

    def _sync(self) -> None:
        cute.arch.barrier(barrier_id=FIRST_BARRIER + self.group, number_of_threads=WARPGROUP)

    @cute.jit
    def _share(self, array: cute.Pointer, values: list[Float32] | list[Int32]) -> None:
        for i in cutlass.range_constexpr(len(values)):
            if i * WARPGROUP + self.thread < self.spec.tile.tokens:
                array[i * WARPGROUP + self.thread] = values[i]

    def _vector_of(self, mma: int, half: int) -> Int32:
        """Which eight of the warpgroup's columns this warp computes there."""
        warp = 4 * mma + (self.thread >> 5)
        return warp if self.spec.gated else 2 * warp + half

    def _bias(self, work: Work, mma: int, half: int) -> Float32:
        p = self.p
        column = self.column_offset + self._vector_of(mma, half) * VECTOR + ((self.thread & 31) >> 2)
        at = cutlass.min(work.first_column + column, p.columns - 1) * p.bias_column_stride
        if self.spec.gated:
            at += half * p.bias_pair_stride
        biases = global_array(p.bias, self.spec.bias_dtype)
        return Float32(biases[Int64(work.expert) * p.bias_expert_stride + Int64(at)])

    def _staged(self, token: Int32, vector: Int32) -> Int32:
        """A byte offset, swizzled so that eight tokens' copies of one vector share no bank."""
        swizzle = token & 7 if self.columns >= 64 else (token >> 1) & 3
        return token * (2 * self.columns) + 16 * (vector ^ swizzle)

    def _finish(self, operands: Operands, sums: cute.Tensor, octet: int) -> list[list[Int32]]:
        """The thread's two tokens of an octet as packed outputs, by MMA and then by half."""
        spec = self.spec
        if spec.weighting:
            weights = memory.load_shared_pair(self.weights + 32 * octet + 8 * (self.thread & 3))

        def linear(mma: int, half: int, token: int) -> Float32:
            value = sums[4 * octet + 2 * half + token, mma]
            if spec.weighting == "before_bias":
                value *= weights[token]
            if spec.bias_dtype:
                value += operands.biases[2 * mma + half]
            return value * weights[token] if spec.weighting == "after_bias" else value

        def output(mma: int, halves: tuple[int, ...], token: int) -> Float32:
            inputs = [linear(mma, half, token) for half in halves]
            return activate(spec.activation, inputs, self.p.limit) if spec.activation else inputs[0]

        sources = [(0, 1)] if spec.gated else [(0,), (1,)]
        return [
            [pack(spec.dtype, output(mma, halves, 0), output(mma, halves, 1)) for halves in sources]
            for mma in range(spec.mmas)
        ]

    def _store_chunk(self, work: Work, operands: Operands, sums: cute.Tensor, first: int) -> None:
        """Chunks alternate between two buffers, so one barrier for each is enough."""
        buffer = self.staging + first // self.chunk_tokens % 2 * STAGING_BYTES
        count = min(self.chunk_tokens, self.spec.tile.tokens - first)
        for token in range(0, count, TOKEN_STEP):
            lower, upper = (self._finish(operands, sums, (first + token) // 8 + i) for i in range(2))
            for mma in range(self.spec.mmas):
                for half, pair in enumerate(zip(lower[mma], upper[mma], strict=True)):
                    offset = self._staged(self.thread & 15, self._vector_of(mma, half))
                    memory.store_transposed(buffer + offset + token * 2 * self.columns, *pair)
        self._sync()

        own_token, vector = divide(self.thread, self.columns // VECTOR)
        column = work.first_column + self.column_offset + vector * VECTOR
        source = buffer + self._staged(own_token, vector)
        tokens = range(0, count, WARPGROUP * VECTOR // self.columns)
        vectors = [memory.load_shared_vector(source + token * 2 * self.columns) for token in tokens]
        for token, words in zip(tokens, vectors, strict=True):
            row = first + token + own_token
            target = self.p.out + Int64(2 * column) + Int64(self._target(work, row)) * Int64(self.p.out_pitch)
            memory.store_vector(target, words, (row < work.rows) & (column < self.p.columns))

    def _target(self, work: Work, row: Int32) -> Int32:
        if self.spec.scatter:
            return shared_array(self.targets, Int32)[cutlass.min(row, self.spec.tile.tokens - 1)]
        return work.first_row + row


@cute.jit
def zero_skipped_rows(c: Context, warp: Int32, warps: int) -> None:
    """A scattering GEMM writes the layer's output, so it owes zeros to tokens that no expert took."""
    p = c.p
    for row in range(c.scheduler.served_rows() + c.block * warps + warp, p.rows, c.blocks * warps):
        target = p.out + Int64(global_array(p.token_of_row, Int32)[row]) * Int64(p.out_pitch)
        for column in cutlass.range(cute.arch.lane_idx() * VECTOR, p.columns, 32 * VECTOR, unroll=1):
            memory.store_vector(target + Int64(2 * column), [Int32(0)] * 4)
