"""What a schedule needs to know about a GPU."""

from typing import NamedTuple

from cute_kernels.specs.gemm.traits import ARCHITECTURES

_RESIDENT_L2_BYTES = 16 * 2**20  # measured on Hopper. Blackwell's L2 is larger, and has not been measured.


class Gpu(NamedTuple):
    name: str
    arch: str
    sms: int

    @property
    def resident_l2_bytes(self) -> int:
        """Returns the bytes that stay in L2 while weights stream past them."""
        return _RESIDENT_L2_BYTES

    def expect_supported(self) -> "Gpu":
        if self.arch not in ARCHITECTURES:
            raise RuntimeError(
                f"{self.name} is {self.arch[:-1]}; cute-moe needs sm_90 (Hopper), sm_100 or sm_103 "
                "(Blackwell)"
            )
        return self


# What is planned for where there is no GPU.
H100 = Gpu("NVIDIA H100 80GB HBM3", "sm_90a", 132)
B200 = Gpu("NVIDIA B200", "sm_100a", 148)
B300 = Gpu("NVIDIA B300", "sm_103a", 148)
