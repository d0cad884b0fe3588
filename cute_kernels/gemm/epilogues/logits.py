"""The epilogue of a router's linear layer. Its output is small, so it leaves straight from the registers.

The accumulators lie as `channelwise.py` says.
"""

import itertools

from cutlass import Int32, cute

from cute_kernels.gemm.context import Context
from cute_kernels.matmul.context import WorkTile
from cute_kernels.matmul.terms import Terms, load_channel_terms, output_value
from cute_kernels.numerics.scores import stored_logit
from cute_kernels.primitives.invariant import Invariant
from cute_kernels.primitives.memory import store_word
from cute_kernels.specs.base import VECTOR
from cute_kernels.specs.groups import STRIP


class LogitsEpilogue(Invariant):
    def __init__(self, ctx: Context, warpgroup: Int32, thread: Int32) -> None:
        tile = ctx.spec.tile
        first = warpgroup * (tile.channels // 2) if tile.warpgroups_per_tile > 1 else 0
        self.ctx, self.first_token = ctx, 2 * (thread & 3)
        self.columns = {  # of the tile, by MMA and half
            (mma, half): first + STRIP * ctx.strip(thread >> 5, mma) + VECTOR * half + ((thread & 31) >> 2)
            for mma, half in itertools.product(range(ctx.spec.mmas), range(2))
        }

    def fetch(self, work: WorkTile) -> list[Terms]:
        """Starts loading the bias of each of the thread's columns."""
        return [load_channel_terms(self.ctx, work, column, 0) for column in self.columns.values()]

    def store(self, work: WorkTile, channels: list[Terms], acc: cute.Tensor) -> None:
        ctx = self.ctx
        assert ctx.spec.logits is not None
        for octet, token in itertools.product(range(ctx.spec.tile.tokens // VECTOR), range(2)):
            row = VECTOR * octet + self.first_token + token
            for ((mma, half), tile_column), terms in zip(self.columns.items(), channels, strict=True):
                logit = output_value(ctx, [acc[4 * octet + 2 * half + token, mma]], [terms], {})
                column = work.first_column + tile_column
                address = ctx.output_address(work.first_row + row, 4 * column)
                wanted = (row < work.rows) & (column < ctx.params.columns)
                store_word(address, stored_logit(ctx.spec.logits, logit), wanted)
