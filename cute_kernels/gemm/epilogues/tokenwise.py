"""The epilogue of a warpgroup that has 64 tokens and all of the tile's channels.

A thread holds two tokens, 8 apart, of two adjacent channels in every eight:
`acc[4 * octet + 2 * token + channel]`. So a warp has whole rows, and waits for no other. It writes
panels of 16 rows by 128 bytes to shared memory, and copies them out or leaves that to TMA.
"""

from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32, cute
from cutlass.experimental.cuda import TensorMap

from cute_kernels.gemm.context import Context
from cute_kernels.gemm.epilogues import rows
from cute_kernels.matmul.context import WorkTile
from cute_kernels.matmul.scales import load_static_output_scale
from cute_kernels.matmul.terms import Terms, load_channel_terms, load_token_terms, output_value
from cute_kernels.numerics.quantize import code_pairs, dynamic_scale
from cute_kernels.numerics.vectors import max_or_nan, packed_amax, widen
from cute_kernels.primitives import memory, tma
from cute_kernels.primitives.invariant import Invariant
from cute_kernels.primitives.scalar import divide, pack
from cute_kernels.primitives.warp import reduce_float, warp_index
from cute_kernels.specs.base import VECTOR, WARPGROUP
from cute_kernels.specs.formats import ActivationFormat
from cute_kernels.specs.gemm.memory import PANEL_BYTES, PANEL_ROWS
from cute_kernels.specs.matmul import SLICE_BYTES


class Operands(NamedTuple):
    """A thread's share of what the epilogue reads from global memory."""

    tokens: list[Terms]
    channels: list[Terms]
    target: Int32 | None  # of the warp's row `lane % 16`
    static_scale: Float32 | None


class TokenwiseEpilogue(Invariant):
    def __init__(self, ctx: Context, out: TensorMap, warpgroup: Int32, thread: Int32) -> None:
        spec = self.spec = ctx.spec
        self.ctx, self.out, self.warpgroup, self.thread = ctx, out, warpgroup, thread
        self.lane = cute.arch.lane_idx()
        self.first_row = (warp_index() - 4) * PANEL_ROWS
        self.staged_panels = spec.epilogue_sizes.panels
        self.staging = ctx.smem + spec.smem.staging + (warp_index() - 4) * (self.staged_panels * PANEL_BYTES)
        self.terms = ctx.smem + spec.smem.terms + warpgroup * spec.epilogue_sizes.terms_bytes
        self.column_bytes = 1 if spec.converted_output else 2
        self.panel_columns = SLICE_BYTES // self.column_bytes

    def fetch(self, work: WorkTile) -> Operands:
        """Starts the epilogue's loads. It is called before the mainloop, which hides their latency."""
        ctx, spec = self.ctx, self.spec
        channels = [start + self.thread for start in range(0, spec.tile.channels, WARPGROUP)]
        places = [((n >> 4) * VECTOR + (n & 7), (n >> 3) & 1) if spec.gated else (n, 0) for n in channels]
        row = work.row(self.first_row + (self.lane & 15))
        return Operands(
            [load_token_terms(ctx, work.row(self.first_row + self._own_row(i))) for i in range(2)],
            [load_channel_terms(ctx, work, *place) for place in places],
            ctx.token_of(row) if spec.scatter else None,
            load_static_output_scale(ctx),
        )

    @cute.jit
    def store(self, work: WorkTile, operands: Operands, acc: cute.Tensor) -> None:
        self._stage_terms(operands.channels)
        panels = self.spec.tile_columns // self.panel_columns
        if self.first_row < work.rows:
            for first in cutlass.range_constexpr(0, panels, self.staged_panels):
                self._store_panels(work, operands, acc, range(first, first + self.staged_panels))

    def _own_row(self, token: int) -> Int32:
        return (self.lane >> 2) + 8 * token

    def _term(self, index: int, channel: Int32) -> Int32:
        return self.terms + 4 * (index * self.spec.tile.channels + channel)

    def _stage_terms(self, channels: list[Terms]) -> None:
        if self.spec.channel_terms:
            self.ctx.sync_epilogue(self.warpgroup)  # the last tile's have been read
            for i, terms in enumerate(channels):
                for index, value in enumerate(terms.values()):
                    memory.smem_array(self._term(index, i * WARPGROUP + self.thread), Float32)[0] = value
            self.ctx.sync_epilogue(self.warpgroup)

    def _staged_terms(self, octet: int) -> list[Terms]:
        """Returns the terms of the thread's two channels in an octet."""
        first, names = VECTOR * octet + 2 * (self.lane & 3), self.spec.channel_terms
        pairs = {name: memory.load_smem_floats(self._term(index, first)) for index, name in enumerate(names)}
        return [{name: pair[i] for name, pair in pairs.items()} for i in range(2)]

    def _finish(self, operands: Operands, acc: cute.Tensor, octet: int) -> list[Int32]:
        """Returns, for each of the thread's tokens, its two packed outputs in an octet of columns."""
        sources = [2 * octet, 2 * octet + 1] if self.spec.gated else [octet]
        terms = [self._staged_terms(source) for source in sources]

        def output(token: int, i: int) -> Float32:
            totals = [acc[4 * source + 2 * token + i] for source in sources]
            return output_value(self.ctx, totals, [pair[i] for pair in terms], operands.tokens[token])

        return [pack(self.spec.out_dtype, output(token, 0), output(token, 1)) for token in range(2)]

    def _staged(self, panel: int, row: Int32, vector: Int32 | int) -> Int32:
        """Returns the address of a vector of a panel, in the 128-byte swizzle."""
        start = self.staging + panel % self.staged_panels * PANEL_BYTES
        return start + row * SLICE_BYTES + 16 * (vector ^ (row & 7))

    def _store_panels(self, work: WorkTile, operands: Operands, acc: cute.Tensor, panels: range) -> None:
        if self.spec.tma_store:
            tma.wait_until_read()
        cute.arch.sync_warp()
        octets = self.panel_columns // VECTOR
        for panel in panels:
            words = [self._finish(operands, acc, panel * octets + i) for i in range(octets)]
            if self.spec.converted_output:
                for token, pairs in enumerate(zip(*words, strict=True)):
                    self._stage_codes(self.spec.converted_output, work, operands, panel, token, pairs)
            else:
                for i in range(0, octets, 2):
                    target = self._staged(panel, self.lane & 15, i + (self.lane >> 4))
                    memory.stmatrix_x4(target, [*words[i], *words[i + 1]])
        self._send(work, operands, panels)

    def _stage_codes(
        self,
        output: ActivationFormat,
        work: WorkTile,
        operands: Operands,
        panel: int,
        token: int,
        words: memory.Vector,
    ) -> None:
        """Quantises and stages one token's part of a panel, which is exactly one scale block wide."""
        row, scale = self._own_row(token), operands.static_scale
        if output.scope == "block":
            peak = reduce_float(max_or_nan, packed_amax(self.spec.out_dtype, words), lanes=4)
            scale, column = (
                dynamic_scale(output.element, peak),
                work.first_column + panel * self.panel_columns,
            )
            wanted = (
                (self.first_row + row < work.rows) & (column < self.ctx.params.columns) & (self.lane & 3 == 0)
            )
            rows.store_block_scale(self.ctx, work.first_row + self.first_row + row, column, scale, wanted)
        for octet, pair in enumerate(code_pairs(output, widen(self.spec.out_dtype, words), scale)):
            within = VECTOR * (octet % 2) + 2 * (self.lane & 3)
            memory.store_smem_half(self._staged(panel, row, octet // 2) + within, pair)

    @cute.jit
    def _send(self, work: WorkTile, operands: Operands, panels: range) -> None:
        """Stores staged panels: by TMA if it can, but a box cannot stop at the expert's last row."""
        if cutlass.const_expr(not self.spec.tma_store):  # noqa: SIM114
            self._copy_rows(work, operands, panels)
        elif self.first_row + PANEL_ROWS > work.rows:
            self._copy_rows(work, operands, panels)
        else:
            tma.fence_warp_async_proxy()
            with cute.arch.elect_one():
                for panel in cutlass.range_constexpr(panels.start, panels.stop):
                    origin = (self._first_byte(work, panel) >> 1, work.first_row + self.first_row)
                    source = self.staging + panel % self.staged_panels * PANEL_BYTES
                    tma.store_box(source, self.out, origin)
            tma.commit_stores()

    def _first_byte(self, work: WorkTile, panel: int) -> Int32:
        return work.first_column * self.column_bytes + panel * SLICE_BYTES

    def _copy_rows(self, work: WorkTile, operands: Operands, panels: range) -> None:
        cute.arch.sync_warp()
        first, vector = divide(self.lane, 8)
        for row in (first + start for start in range(0, PANEL_ROWS, 4)):
            target = work.first_row + self.first_row + row
            if self.spec.scatter:
                target = cute.arch.shuffle_sync(operands.target, row)
            for panel in panels:
                byte = self._first_byte(work, panel) + 16 * vector
                wanted = (self.first_row + row < work.rows) & (
                    byte < self.ctx.params.columns * self.column_bytes
                )
                words = memory.load_smem_vector(self._staged(panel, row, vector))
                rows.write_vector(self.ctx, target, byte, words, wanted)
