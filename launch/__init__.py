"""Mixture-of-Experts inference kernels in the CuTe DSL."""

from cute_kernels.specs.gemm import Tile
from launch.experts import Experts, shard_experts
from launch.layer import explain, fused_experts, fused_moe, route, workspace_size
from launch.planning.tactic import Tactic
from launch.router import Router
from launch.steps import SortedRows, grouped_gemm1, grouped_gemm2, sort_by_expert

__all__ = [
    "Experts",
    "Router",
    "SortedRows",
    "Tactic",
    "Tile",
    "explain",
    "fused_experts",
    "fused_moe",
    "grouped_gemm1",
    "grouped_gemm2",
    "route",
    "shard_experts",
    "sort_by_expert",
    "workspace_size",
]
