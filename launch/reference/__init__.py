"""The specification: the library's functions in plain PyTorch, on any device.

It computes in fp32, or in float64 if x, h or the logits are float64, and rounds only its results.
Where the kernels quantise x and h, it also rounds h to x's type, and quantises both as they do.
It synchronises with the host, and the library never calls it in place of a kernel.
"""

from launch.reference.collective import allreduce, quantize
from launch.reference.exchange import all_to_all
from launch.reference.layer import (
    fused_experts,
    fused_moe,
    grouped_gemm1,
    grouped_gemm2,
    route,
    sort_by_expert,
)

__all__ = [
    "all_to_all",
    "allreduce",
    "fused_experts",
    "fused_moe",
    "grouped_gemm1",
    "grouped_gemm2",
    "quantize",
    "route",
    "sort_by_expert",
]
