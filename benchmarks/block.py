"""`python -m benchmarks.block`: the whole block in one call, beside the best way to join its parts.

The parts are cuBLAS for the router, and the shared expert on a second stream.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import launch
from launch.profiling.models import Model, resolve
from launch.profiling.timer import Call, race
from launch.runtime import driver

MODELS = {
    "DeepSeek-V3, TP 8, block FP8": resolve("deepseek-v3", tp=8, quant="fp8_block", block=True),
    "Qwen3.5-35B-A3B, bf16": resolve("qwen3-next", experts=256, top_k=8, block=True),
}
TOKENS = [1, 2, 4, 8, 16, 64, 256, 512, 1024, 4096, 16384]
_MOST_CALLS = 32  # in a graph. Each has a router and a shared expert of its own, so those are cold too.
_GRAPH_TOKENS = 2048
_PREFILL_TOKENS = 4096  # from here the GPU reaches its power cap, and takes longer to settle


class Block(NamedTuple):
    """One call's arguments."""

    x: Tensor
    experts: launch.Experts
    router: launch.Router
    shared_expert: launch.Experts
    shared_gate: Tensor | None

    def in_one_call(self) -> Tensor:
        x, experts, router, shared, gate = self
        return launch.fused_moe(x, None, experts, router, shared_expert=shared, shared_gate=gate)


class Parts:
    """The ways to make a block from calls that have neither a router's weight nor a shared expert."""

    def __init__(self, block: Block, side: torch.cuda.Stream) -> None:
        self.block, self.side = block, side
        router, tokens = block.router, len(block.x)
        rule = {name: getattr(router, name) for name in ["scoring", "bias", "groups", "top_groups", "scale"]}
        self.router = launch.Router(router.top_k, **rule)
        self.gate_router = launch.Router(1, scoring="sigmoid", renormalize=False)
        self.experts, self.shared = block.experts, block.shared_expert
        self.choices = block.x.new_zeros(tokens, 1, dtype=torch.int32), block.x.new_ones(tokens, 1)

    def _routed(self, shared: Callable[[], Tensor | None]) -> Tensor:
        x, router = self.block.x, self.block.router
        precision: dict[str, Any] = {} if router.round_logits else {"out_dtype": torch.float32}
        logits = torch.mm(x, router.weight.T, **precision)
        return launch.fused_moe(x, logits, self.experts, self.router, shared=shared())

    def _shared_by_our_kernels(self) -> Tensor:
        x, gate = self.block.x, self.block.shared_gate
        if gate is None:
            return launch.fused_experts(x, *self.choices, self.shared)
        return launch.fused_moe(x, functional.linear(x, gate[None]), self.shared, self.gate_router)

    def _shared_by_cublas(self) -> Tensor:
        x, gate = self.block.x, self.block.shared_gate
        first, second = functional.linear(x, self.shared.w13[0]).chunk(2, -1)
        out = functional.linear(functional.silu(first) * second, self.shared.w2[0])
        return out if gate is None else out * torch.sigmoid(functional.linear(x, gate[None]))

    def _fork(self, shared: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Starts the shared expert on the second stream, and returns the function that waits for it."""
        self.side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.side):
            result = shared()

        def join() -> Tensor:
            torch.cuda.current_stream().wait_stream(self.side)
            return result

        return join

    def _beside_the_router(self, shared: Callable[[], Tensor]) -> Tensor:
        return self._routed(self._fork(shared))

    def _beside_the_experts(self, shared: Callable[[], Tensor]) -> Tensor:
        join = self._fork(shared)
        return self._routed(lambda: None).add_(join())

    def ways(self) -> Iterator[Callable[[], Tensor]]:
        kernels = [self._shared_by_our_kernels, *([] if self.shared.quant else [self._shared_by_cublas])]
        for order, shared in itertools.product([self._beside_the_router, self._beside_the_experts], kernels):
            yield partial(order, shared)


def make_blocks(model: Model, experts: launch.Experts, tokens: int) -> list[Block]:
    count = max(2, min(_MOST_CALLS, math.ceil(_GRAPH_TOKENS / tokens)))
    inputs = torch.randn(count, tokens, model.hidden, dtype=torch.bfloat16, device="cuda")
    return [Block(x, experts, model.make_router("cuda"), **model.make_shared("cuda")) for x in inputs]


def ways_by_parts(blocks: list[Block]) -> list[list[Call]]:
    """Returns each way's calls, after checking that it gives what the one call gives."""
    side = torch.cuda.Stream()
    ways = [list(calls) for calls in zip(*(Parts(b, side).ways() for b in blocks), strict=True)]
    expected = blocks[0].in_one_call().float()
    for calls in ways:
        errors = (calls[0]() - expected).norm(dim=1) / expected.norm(dim=1)
        assert errors.median() < 0.02, errors  # a token whose logits are near a tie may go elsewhere
    return ways


def main() -> None:
    print(f"In µs, on {driver.current_gpu().name}\n\n| Block | Tokens | By parts | One call | Speed-up |")
    print("|---" * 5 + "|")
    for name, model in MODELS.items():
        experts = model.make_experts("cuda")
        for tokens in TOKENS:
            blocks = make_blocks(model, experts, tokens)
            seconds = 1.0 if tokens >= _PREFILL_TOKENS else 0.3
            ours, *others = race([[block.in_one_call for block in blocks], *ways_by_parts(blocks)], seconds)
            print(
                f"| {name} | {tokens} | {min(others):.1f} | {ours:.1f} | {min(others) / ours:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
