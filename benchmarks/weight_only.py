"""`python -m benchmarks.weight_only`: `input_quant="none"` beside the default, on the same FP8 weights."""

from dataclasses import replace
from functools import partial

from benchmarks.ratios import print_ratios
from launch import fused_experts
from launch.profiling.models import Model
from launch.profiling.timer import Call
from launch.profiling.workload import Workload

TOKENS = [1, 8, 64, 512, 4096]


def contenders(model: Model, tokens: int, workload: Workload) -> list[list[Call]]:
    batches = [
        batch._replace(experts=replace(batch.experts, input_quant="none")) for batch in workload.batches
    ]
    return [workload.calls(fused_experts), [partial(fused_experts, *batch) for batch in batches]]


if __name__ == "__main__":
    print_ratios("Time over that with quantised activations", contenders, TOKENS, ["fp8_block"])
