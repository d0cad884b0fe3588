"""`python -m benchmarks.host_time`: µs of host time for an eager call, at Qwen3-30B-A3B's size."""

from functools import partial

import torch

from launch import MoeLayer, fused_experts, fused_moe, route
from launch.integrations import vllm
from launch.profiling.benchmark import host_us
from launch.profiling.models import resolve

TOKENS = [1, 64, 4096]


def main(device: str = "cuda") -> None:
    model = resolve("qwen3-30b-a3b")
    experts, router = model.make_experts(device), model.make_router(device)
    print(
        "| Tokens | `fused_experts` | `fused_moe` | `MoeLayer` | With vLLM's arguments |\n" + "|---" * 5 + "|"
    )
    for tokens in TOKENS:
        x = torch.randn(tokens, model.hidden, dtype=torch.bfloat16, device=device)
        logits = torch.randn(tokens, model.experts, device=device)
        ids, weights = route(logits, router)
        calls = [
            partial(fused_experts, x, ids, weights, experts),
            partial(fused_moe, x, logits, experts, router),
            partial(MoeLayer(experts, router), x, logits),
            partial(vllm.fused_experts, x, experts.w13, experts.w2, weights, ids),
        ]
        with torch.inference_mode():
            print(f"| {tokens} | {' | '.join(f'{host_us(call):.1f}' for call in calls)} |", flush=True)


if __name__ == "__main__":
    main()
