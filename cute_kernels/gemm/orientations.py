"""Which operand is the MMA's A and which its B, and so which block scales each thread needs.

A warp holds 16 rows of A in its accumulators. In a channelwise tile those are weight rows, and in a
tokenwise tile they are tokens.
"""

from collections.abc import Sequence

from cutlass import Float32, Int32, cute

from cute_kernels.gemm.context import Context
from cute_kernels.primitives import memory
from cute_kernels.primitives.invariant import Invariant
from cute_kernels.primitives.scalar import bits_float
from cute_kernels.specs.base import VECTOR, WARPGROUP
from cute_kernels.specs.matmul import SLICE_BYTES
from cute_kernels.specs.tile import MMA_ROWS

Factors = list[list[Float32]]  # for each MMA, what each of its partial accumulators is multiplied by


def _weight_scale_pair(ctx: Context, scales: Int32, octet: Int32 | int) -> list[Float32]:
    """Returns the scales of two octets of weight rows. Unless they are gated, they are in one block."""
    first, second = memory.load_smem_floats(scales + 4 * (ctx.spec.scale_sizes.token_words + octet))
    return [first, second if ctx.spec.gated else first]


class Channelwise(Invariant):
    def __init__(self, ctx: Context) -> None:
        self.ctx, self.spec = ctx, ctx.spec
        self.a_tiles = ctx.spec.mmas  # of 64 rows, in a warpgroup
        self.b_rows = ctx.spec.tile.tokens
        self.mmas_share_scales = True

    def operand_slices(self, stage: Int32, index: int) -> tuple[Int32, Int32]:
        """Returns the addresses of a slice of A, and of B's first for the same K."""
        return self.ctx.weights_slice(stage, index), self.ctx.tokens_slice(
            stage, index * self.spec.input_ratio
        )

    def wgmma_operands(self, stage: Int32, index: int, warpgroup: Int32, mma: int) -> tuple[Int32, Int32]:
        """Returns the addresses of A and B for one of a warpgroup's WGMMAs."""
        weights = (
            self.ctx.weights_slice(stage, index) + (warpgroup * self.spec.mmas + mma) * MMA_ROWS * SLICE_BYTES
        )
        return weights, self.ctx.tokens_slice(stage, index)

    def live_b_rows(self, tokens: Int32) -> Int32:
        """Returns how many rows of B can reach the output of a tile with so many tokens."""
        return tokens

    @staticmethod
    def token_scale_slot(row: Int32) -> Int32:
        """Returns the word that a token's scale goes to. Those that one thread needs go side by side."""
        return (row & ~14) | ((row & 6) << 1) | ((row & 8) >> 2)

    def factors(
        self, stage: Int32, index: int, warpgroup: Int32, mmas: Sequence[int], b_rows: range
    ) -> Factors:
        """Returns the block scales of one slice, for these rows of B in each of a warpgroup's `mmas`."""
        ctx, scales, thread = self.ctx, self.ctx.scales_slice(stage, index), cute.arch.thread_idx()[0]
        token_pairs = (
            self._token_scales(scales + 16 * (thread & 3), b_rows) if self.spec.input.by_block else None
        )

        def products(mma: int) -> list[Float32]:
            octet = 8 * self.spec.mmas * warpgroup + 2 * ctx.strip((thread >> 5) & 3, mma)
            rows = _weight_scale_pair(ctx, scales, octet)
            if token_pairs is None:
                return [row for row in rows for _ in range(2)] * (len(b_rows) // VECTOR)
            return [row * token for pair in token_pairs for row in rows for token in pair]

        # Unless gated, all of a warpgroup's rows are in one block.
        return [products(mma) for mma in mmas] if self.spec.gated else [products(mmas[0])] * len(mmas)

    @staticmethod
    def _token_scales(address: Int32, tokens: range) -> list[tuple[Float32, Float32]]:
        words = [word for token in tokens[::16] for word in memory.load_smem_vector(address + 4 * token)]
        return list(zip(map(bits_float, words[::2]), map(bits_float, words[1::2]), strict=True))


class Tokenwise(Invariant):
    """Has the methods of `Channelwise`, with the operands swapped."""

    def __init__(self, ctx: Context) -> None:
        self.ctx, self.spec = ctx, ctx.spec
        self.a_tiles = 1
        self.b_rows = ctx.spec.tile.channels
        self.mmas_share_scales = False

    def operand_slices(self, stage: Int32, index: int) -> tuple[Int32, Int32]:
        weights = self.ctx.weights_slice(stage, index)
        return self.ctx.tokens_slice(stage, index), weights

    def wgmma_operands(self, stage: Int32, index: int, warpgroup: Int32, mma: int) -> tuple[Int32, Int32]:
        weights = self.ctx.weights_slice(stage, index) + mma * self.spec.mma_widths[-1] * SLICE_BYTES
        return self.ctx.tokens_slice(stage, index) + warpgroup * (MMA_ROWS * SLICE_BYTES), weights

    def live_b_rows(self, tokens: Int32) -> Int32:
        return self.ctx.params.columns * (2 if self.spec.gated else 1)

    @staticmethod
    def token_scale_slot(row: Int32) -> Int32:
        return (row & ~15) | ((row & 7) << 1) | ((row & 8) >> 3)

    def factors(
        self, stage: Int32, index: int, warpgroup: Int32, mmas: Sequence[int], b_rows: range
    ) -> Factors:
        starts = [mma * self.spec.mma_widths[-1] for mma in mmas]
        return [self._factors(stage, index, range(n + b_rows.start, n + b_rows.stop)) for n in starts]

    def _factors(self, stage: Int32, index: int, channels: range) -> list[Float32]:
        scales, thread = self.ctx.scales_slice(stage, index), cute.arch.thread_idx()[0] - WARPGROUP
        tokens = memory.load_smem_floats(scales + 8 * (thread >> 2))
        span = min(self.spec.scale_span, len(channels))
        factors: list[Float32] = []
        for first in channels[::span]:
            rows = _weight_scale_pair(self.ctx, scales, first // VECTOR)
            factors += [row * token for row in rows for token in tokens for _ in range(2)] * (
                span // (2 * VECTOR)
            )
        return factors


def orientation_of(ctx: Context) -> Channelwise | Tokenwise:
    return Tokenwise(ctx) if ctx.spec.orientation.tokens_are_m else Channelwise(ctx)
