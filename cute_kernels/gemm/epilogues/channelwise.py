"""The epilogue of a warpgroup that has some of the tile's channels and all of its tokens.

For each 64 channels, a thread holds two channels, 8 apart, of two adjacent tokens in every eight:
`sums[4 * octet + 2 * half + token, mma]`. The output wants tokens as rows, so a few tokens at a
time are transposed into shared memory and leave it in 16-byte vectors.
"""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, cute

from cute_kernels.gemm import product
from cute_kernels.gemm.context import Context
from cute_kernels.gemm.epilogues import rows
from cute_kernels.gemm.product import Terms, Work
from cute_kernels.numerics.quantize import block_scale, encode
from cute_kernels.numerics.vectors import widen
from cute_kernels.primitives import memory
from cute_kernels.primitives.invariant import Invariant
from cute_kernels.primitives.memory import Vector, shared_array
from cute_kernels.primitives.scalar import divide, pack, select
from cute_kernels.specs.base import VECTOR
from cute_kernels.specs.quantize import BLOCK, Coding
from cute_kernels.specs.tile import TOKEN_STEP, WARPGROUP


class Operands(NamedTuple):
    """A thread's share of what the epilogue reads from global memory."""

    tokens: list[Terms]
    channels: list[Terms]  # by 2 * mma + half
    targets: list[Int32]
    static_scale: Float32 | None


class ChannelwiseEpilogue(Invariant):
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
        self.terms = c.shared + spec.layout.terms + group * spec.terms_bytes
        self.targets = self._term(len(spec.token_terms))

    def fetch(self, work: Work) -> Operands:
        """Called before the mainloop, which hides the latency."""
        c, spec = self.c, self.spec
        own = [work.row(start + self.thread) for start in range(0, spec.tile.tokens, WARPGROUP)]
        halves = [(mma, half) for mma in range(spec.mmas) for half in range(2)]
        return Operands(
            [product.load_token_terms(c, row) for row in own],
            [product.load_channel_terms(c, work, self._column_of(mma, half), half) for mma, half in halves],
            [product.token_of(c, row) for row in own if spec.scatter],
            product.load_static_scale(c),
        )

    @cute.jit
    def store(self, work: Work, operands: Operands, sums: cute.Tensor) -> None:
        self._sync()  # the last tile has left shared memory
        self._share_tokens(operands)
        for first in cutlass.range_constexpr(0, self.spec.tile.tokens, self.chunk_tokens):
            if first < work.rows:
                self._store_chunk(work, operands, sums, first)

    def _sync(self) -> None:
        self.c.sync_team(self.team, self.threads)

    def _term(self, index: int) -> Int32:
        return self.terms + 4 * index * self.spec.tile.tokens

    def _share_tokens(self, operands: Operands) -> None:
        for index, name in enumerate(self.spec.token_terms):
            self._share(shared_array(self._term(index), Float32), [terms[name] for terms in operands.tokens])
        self._share(shared_array(self.targets, Int32), operands.targets)
        if self.spec.terms_bytes:
            self._sync()

    @cute.jit
    def _share(self, array: cute.Pointer, values: list[Float32] | list[Int32]) -> None:
        for i in cutlass.range_constexpr(len(values)):
            if i * WARPGROUP + self.thread < self.spec.tile.tokens:
                array[i * WARPGROUP + self.thread] = values[i]

    def _vector_of(self, mma: int, half: int) -> Int32:
        """Which eight of the team's columns this warp computes there."""
        strip = self.c.strip(self.thread >> 5, mma)
        return self.first_vector + (strip if self.spec.gated else 2 * strip + half)

    def _column_of(self, mma: int, half: int) -> Int32:
        """Within the tile."""
        return self.column_offset + self._vector_of(mma, half) * VECTOR + ((self.thread & 31) >> 2)

    def _staged(self, token: Int32, vector: Int32) -> Int32:
        """A byte offset, swizzled so that eight tokens' copies of one vector share no bank."""
        swizzle = token & 7 if self.columns >= 64 else (token >> 1) & 3
        return token * (2 * self.columns) + 16 * (vector ^ swizzle)

    def _finish(self, operands: Operands, sums: cute.Tensor, octet: int) -> list[list[Int32]]:
        """The thread's two tokens of an octet as packed outputs, by MMA and then by half."""
        spec, first = self.spec, 32 * octet + 8 * (self.thread & 3)
        pairs = {
            name: memory.load_shared_pair(self._term(i) + first) for i, name in enumerate(spec.token_terms)
        }

        def output(mma: int, halves: tuple[int, ...], token: int) -> Float32:
            totals = [sums[4 * octet + 2 * half + token, mma] for half in halves]
            channels = [operands.channels[2 * mma + half] for half in halves]
            return product.output(self.c, totals, channels, {name: pairs[name][token] for name in pairs})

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
                rows.write_vector(self.c, target, 2 * column, words, wanted)

    def _store_codes(
        self, coding: Coding, operands: Operands, words: Vector, row: Int32, column: Int32, wanted: Boolean
    ) -> None:
        values = widen(self.spec.dtype, [select(wanted, word, 0) for word in words])
        scale = operands.static_scale if coding.scope == "static" else block_scale(values)
        memory.store_pair(product.address_of(self.c, row, column), encode(coding, values, scale), wanted)
        if coding.scope == "block":
            rows.store_block_scale(self.c, row, column, scale, wanted & (column & (BLOCK - 1) == 0))

    def _target(self, work: Work, row: Int32) -> Int32:
        if self.spec.scatter:
            return shared_array(self.targets, Int32)[cutlass.min(row, self.spec.tile.tokens - 1)]
        return work.first_row + row
