"""The one-shot sum: every rank sends its whole part to every other, and each adds them all up."""

import cutlass
from cutlass import Int32, cute

from cute_kernels.comm.epilogue import Epilogue
from cute_kernels.comm.exchange import Mailboxes, post, sum_or_nan
from cute_kernels.comm.sources import contribution
from cute_kernels.primitives.memory import Vector


class OneShot(Mailboxes):
    @cute.jit
    def run(self, epilogue: Epilogue) -> int:
        """Sends all of the cluster's tokens, and then finishes them. It empties no vectors, and returns 0."""
        ctx = self.ctx
        for round_ in cutlass.range(ctx.rounds, unroll=1):
            self._send(ctx.token(round_), contribution(ctx, ctx.token(round_)))
        for round_ in cutlass.range(ctx.rounds, unroll=1):
            operands = epilogue.fetch(ctx.token(round_))
            epilogue.store(round_, sum_or_nan(*self._sum_terms(ctx.token(round_))), operands)
        return 0

    @cute.jit
    def _send(self, token: Int32, words: Vector) -> None:
        readers = self._audience()
        if self.healthy:
            for i in cutlass.range_constexpr(len(readers)):
                post(self._term_box(token, self.rank, readers[i]), words)
