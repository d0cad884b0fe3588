"""Sums vectors over ranks, with the data as its own flag: a word is EMPTY until it has arrived.

In `one_shot`, every rank gets every rank's unit. In `two_shot`, one rank sums a unit and
passes the sum on. Either way sums are fp32, in rank order, and rounded once.

A rank has three buffers, and uses them in turn. Once a thread has one sum it has heard from every
peer, so all have left the previous call, whose buffer it may now empty. Peers touch that buffer again
two calls later, after hearing from this rank's next call, and so after the emptying.
"""

from cutlass import Boolean, Int32, Int64, cute

from cute_kernels.comm.context import Context
from cute_kernels.numerics.vectors import sum_in_order
from cute_kernels.primitives import memory
from cute_kernels.primitives.invariant import Invariant
from cute_kernels.primitives.memory import Vector, global_array
from cute_kernels.primitives.scalar import divide, select
from cute_kernels.specs.base import WARP
from cute_kernels.specs.comm import BUFFERS, EMPTY, UNIT_BYTES, Exchange

_TURN, _LAST_EXTENT, _FINISHED, _FAILED = range(4)  # the words of the state
_NANS = 0x7FFF7FFF  # in both 16-bit types


def post(address: Int64, words: Vector) -> None:
    memory.st_relaxed_sys(address, [select(word != EMPTY, word, 0) for word in words])


def any_empty(words: list[Int32]) -> Boolean:
    empty = words[0] == EMPTY
    for word in words[1:]:
        empty |= word == EMPTY
    return empty


def sum_or_nan(total: Vector, whole: Boolean) -> list[Int32]:
    return [select(whole, word, _NANS) for word in total]


class Mailboxes(Invariant):
    """A thread's view of all ranks' buffers, built after the PDL wait.

    The state is on the device, so graphs replay. Once a wait has run out, a rank sends nothing more and
    gives only NaN, so its peers fail too.
    """

    def __init__(self, ctx: Context, rule: Exchange) -> None:
        self.ctx, self.rule, self.rank = ctx, rule, ctx.params.rank
        self.state = global_array(ctx.params.state, Int32)
        self.turn, self.last_extent = self.state[_TURN], self.state[_LAST_EXTENT]
        self.healthy = self.state[_FAILED] == 0
        self.deadline = Int64(cute.arch.globaltimer()) + select(self.healthy, ctx.params.timeout_ns, 0)
        self.token_units = ctx.params.cluster * (ctx.spec.threads // 32)

    def _buffer(self, rank: Int32 | int, turn: Int32) -> Int64:
        return global_array(self.ctx.params.peers, Int64)[rank] + Int64(turn) * self.ctx.params.buffer_bytes

    def _previous_buffer(self) -> Int64:
        return self._buffer(self.rank, select(self.turn > 0, self.turn - 1, BUFFERS - 1))

    def _vector_to_empty(self, count: Int32 | int) -> Int32:
        """Returns the vector of the previous buffer that this thread empties after so many others."""
        ctx = self.ctx
        return (count * ctx.blocks + ctx.block) * ctx.spec.threads + ctx.thread

    def _holder_buffer(self, writer: Int32 | int, reader: Int32 | int) -> Int64:
        return self._buffer(self.rule.holder(writer, reader), self.turn)

    def _box(self, writer: Int32 | int, reader: Int32 | int, index: Int32) -> Int64:
        buffer = self._holder_buffer(writer, reader)
        return buffer + Int64(index) * UNIT_BYTES + Int64(16 * cute.arch.lane_idx())

    def _unit(self, token: Int32) -> Int32:
        return token * self.token_units + (self.ctx.vector >> 5)

    def _owner(self, token: Int32) -> Int32:
        return divide(self._unit(token), self.rule.world)[1]

    def _term_box(self, token: Int32, writer: Int32 | int, reader: Int32 | int) -> Int64:
        index = self.rule.term_box(self._unit(token), self._owner(token), writer, reader)
        return self._box(writer, reader, index)

    def _audience(self) -> list[Int32 | int]:
        """Returns the readers that a message to all ranks is written for. With pull, one box serves all."""
        return [self.rank] if self.rule.pull else list(range(self.rule.world))

    @cute.jit
    def _collect(self, boxes: list[Int64]) -> tuple[list[Int32], Boolean]:
        """Polls the boxes, and returns their words and whether all came in time."""
        words = [Int32(0)] * (4 * len(boxes))
        missing, waiting = Boolean(True), Boolean(True)
        while waiting:
            words = [word for box in boxes for word in memory.ld_relaxed_sys(box)]
            missing = any_empty(words)
            waiting = missing
            if missing:
                waiting = Int64(cute.arch.globaltimer()) < self.deadline
        if missing:
            self.state[_FAILED] = Int32(1)
            memory.st_relaxed_sys_word(self.ctx.params.alarm, Int32(1))
        return words, self.healthy & (not missing)

    def _sum_terms(self, token: Int32) -> tuple[Vector, Boolean]:
        writers = range(self.rule.world)
        words, whole = self._collect([self._term_box(token, writer, self.rank) for writer in writers])
        # Starting from +0 means that no sum is -0, whichever way the terms' zeros were sent.
        terms = [[Int32(0)] * 4, *(words[4 * writer : 4 * writer + 4] for writer in writers)]
        return sum_in_order(self.ctx.spec.dtype, terms), whole

    @cute.jit
    def close(self, emptied: Int32 | int) -> None:
        """Empties the previous call's buffer. The last block to get here moves the state on.

        Args:
            emptied: How many of its vectors of that buffer the thread has emptied already.
        """
        ctx = self.ctx
        previous = self._previous_buffer()
        threads = ctx.blocks * ctx.spec.threads
        for vector in range(self._vector_to_empty(emptied), self.last_extent * WARP, threads):
            memory.store_vector(previous + 16 * Int64(vector), [Int32(EMPTY)] * 4)
        cute.arch.sync_threads()  # every thread has read the state
        if ctx.thread == 0:
            if (
                memory.atomic_increment_wrapping(ctx.params.state + 4 * _FINISHED, ctx.blocks - 1)
                == ctx.blocks - 1
            ):
                self.state[_TURN] = select(self.turn < BUFFERS - 1, self.turn + 1, 0)
                self.state[_LAST_EXTENT] = self.rule.extent(ctx.params.tokens * self.token_units)
