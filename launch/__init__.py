"""Mixture-of-Experts inference kernels in the CuTe DSL."""

import importlib
from typing import TYPE_CHECKING

from cute_kernels.specs.tile import Tile
from launch import reference as reference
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

__version__ = "0.2.0"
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

if not TYPE_CHECKING:  # or a misspelt name would pass a type check

    def __getattr__(name: str) -> object:
        """Imports `launch.profile` at its first use. Imported ahead, `python -m` would run it twice."""
        if name == "profile":
            return importlib.import_module("launch.profile")
        raise AttributeError(f"module 'launch' has no attribute {name!r}")
