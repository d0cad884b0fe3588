"""The epilogue of a warpgroup that has 64 tokens and all of the tile's channels.

A thread holds two tokens, 8 apart, of two adjacent channels in every eight:
`sums[4 * octet + 2 * token + channel]`. So a warp has whole rows, and waits for no other. It writes
panels of 16 rows by 128 bytes to shared memory, and copies them out or leaves that to TMA.
"""

from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32, cute
from cutlass.experimental.cuda import TensorMap

from cute_kernels.gemm import product
from cute_kernels.gemm.context import Context
from cute_kernels.gemm.epilogues import rows
from cute_kernels.gemm.product import Terms, Work
from cute_kernels.numerics.quantize import dynamic_scale, e4m3_pairs
from cute_kernels.numerics.vectors import larger, largest_packed, widen
from cute_kernels.primitives import memory, tma
from cute_kernels.primitives.invariant import Invariant
from cute_kernels.primitives.scalar import divide, pack
from cute_kernels.primitives.warp import reduce_float, warp_index
from cute_kernels.specs.base import VECTOR
from cute_kernels.specs.gemm import PANEL_BYTES, PANEL_ROWS, SLICE_BYTES
from cute_kernels.specs.quantize import Coding
from cute_kernels.specs.tile import WARPGROUP


class Operands(NamedTuple):
    """A thread's share of what the epilogue reads from global memory."""

    tokens: list[Terms]
    channels: list[Terms]
    target: Int32 | None  # of the warp's row `lane % 16`
    static_scale: Float32 | None


class TokenwiseEpilogue(Invariant):
    def __init__(self, c: Context, out: TensorMap, group: Int32, thread: Int32) -> None:
        spec = self.spec = c.spec
        self.c, self.out, self.group, self.thread, self.lane = c, out, group, thread, thread & 31
        self.first_row = (warp_index() - 4) * PANEL_ROWS
        self.staging = c.shared + spec.layout.staging + (warp_index() - 4) * (spec.panels * PANEL_BYTES)
        self.terms = c.shared + spec.layout.terms + group * spec.terms_bytes
        self.column_bytes = 1 if spec.coding else 2
        self.panel_columns = SLICE_BYTES // self.column_bytes

    def fetch(self, work: Work) -> Operands:
        """Called before the mainloop, which hides the latency."""
        c, spec = self.c, self.spec
        channels = [start + self.thread for start in range(0, spec.tile.channels, WARPGROUP)]
        places = [((n >> 4) * VECTOR + (n & 7), (n >> 3) & 1) if spec.gated else (n, 0) for n in channels]
        row = work.row(self.first_row + (self.lane & 15))
        return Operands(
            [product.load_token_terms(c, work.row(self.first_row + self._own_row(i))) for i in range(2)],
            [product.load_channel_terms(c, work, *place) for place in places],
            product.token_of(c, row) if spec.scatter else None,
            product.load_static_scale(c),
        )

    @cute.jit
    def store(self, work: Work, operands: Operands, sums: cute.Tensor) -> None:
        self._share(operands.channels)
        panels = self.spec.tile_columns // self.panel_columns
        if self.first_row < work.rows:
            for first in cutlass.range_constexpr(0, panels, self.spec.panels):
                self._store_panels(work, operands, sums, range(first, first + self.spec.panels))

    def _own_row(self, token: int) -> Int32:
        return (self.lane >> 2) + 8 * token

    def _term(self, index: int, channel: Int32) -> Int32:
        return self.terms + 4 * (index * self.spec.tile.channels + channel)

    def _share(self, channels: list[Terms]) -> None:
        if self.spec.channel_terms:
            self.c.sync_team(self.group)  # the last tile's have been read
            for i, terms in enumerate(channels):
                for index, value in enumerate(terms.values()):
                    memory.shared_array(self._term(index, i * WARPGROUP + self.thread), Float32)[0] = value
            self.c.sync_team(self.group)

    def _shared_terms(self, octet: int) -> list[Terms]:
        """Of the thread's two channels there."""
        first, names = VECTOR * octet + 2 * (self.lane & 3), self.spec.channel_terms
        pairs = {name: memory.load_shared_pair(self._term(index, first)) for index, name in enumerate(names)}
        return [{name: pair[i] for name, pair in pairs.items()} for i in range(2)]

    def _finish(self, operands: Operands, sums: cute.Tensor, octet: int) -> list[Int32]:
        """The thread's two columns of eight, packed, for each of its tokens."""
        sources = [2 * octet, 2 * octet + 1] if self.spec.gated else [octet]
        terms = [self._shared_terms(source) for source in sources]

        def output(token: int, i: int) -> Float32:
            totals = [sums[4 * source + 2 * token + i] for source in sources]
            return product.output(self.c, totals, [pair[i] for pair in terms], operands.tokens[token])

        return [pack(self.spec.dtype, output(token, 0), output(token, 1)) for token in range(2)]

    def _staged(self, panel: int, row: Int32, vector: Int32 | int) -> Int32:
        """In the 128-byte swizzle."""
        start = self.staging + panel % self.spec.panels * PANEL_BYTES
        return start + row * SLICE_BYTES + 16 * (vector ^ (row & 7))

    def _store_panels(self, work: Work, operands: Operands, sums: cute.Tensor, panels: range) -> None:
        if self.spec.stores_boxes:
            tma.wait_until_read()
        cute.arch.sync_warp()
        octets = self.panel_columns // VECTOR
        for panel in panels:
            words = [self._finish(operands, sums, panel * octets + i) for i in range(octets)]
            if self.spec.coding:
                for token, pairs in enumerate(zip(*words, strict=True)):
                    self._stage_codes(self.spec.coding, work, operands, panel, token, pairs)
            else:
                for i in range(0, octets, 2):
                    target = self._staged(panel, self.lane & 15, i + (self.lane >> 4))
                    memory.store_matrices(target, [*words[i], *words[i + 1]])
        self._send(work, operands, panels)

    def _stage_codes(
        self, coding: Coding, work: Work, operands: Operands, panel: int, token: int, words: memory.Vector
    ) -> None:
        """A panel of codes is one block wide."""
        row, scale = self._own_row(token), operands.static_scale
        if coding.scope == "block":
            peak = reduce_float(larger, largest_packed(self.spec.dtype, words), lanes=4)
            scale, column = dynamic_scale("e4m3", peak), work.first_column + panel * self.panel_columns
            wanted = (self.first_row + row < work.rows) & (column < self.c.p.columns) & (self.lane & 3 == 0)
            rows.store_block_scale(self.c, work.first_row + self.first_row + row, column, scale, wanted)
        for octet, pair in enumerate(e4m3_pairs(coding, widen(self.spec.dtype, words), scale)):
            within = VECTOR * (octet % 2) + 2 * (self.lane & 3)
            memory.store_shared_half(self._staged(panel, row, octet // 2) + within, pair)

    @cute.jit
    def _send(self, work: Work, operands: Operands, panels: range) -> None:
        """A box cannot stop at the expert's last row."""
        if cutlass.const_expr(not self.spec.stores_boxes):  # noqa: SIM114
            self._copy_rows(work, operands, panels)
        elif self.first_row + PANEL_ROWS > work.rows:
            self._copy_rows(work, operands, panels)
        else:
            tma.publish_shared()
            with cute.arch.elect_one():
                for panel in cutlass.range_constexpr(panels.start, panels.stop):
                    origin = (self._first_byte(work, panel) >> 1, work.first_row + self.first_row)
                    source = self.staging + panel % self.spec.panels * PANEL_BYTES
                    tma.store_box(source, self.out, origin)
            tma.commit_stores()

    def _first_byte(self, work: Work, panel: int) -> Int32:
        return work.first_column * self.column_bytes + panel * SLICE_BYTES

    def _copy_rows(self, work: Work, operands: Operands, panels: range) -> None:
        cute.arch.sync_warp()
        first, vector = divide(self.lane, 8)
        for row in (first + start for start in range(0, PANEL_ROWS, 4)):
            target = work.first_row + self.first_row + row
            if self.spec.scatter:
                target = cute.arch.shuffle_sync(operands.target, row)
            for panel in panels:
                byte = self._first_byte(work, panel) + 16 * vector
                wanted = (self.first_row + row < work.rows) & (byte < self.c.p.columns * self.column_bytes)
                words = memory.load_shared_vector(self._staged(panel, row, vector))
                rows.write_vector(self.c, target, byte, words, wanted)
