"""`python -m benchmarks.host_time`: the host's time for an eager call, at Qwen3-30B-A3B's size."""

import random
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

from launch import MoeLayer, fused_experts, fused_moe, route
from launch.integrations import vllm
from launch.profiling.benchmark import host_us
from launch.profiling.models import resolve

TOKENS = [1, 64, 4096]
MANY_COUNTS = 6000


def seconds_of(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def print_repeats(layer: MoeLayer, all_x: torch.Tensor, all_logits: torch.Tensor) -> None:
    experts, router = layer.experts, layer.router
    print(
        "| Tokens | `fused_experts` | `fused_moe` | `MoeLayer` | With vLLM's arguments |\n" + "|---" * 5 + "|"
    )
    for tokens in TOKENS:
        x, logits = all_x[:tokens], all_logits[:tokens]
        ids, weights = route(logits, router)
        calls = [
            partial(fused_experts, x, ids, weights, experts),
            partial(fused_moe, x, logits, experts, router),
            partial(layer, x, logits),
            partial(vllm.fused_experts, x, experts.w13, experts.w2, weights, ids),
        ]
        print(f"| {tokens} | {' | '.join(f'{host_us(call):.1f}' for call in calls)} |", flush=True)


def print_many_counts(layer: MoeLayer, x: torch.Tensor, logits: torch.Tensor) -> None:
    experts, router = layer.experts, layer.router
    counts = random.Random(0).sample(range(1, MANY_COUNTS + 1), MANY_COUNTS)
    calls = [partial(fused_moe, x[:count], logits[:count], experts, router) for count in counts]
    for visit in ["first", "second"]:
        times = [1e6 * seconds_of(call) for call in calls]
        figures = f"median {statistics.median(times):.0f} µs, mean {statistics.mean(times):.0f} µs"
        print(f"The {visit} call with each of {MANY_COUNTS} token counts: {figures}", flush=True)


@torch.inference_mode()
def main(device: str = "cuda") -> None:
    model = resolve("qwen3-30b-a3b")
    layer = MoeLayer(model.make_experts(device), model.make_router(device))
    x = torch.randn(MANY_COUNTS, model.hidden, dtype=torch.bfloat16, device=device)
    logits = torch.randn(MANY_COUNTS, model.experts, device=device)
    print(f"The process's first call: {seconds_of(partial(layer, x[:64], logits[:64])):.2f} s")
    layer.warm_up(MANY_COUNTS, x, logits)
    print_repeats(layer, x, logits)
    print_many_counts(layer, x, logits)


if __name__ == "__main__":
    main()
