"""From one warpgroup's sums to rows of the output.

For each 64 channels, a thread holds two channels, 8 apart, of two adjacent tokens in every eight:
`sums[4 * octet + 2 * half + token, mma]`. The output wants tokens as rows, so a few tokens at a
time are transposed into shared memory and leave it in 16-byte vectors.
"""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from cute_kernels.gemm import scales
from cute_kernels.gemm.context import Context
from cute_kernels.gemm.scheduler import Work
from cute_kernels.numerics.activations import activate
from cute_kernels.numerics.quantize import block_scale, encode
from cute_kernels.numerics.vectors import widen
from cute_kernels.primitives import memory
from cute_kernels.primitives.invariant import Invariant
from cute_kernels.primitives.memory import Vector, global_array, shared_array
from cute_kernels.primitives.scalar import divide, pack, select
from cute_kernels.specs.base import VECTOR
from cute_kernels.specs.gemm import TOKEN_STEP, WARPGROUP
from cute_kernels.specs.quantize import BLOCK, Coding

FIRST_BARRIER = 1  # and the next: one named barrier for each warpgroup


class Operands(NamedTuple):
    """A thread's share of what the epilogue reads from global memory."""

    weights: list[Float32]
    targets: list[Int32]
    token_scales: list[Float32]
    biases: list[Float32]  # by 2 * mma + half, as are the next two
    weight_scales: list[Float32]
    smoothing: list[Float32]
    out_scale: list[Float32]


class Epilogue(Invariant):
    """Warpgroups stage their columns apart, unless a block scale spans both: then they are one team."""

    def __init__(self, c: Context, group: Int32, thread: Int32) -> None:
        spec = self.spec = c.spec
        self.c, self.p, self.thread = c, c.p, thread
        own_columns = spec.tile_columns // spec.sharers
        joint = spec.coding is not None and spec.coding.scope == "block" and own_columns < BLOCK
        members = 2 if joint else 1
        self.team: Int32 | int = 0 if joint else group
        self.member: Int32 | int = group if joint else 0
        self.threads, self.columns = members * WARPGROUP, members * own_columns
        self.first_vector = self.member * (own_columns // VECTOR)
        self.column_offset = self.team * self.columns if spec.sharers > 1 else 0
        self.buffer_bytes = members * spec.staging_bytes
        self.chunk_tokens = self.buffer_bytes // (2 * self.columns)
        self.staging = c.shared + spec.layout.staging + self.team * (2 * spec.staging_bytes)
        self.weights = c.shared + spec.layout.row_facts + group * spec.row_facts_bytes
        self.targets = self.weights + (4 * spec.tile.tokens if spec.weighting else 0)
        self.token_scales = self.targets + (4 * spec.tile.tokens if spec.scatter else 0)

    def fetch(self, work: Work) -> Operands:
        """Called before the mainloop, which hides the latency."""
        spec, p = self.spec, self.p
        starts = range(0, spec.tile.tokens, WARPGROUP)
        rows = [work.first_row + cutlass.min(start + self.thread, work.rows - 1) for start in starts]
        halves = [(mma, half) for mma in range(spec.mmas) for half in range(2)]
        static, smooth = spec.coding and spec.coding.scope == "static", spec.quant and spec.quant.smooth
        return Operands(
            [global_array(p.weight_of_row, Float32)[row] for row in rows if spec.weighting],
            [global_array(p.token_of_row, Int32)[row] for row in rows if spec.scatter],
            [self._token_scale(work, start + self.thread) for start in starts if spec.scales_at_end],
            [self._bias(work, mma, half) for mma, half in halves if spec.bias_dtype],
            [self._weight_scale(work, mma, half) for mma, half in halves if spec.scales_at_end],
            [self._smoothing(work, mma, half) for mma, half in halves if smooth],
            [global_array(p.out_scales, Float32)[0]] if static else [],
        )

    @cute.jit
    def store(self, work: Work, operands: Operands, sums: cute.Tensor) -> None:
        self._sync()  # the last tile has left shared memory
        if cutlass.const_expr(self.spec.row_facts_bytes > 0):
            self._share(shared_array(self.weights, Float32), operands.weights)
            self._share(shared_array(self.targets, Int32), operands.targets)
            self._share(shared_array(self.token_scales, Float32), operands.token_scales)
            self._sync()
        for first in cutlass.range_constexpr(0, self.spec.tile.tokens, self.chunk_tokens):
            if first < work.rows:
                self._store_chunk(work, operands, sums, first)

    def _sync(self) -> None:
        cute.arch.barrier(barrier_id=FIRST_BARRIER + self.team, number_of_threads=self.threads)

    @cute.jit
    def _share(self, array: cute.Pointer, values: list[Float32] | list[Int32]) -> None:
        for i in cutlass.range_constexpr(len(values)):
            if i * WARPGROUP + self.thread < self.spec.tile.tokens:
                array[i * WARPGROUP + self.thread] = values[i]

    def _vector_of(self, mma: int, half: int) -> Int32:
        """Which eight of the team's columns this warp computes there."""
        warp = 4 * mma + (self.thread >> 5)
        return self.first_vector + (warp if self.spec.gated else 2 * warp + half)

    def _column_of(self, mma: int, half: int) -> Int32:
        """Within the tile."""
        return self.column_offset + self._vector_of(mma, half) * VECTOR + ((self.thread & 31) >> 2)

    def _token_scale(self, work: Work, row: Int32) -> Float32:
        return global_array(scales.token_scale_address(self.c, work, row), Float32)[0]

    def _weight_scale(self, work: Work, mma: int, half: int) -> Float32:
        at = scales.weight_scale_index(self.c, work, self._column_of(mma, half), half)
        return global_array(self.p.weight_scales, Float32)[at]

    def _smoothing(self, work: Work, mma: int, half: int) -> Float32:
        p = self.p
        column = cutlass.min(work.first_column + self._column_of(mma, half), p.columns - 1)
        return global_array(p.smooth, Float32)[Int64(work.expert) * p.smooth_expert_stride + Int64(column)]

    def _bias(self, work: Work, mma: int, half: int) -> Float32:
        p = self.p
        at = cutlass.min(work.first_column + self._column_of(mma, half), p.columns - 1) * p.bias_column_stride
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
        spec, pair = self.spec, 32 * octet + 8 * (self.thread & 3)
        if spec.weighting:
            weights = memory.load_shared_pair(self.weights + pair)
        if spec.scales_at_end:
            token_scales = memory.load_shared_pair(self.token_scales + pair)

        def linear(mma: int, half: int, token: int) -> Float32:
            value = Float32(sums[4 * octet + 2 * half + token, mma])
            if spec.scales_at_end:
                value = value * operands.weight_scales[2 * mma + half] * token_scales[token]
            if spec.weighting == "before_bias":
                value *= weights[token]
            if spec.bias_dtype:
                value += operands.biases[2 * mma + half]
            return value * weights[token] if spec.weighting == "after_bias" else value

        def output(mma: int, halves: tuple[int, ...], token: int) -> Float32:
            inputs = [linear(mma, half, token) for half in halves]
            value = activate(spec.activation, inputs, self.p.limit) if spec.activation else inputs[0]
            return value * operands.smoothing[2 * mma + halves[0]] if operands.smoothing else value

        sources = [(0, 1)] if spec.gated else [(0,), (1,)]
        return [
            [pack(spec.dtype, output(mma, halves, 0), output(mma, halves, 1)) for halves in sources]
            for mma in range(spec.mmas)
        ]

    def _store_chunk(self, work: Work, operands: Operands, sums: cute.Tensor, first: int) -> None:
        """Chunks alternate between two buffers, so one barrier for each is enough."""
        buffer = self.staging + first // self.chunk_tokens % 2 * self.buffer_bytes
        count = min(self.chunk_tokens, self.spec.tile.tokens - first)
        for token in range(0, count, TOKEN_STEP):
            lower, upper = (self._finish(operands, sums, (first + token) // 8 + i) for i in range(2))
            for mma in range(self.spec.mmas):
                for half, pair in enumerate(zip(lower[mma], upper[mma], strict=True)):
                    offset = self._staged(self.thread & 15, self._vector_of(mma, half))
                    memory.store_transposed(buffer + offset + token * 2 * self.columns, *pair)
        self._sync()

        own_token, vector = divide(self.member * WARPGROUP + self.thread, self.columns // VECTOR)
        column = work.first_column + self.column_offset + vector * VECTOR
        source = buffer + self._staged(own_token, vector)
        tokens = range(0, count, self.threads * VECTOR // self.columns)
        vectors = [memory.load_shared_vector(source + token * 2 * self.columns) for token in tokens]
        for token, words in zip(tokens, vectors, strict=True):
            row = first + token + own_token
            target, wanted = self._target(work, row), (row < work.rows) & (column < self.p.columns)
            if self.spec.coding:
                self._store_codes(self.spec.coding, operands, words, target, column, wanted)
            else:
                memory.store_vector(self._address(target, 2 * column), words, wanted)

    def _address(self, row: Int32, byte: Int32) -> Int64:
        return self.p.out + Int64(byte) + Int64(row) * Int64(self.p.out_pitch)

    def _store_codes(
        self, coding: Coding, operands: Operands, words: Vector, row: Int32, column: Int32, wanted: Boolean
    ) -> None:
        p, values = self.p, widen(self.spec.dtype, [select(wanted, word, 0) for word in words])
        scale = operands.out_scale[0] if coding.scope == "static" else block_scale(values)
        memory.store_pair(self._address(row, column), encode(coding, values, scale), wanted)
        if coding.scope == "block":
            block, rest = divide(column, BLOCK)
            at = Int64(block) * Int64(p.rows) + Int64(row)
            memory.store_float(p.out_scales + 4 * at, scale, wanted & (rest == 0))

    def _target(self, work: Work, row: Int32) -> Int32:
        if self.spec.scatter:
            return shared_array(self.targets, Int32)[cutlass.min(row, self.spec.tile.tokens - 1)]
        return work.first_row + row


@cute.jit
def zero_skipped_rows(c: Context, warp: Int32, warps: int) -> None:
    """A scattering GEMM writes the layer's output, so it owes zeros to tokens that no expert took."""
    p, block, blocks = c.p, cute.arch.block_idx()[0], cute.arch.grid_dim()[0]
    for row in range(c.scheduler.served_rows() + block * warps + warp, p.rows, blocks * warps):
        target = p.out + Int64(global_array(p.token_of_row, Int32)[row]) * Int64(p.out_pitch)
        for column in cutlass.range(cute.arch.lane_idx() * VECTOR, p.columns, 32 * VECTOR, unroll=1):
            memory.store_vector(target + Int64(2 * column), [Int32(0)] * 4)
