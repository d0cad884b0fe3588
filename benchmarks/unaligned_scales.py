"""`python -m benchmarks.unaligned_scales`: what it costs that a row of 4-bit scales may start on any byte."""

from dataclasses import replace
from functools import partial

from torch import Tensor

from launch import fused_experts
from launch.profiling.models import resolve
from launch.profiling.timer import race
from launch.profiling.workload import Workload

TOKENS = [1, 64, 4096]
_OFFSET = 2  # bytes. gpt-oss's rows of 90 scales are aligned no better.
_SECONDS = 0.4


def shifted(scales: Tensor | None) -> Tensor:
    assert scales is not None
    return scales.new_empty(_OFFSET + scales.numel())[_OFFSET:].view(scales.shape).copy_(scales)


def main() -> None:
    for tokens in TOKENS:
        batches = Workload(resolve("deepseek-v4-flash-mxfp4", tp=4), tokens, [False]).batches
        aligned = batches[0].experts
        unaligned = replace(aligned, w13_scale=shifted(aligned.w13_scale), w2_scale=shifted(aligned.w2_scale))
        calls = [[partial(fused_experts, *batch[:3], e) for batch in batches] for e in (aligned, unaligned)]
        usual, other = race(calls, _SECONDS)
        print(f"{tokens} tokens: {usual:.1f} µs, and {other / usual - 1:.1%} more with unaligned scales")


if __name__ == "__main__":
    main()
