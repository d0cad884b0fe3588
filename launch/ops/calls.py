"""The op of each public call."""

from launch.ops import results
from launch.ops.op import Op
from launch.problem import steps
from launch.problem.allreduce import AllreduceOptions, check_allreduce
from launch.problem.layer import LayerOptions, check_layer
from launch.problem.routing import RouterOptions
from launch.problem.weights import ExpertOptions

FUSED_EXPERTS = Op("fused_experts", LayerOptions, check_layer, results.of_layer)
FUSED_MOE = Op("fused_moe", LayerOptions, check_layer, results.of_layer)
ALLREDUCE = Op("allreduce", AllreduceOptions, check_allreduce, results.of_allreduce)
ROUTE = Op("route", RouterOptions, steps.check_route, results.of_route)
SORT = Op("sort_by_expert", ExpertOptions, steps.check_sort, results.of_sort)
GEMM1 = Op("grouped_gemm1", steps.GemmOptions, steps.check_gemm1, results.of_gemm1)
GEMM2 = Op("grouped_gemm2", steps.GemmOptions, steps.check_gemm2, results.of_gemm2)
