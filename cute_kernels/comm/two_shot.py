"""The two-shot sum, as a software pipeline over a cluster's tokens.

Every rank sends a unit to its owner, which relays the sum to all. In one turn of its loop a cluster
finishes a token, relays a later one and sends a later one still. So the link carries terms and sums
together, and what a thread waits for was sent at least a turn ago. The turn's loads are issued before
the epilogue, and used after it.

All ranks launch the same grid, so a cluster waits only for the clusters with its own index, and only for
what they do earlier in the same loop.
"""

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from cute_kernels.comm.context import Context
from cute_kernels.comm.epilogue import Epilogue
from cute_kernels.comm.exchange import Mailboxes, any_empty, post, sum_or_nan
from cute_kernels.comm.sources import contribution
from cute_kernels.primitives import memory
from cute_kernels.primitives.scalar import divide, select
from cute_kernels.specs.base import WARP
from cute_kernels.specs.comm import EMPTY, Exchange

# How many rounds ahead of the token being finished are those being sent and relayed. Both happen at the end
# of a turn, and a sum is loaded at the start of the turn before its own: each trip has a whole turn.
_SEND_LEAD, _RELAY_LEAD = 4, 3
_EMPTIED_PER_ROUND = 2  # vectors: as many as a call of the same size has filled


class TwoShot(Mailboxes):
    def __init__(self, ctx: Context, rule: Exchange) -> None:
        super().__init__(ctx, rule)
        self.own_buffer, self.previous_buffer = self._buffer(self.rank, self.turn), self._previous_buffer()

    @cute.jit
    def run(self, epilogue: Epilogue) -> Int32:
        """Finishes the cluster's tokens, and returns how many vectors of the previous buffer it emptied."""
        ctx = self.ctx
        operands = epilogue.fetch(ctx.first_token)
        total, residual = [Int32(0)] * 4, [Int32(0)] * len(operands.residual)
        for round_ in cutlass.range(-_SEND_LEAD, ctx.rounds, unroll=1):
            sent, following = ctx.token(round_ + _SEND_LEAD), ctx.token(round_ + 1)
            sends, receives = self._has(round_ + _SEND_LEAD), self._has(round_ + 1)
            sum_box = self._sum_box(following, self.rank)

            part, early_sum = [Int32(0)] * 4, [Int32(0)] * 4
            next_residual = epilogue.fetch_residual(following, receives)
            if receives:
                early_sum = list(memory.ld_relaxed_sys(sum_box))
            if sends:
                part = list(contribution(ctx, sent))

            if round_ >= 0:
                self._empty(round_)
                epilogue.store(round_, total, operands._replace(residual=residual))

            if sends & self.healthy:
                post(self._term_box(sent, self.rank, self._owner(sent)), part)
            if self._has(round_ + _RELAY_LEAD):
                self._relay(ctx.token(round_ + _RELAY_LEAD))
            # Lanes leave a poll at different times. Those ahead could spin for a sum that needs the others.
            cute.arch.sync_warp()
            total = self._receive(sum_box, early_sum)
            cute.arch.sync_warp()
            residual = next_residual
        return _EMPTIED_PER_ROUND * ctx.rounds

    def _has(self, round_: Int32) -> Boolean:
        return (round_ >= 0) & (round_ < self.ctx.rounds)

    def _holder_buffer(self, writer: Int32 | int, reader: Int32 | int) -> Int64:
        """Returns this rank's own buffer from a register, so that a turn's first loads wait for no other."""
        is_own = self.rule.holder(writer, reader) is self.rank
        return self.own_buffer if is_own else super()._holder_buffer(writer, reader)

    def _unit(self, token: Int32) -> Int32:
        """Returns the number of a warp's unit of a token, which modulo `world` is its owner.

        The units of `world` tokens are interleaved, so that a token has one owner: the warps of a cluster
        meet at every token, and should all relay in the same turn. Tokens left over are shared by all ranks.
        """
        world, warp = self.rule.world, self.ctx.vector >> 5
        within = divide(token, world)[1]
        first = token - within
        interleaved = first * self.token_units + warp * world + within
        return select(first + world <= self.ctx.params.tokens, interleaved, super()._unit(token))

    def _sum_box(self, token: Int32, reader: Int32 | int) -> Int64:
        owner = self._owner(token)
        return self._box(owner, reader, self.rule.sum_box(self._unit(token), owner))

    @cute.jit
    def _relay(self, token: Int32) -> None:
        """Sums a unit if this rank owns it, and sends the sum to all."""
        if self._owner(token) == self.rank:
            total, whole = self._sum_terms(token)
            boxes = [self._sum_box(token, reader) for reader in self._audience()]
            if whole:
                for i in cutlass.range_constexpr(len(boxes)):
                    post(boxes[i], total)

    @cute.jit
    def _receive(self, box: Int64, early_sum: list[Int32]) -> list[Int32]:
        """Returns the sum in a box. It polls only if the early load came too soon."""
        total, whole = early_sum, self.healthy
        if any_empty(early_sum):
            total, whole = self._collect([box])
        return sum_or_nan(total, whole)

    def _empty(self, round_: Int32) -> None:
        for i in range(_EMPTIED_PER_ROUND):
            vector = self._vector_to_empty(_EMPTIED_PER_ROUND * round_ + i)
            address = self.previous_buffer + 16 * Int64(vector)
            memory.store_vector(address, [Int32(EMPTY)] * 4, vector < self.last_extent * WARP)
