"""The tcgen05 GEMM with tensor memory and its MMAs in software, so that Hopper can run all the rest of it."""

from dataclasses import dataclass
from typing import ClassVar

from cute_kernels.specs.gemm.spec import GemmSpec

BLOCK_BYTES = 128 * 512 * 4  # of global memory, from the smoothing's address, that stand for tensor memory


@dataclass(frozen=True, kw_only=True)
class EmulatedSpec(GemmSpec):
    entry: ClassVar[str] = "tests.gpu.emulated_kernel:grouped_gemm"
