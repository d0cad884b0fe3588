"""`python -m benchmarks.routing`: the time of routing and sorting, alone, beside that of the layer."""

import functools
import itertools

import torch

from benchmarks.ratios import LAYERS
from launch import Experts, Router, fused_moe, route, sort_by_expert
from launch.profiling.models import Model, resolve
from launch.profiling.timer import race


def compare(model: Model, experts: Experts, router: Router, tokens: int) -> list[float]:
    """Returns the µs of the sort, of routing and the sort, and of the layer."""
    x = torch.randn(tokens, model.hidden, dtype=torch.bfloat16, device=experts.w2.device)
    logits = torch.randn(tokens, model.experts, device=x.device)
    sort = functools.partial(sort_by_expert, *route(logits, router), experts)
    steps = race([[sort] * 50, [lambda: sort_by_expert(*route(logits, router), experts)] * 50], 0.02)
    return steps + race([[functools.partial(fused_moe, x, logits, experts, router)] * 2], 0.15)


def main(device: str = "cuda") -> None:
    print("| Layer | Tokens | Sort, µs | Routing and sort, µs | Layer, µs | Shares |\n" + "|---" * 6 + "|")
    for quant, (name, tp) in itertools.product([None, "fp8_block"], LAYERS.items()):
        model = resolve(name, tp=tp, quant=quant)
        experts, router = model.make_experts(device), model.make_router(device)
        for tokens in [512, 4096, 16384]:
            sort, both, layer = compare(model, experts, router, tokens)
            times = f"{sort:.1f} | {both:.1f} | {layer:.0f} | {sort / layer:.1%}, {both / layer:.1%}"
            print(f"| {name}, {quant or 'bf16'} | {tokens} | {times} |", flush=True)


if __name__ == "__main__":
    main()
