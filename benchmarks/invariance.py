"""`python -m benchmarks.invariance`: what `batch_invariant=True` costs."""

from benchmarks.ratios import print_ratios
from launch import fused_experts
from launch.profiling.models import Model
from launch.profiling.timer import Call
from launch.profiling.workload import Workload

TOKENS = [1, 2, 4, 8, 16, 32, 64, 128, 256, 4096]


def contenders(model: Model, tokens: int, workload: Workload) -> list[list[Call]]:
    return [workload.calls(fused_experts, batch_invariant=flag) for flag in (False, True)]


if __name__ == "__main__":
    print_ratios("Time over the default's", contenders, TOKENS)
