"""Mixture-of-Experts inference kernels in the CuTe DSL."""

from cute_kernels.specs.tile import Tile
from launch.checkpoints import quantize_experts, shard_experts
from launch.collective import allreduce
from launch.comm.communicator import Communicator
from launch.experts import Experts
from launch.layer import explain, fused_experts, fused_moe, route, workspace_size
from launch.module import MoeLayer
from launch.norm import ExpertOutputs, Norm, Normed
from launch.planning.tactic import Tactic
from launch.quantized import Quantized
from launch.router import Router
from launch.steps import SortedRows, grouped_gemm1, grouped_gemm2, sort_by_expert

__all__ = [
    "Communicator",
    "ExpertOutputs",
    "Experts",
    "MoeLayer",
    "Norm",
    "Normed",
    "Quantized",
    "Router",
    "SortedRows",
    "Tactic",
    "Tile",
    "allreduce",
    "explain",
    "fused_experts",
    "fused_moe",
    "grouped_gemm1",
    "grouped_gemm2",
    "quantize_experts",
    "route",
    "shard_experts",
    "sort_by_expert",
    "workspace_size",
]
