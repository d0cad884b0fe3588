"""The epilogue of a warpgroup that has some of the tile's channels and all of its tokens.

For each 64 channels, a thread holds two channels, 8 apart, of two adjacent tokens in every eight:
`acc[4 * octet + 2 * half + token, mma]`. The output wants tokens as rows, so a few tokens at a
time are transposed into shared memory and leave it in 16-byte vectors.
"""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, cute

from cute_kernels.gemm.context import Context
from cute_kernels.gemm.epilogues import rows
from cute_kernels.matmul.context import WorkTile
from cute_kernels.matmul.scales import load_static_output_scale
from cute_kernels.matmul.terms import Terms, load_channel_terms, load_token_terms, output_value
from cute_kernels.numerics.interleave import interleave_values
from cute_kernels.numerics.quantize import block_scale, quantize_vector
from cute_kernels.numerics.vectors import widen
from cute_kernels.primitives import memory
from cute_kernels.primitives.invariant import Invariant
from cute_kernels.primitives.memory import Vector, smem_array
from cute_kernels.primitives.scalar import divide, pack, select
from cute_kernels.specs.base import VECTOR, WARPGROUP
from cute_kernels.specs.formats import SCALE_BLOCK, ActivationFormat
from cute_kernels.specs.tile import TOKEN_STEP


class Operands(NamedTuple):
    """A thread's share of what the epilogue reads from global memory."""

    tokens: list[Terms]
    channels: list[Terms]  # by 2 * mma + half
    targets: list[Int32]
    static_scale: Float32 | None


class ChannelwiseEpilogue(Invariant):
    """Each warpgroup stages its own columns, unless a block scale spans both: then they stage together."""

    def __init__(self, ctx: Context, warpgroup: Int32, thread: Int32) -> None:
        spec = self.spec = ctx.spec
        self.ctx, self.params, self.thread = ctx, ctx.params, thread
        own_columns = spec.tile_columns // spec.tile.warpgroups_per_tile
        output = spec.converted_output
        joint = output is not None and output.by_block and own_columns < SCALE_BLOCK
        members = 2 if joint else 1
        self.leader: Int32 | int = 0 if joint else warpgroup  # the first of those that stage together
        self.member: Int32 | int = warpgroup if joint else 0
        self.threads, self.columns = members * WARPGROUP, members * own_columns
        self.first_vector = self.member * (own_columns // VECTOR)
        self.column_offset = self.leader * self.columns if spec.tile.warpgroups_per_tile > 1 else 0
        self.buffer_bytes = members * spec.epilogue_sizes.buffer_bytes
        self.chunk_tokens = self.buffer_bytes // (2 * self.columns)
        self.staging = ctx.smem + spec.smem.staging + self.leader * spec.epilogue_sizes.staging_bytes
        self.terms = ctx.smem + spec.smem.terms + warpgroup * spec.epilogue_sizes.terms_bytes
        self.targets = self._term(len(spec.token_terms))

    def fetch(self, work: WorkTile) -> Operands:
        """Starts the epilogue's loads. It is called before the mainloop, which hides their latency."""
        ctx, spec = self.ctx, self.spec
        own = [work.row(start + self.thread) for start in range(0, spec.tile.tokens, WARPGROUP)]
        halves = [(mma, half) for mma in range(spec.mmas) for half in range(2)]
        return Operands(
            [load_token_terms(ctx, row) for row in own],
            [load_channel_terms(ctx, work, self._column_of(mma, half), half) for mma, half in halves],
            [ctx.token_of(row) for row in own if spec.scatter],
            load_static_output_scale(ctx),
        )

    @cute.jit
    def store(self, work: WorkTile, operands: Operands, acc: cute.Tensor) -> None:
        self._sync()  # the last tile has left shared memory
        self._stage_token_terms(operands)
        for first in cutlass.range_constexpr(0, self.spec.tile.tokens, self.chunk_tokens):
            if first < work.rows:
                self._store_chunk(work, operands, acc, first)

    def _sync(self) -> None:
        self.ctx.sync_epilogue(self.leader, self.threads)

    def _term(self, index: int) -> Int32:
        return self.terms + 4 * index * self.spec.tile.tokens

    def _stage_token_terms(self, operands: Operands) -> None:
        for index, name in enumerate(self.spec.token_terms):
            self._stage(smem_array(self._term(index), Float32), [terms[name] for terms in operands.tokens])
        self._stage(smem_array(self.targets, Int32), operands.targets)
        if self.spec.epilogue_sizes.terms_bytes:
            self._sync()

    @cute.jit
    def _stage(self, array: cute.Pointer, values: list[Float32] | list[Int32]) -> None:
        for i in cutlass.range_constexpr(len(values)):
            if i * WARPGROUP + self.thread < self.spec.tile.tokens:
                array[i * WARPGROUP + self.thread] = values[i]

    def _vector_of(self, mma: int, half: int) -> Int32:
        """Returns which eight of the staged columns this warp has in that MMA and half."""
        strip = self.ctx.strip(self.thread >> 5, mma)
        return self.first_vector + (strip if self.spec.gated else 2 * strip + half)

    def _column_of(self, mma: int, half: int) -> Int32:
        """Returns the thread's column of the tile in that MMA and half."""
        return self.column_offset + self._vector_of(mma, half) * VECTOR + ((self.thread & 31) >> 2)

    def _staged(self, token: Int32, vector: Int32) -> Int32:
        """Returns a byte offset, swizzled so that eight tokens' copies of one vector share no bank."""
        swizzle = token & 7 if self.columns >= 64 else (token >> 1) & 3
        return token * (2 * self.columns) + 16 * (vector ^ swizzle)

    def _finish(self, operands: Operands, acc: cute.Tensor, octet: int) -> list[list[Int32]]:
        """Returns the thread's two tokens of an octet as packed outputs, by MMA and then by half."""
        spec, first = self.spec, 32 * octet + 8 * (self.thread & 3)
        pairs = {
            name: memory.load_smem_floats(self._term(i) + first) for i, name in enumerate(spec.token_terms)
        }

        def output(mma: int, halves: tuple[int, ...], token: int) -> Float32:
            totals = [acc[4 * octet + 2 * half + token, mma] for half in halves]
            channels = [operands.channels[2 * mma + half] for half in halves]
            return output_value(self.ctx, totals, channels, {name: pairs[name][token] for name in pairs})

        sources = [(0, 1)] if spec.gated else [(0,), (1,)]
        return [
            [pack(spec.out_dtype, output(mma, halves, 0), output(mma, halves, 1)) for halves in sources]
            for mma in range(spec.mmas)
        ]

    def _store_chunk(self, work: WorkTile, operands: Operands, acc: cute.Tensor, first: int) -> None:
        """Stages and stores a few tokens. Chunks alternate between two buffers, so each needs one barrier."""
        buffer = self.staging + first // self.chunk_tokens % 2 * self.buffer_bytes
        count = min(self.chunk_tokens, self.spec.tile.tokens - first)
        for token in range(0, count, TOKEN_STEP):
            lower, upper = (self._finish(operands, acc, (first + token) // 8 + i) for i in range(2))
            for mma in range(self.spec.mmas):
                for half, pair in enumerate(zip(lower[mma], upper[mma], strict=True)):
                    offset = self._staged(self.thread & 15, self._vector_of(mma, half))
                    memory.stmatrix_x2_transposed(buffer + offset + token * 2 * self.columns, *pair)
        self._sync()

        own_token, vector = divide(self.member * WARPGROUP + self.thread, self.columns // VECTOR)
        column = work.first_column + self.column_offset + vector * VECTOR
        source = buffer + self._staged(own_token, vector)
        tokens = range(0, count, self.threads * VECTOR // self.columns)
        vectors = [memory.load_smem_vector(source + token * 2 * self.columns) for token in tokens]
        for token, words in zip(tokens, vectors, strict=True):
            row = first + token + own_token
            target, wanted = self._target(work, row), (row < work.rows) & (column < self.params.columns)
            output = self.spec.converted_output
            if output and output.is_quantized:
                self._store_codes(output, operands, words, target, column, wanted)
            else:
                rows.write_vector(
                    self.ctx, target, 2 * column, interleave_values(words) if output else words, wanted
                )

    def _store_codes(
        self,
        output: ActivationFormat,
        operands: Operands,
        words: Vector,
        row: Int32,
        column: Int32,
        wanted: Boolean,
    ) -> None:
        values = widen(self.spec.out_dtype, [select(wanted, word, 0) for word in words])
        scale = operands.static_scale if output.scope == "static" else block_scale(output.element, values)
        memory.store_words(
            self.ctx.output_address(row, column), quantize_vector(output, values, scale), wanted
        )
        if output.scope == "block":
            rows.store_block_scale(self.ctx, row, column, scale, wanted & (column & (SCALE_BLOCK - 1) == 0))

    def _target(self, work: WorkTile, row: Int32) -> Int32:
        if self.spec.scatter:
            return smem_array(self.targets, Int32)[cutlass.min(row, self.spec.tile.tokens - 1)]
        return work.first_row + row
