"""The grouped GEMM's spec, and the one check of whether it can run."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from cute_kernels.specs.base import Accesses, Address, Int
from cute_kernels.specs.gemm import memory
from cute_kernels.specs.gemm.geometry import TiledMatmul
from cute_kernels.specs.gemm.traits import ARCHITECTURES
from cute_kernels.specs.gemm.warps import WarpRoles, warp_roles
from cute_kernels.specs.matmul import SLICE, MatmulParams

_FEWEST_STAGES = 2


class SchedulerParams(NamedTuple):
    raster_tiles: Int = 0  # token tiles that sweep an expert's weights together
    slab_tiles: Int = 0  # column tiles that an atomic GEMM finishes for all experts before it goes on
    evict_first_mask: Int = 0  # a row's slices whose numbers have all these bits are marked evict-first
    counter: Address = 0  # if not 0, an int32 that starts as 0, from which blocks claim their tiles


class HandoverParams(NamedTuple):
    """How GEMM1 tells GEMM2 that the first experts' h is done. Both get the same values."""

    experts: Int = 0  # fewer than all. With none, GEMM2 waits for the end of the previous launch.
    counter: Address = 0  # an int32 that starts as 0
    arrivals: Int = 0  # GEMM1's consumer warps, in all blocks


class GemmParams(NamedTuple):
    matmul: MatmulParams
    scheduler: SchedulerParams
    handover: HandoverParams = HandoverParams()


@dataclass(frozen=True, kw_only=True)
class GemmSpec(TiledMatmul):
    """Multiplies rows that are grouped by expert.

    Its tensor maps are those of the weights, the input, the output and the shared expert's weights.
    """

    entry: ClassVar[str] = "cute_kernels.gemm.kernel:grouped_gemm"
    params: ClassVar[type] = GemmParams
    tensor_maps: ClassVar[int] = 4
    keeps_most_smem = False  # its own blocks take all of it

    @cached_property
    def warps(self) -> WarpRoles:
        return warp_roles(self)

    @cached_property
    def smem(self) -> memory.SmemLayout:
        return memory.smem_layout(self, self.warps.consumers)

    @property
    def tmem(self) -> memory.TmemLayout:
        return memory.tmem_layout(self)

    @property
    def epilogue_sizes(self) -> memory.EpilogueSizes:
        return memory.epilogue_sizes(self)

    @property
    def scale_sizes(self) -> memory.ScaleSizes:
        return memory.scale_sizes(self)

    @property
    def threads(self) -> int:
        return self.warps.threads

    @property
    def blocks_per_sm(self) -> int:
        return self.tile.blocks_per_sm

    @property
    def smem_bytes(self) -> int:
        return self.smem.end

    def accesses(self, params: GemmParams, maps: Sequence[Any]) -> Accesses:
        matmul, scheduler, handover = params
        writes = [matmul.out]
        if self.converted_output and self.converted_output.by_block:
            writes.append(matmul.out_scales)
        if not self.early_weights:
            return Accesses(writes, releases_after_wait=True)
        weights = [
            maps[0],
            maps[3],
            matmul.weight_scales.base,
            matmul.zero_points.base,
            *matmul.shared_expert,
        ]
        early = [matmul.order.offsets, scheduler.counter, *weights]
        if handover.experts:  # it runs whole tiles before its wait. The counter guards only their input.
            early += [*matmul.order, matmul.bias.base, matmul.global_scales.base, *writes]
        return Accesses(writes, early)

    def refusal(self, arch: str) -> str | None:
        """Returns why this GEMM cannot run on the architecture, or None if it can."""
        name = self.tile.mainloop
        if name not in ARCHITECTURES[arch]:
            return f"{arch[:-1]} has only the mainloops {' and '.join(map(repr, ARCHITECTURES[arch]))}"
        if self.input.element == "int8" and arch in self.mainloop.lacks_int8_on:
            return f"on {arch[:-1]}, {name} has no INT8"
        if self.converts_weights and not self.mainloop.converts_weights:
            return f"{name} cannot convert the weights, as 4-bit and weight-only experts need"
        if self.converts_weights and self.orientation.tokens_are_m:
            return "a tokenwise tile cannot convert the weights, as 4-bit and weight-only experts need"
        if self.tile.depth < SLICE and self.weights.bits != 4:
            return f"depth={self.tile.depth} is only for 4-bit weights"
        if self.blocks_per_sm > 1 and self.warps.consumers > 1 and self.weights.bits != 4:
            return "two cooperative blocks on an SM are only for 4-bit weights"
        if self.promotes and not self.fits_partial_accs(1, self.tile.tokens):
            return "it leaves no registers for the partial accumulators that FP8 needs"
        if self.smem.stages < _FEWEST_STAGES:
            return f"shared memory cannot hold {_FEWEST_STAGES} of its stages"
        return None
