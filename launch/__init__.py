"""Mixture-of-Experts inference kernels in the CuTe DSL."""

import importlib
from typing import TYPE_CHECKING

from cute_kernels.specs.tile import Tile
from launch import reference as reference
from launch.api.allreduce import allreduce
from launch.api.experts import Experts
from launch.api.layer import fused_experts, fused_moe
from launch.api.module import MoeLayer
from launch.api.norm import ExpertOutputs, Norm, Normed
from launch.api.quantized import Quantized
from launch.api.queries import explain, workspace_size
from launch.api.router import Router
from launch.api.steps import SortedRows, grouped_gemm1, grouped_gemm2, route, sort_by_expert
from launch.comm.all_to_all import AllToAll
from launch.comm.communicator import Communicator
from launch.problem.tactic import Tactic
from launch.weights.load.layer import load_layer
from launch.weights.quantize import quantize_experts
from launch.weights.shard import shard_experts

__version__ = "0.2.0"
__all__ = [
    "AllToAll",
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
    "load_layer",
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
