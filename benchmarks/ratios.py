"""Prints one way to run a layer over another, for four layers and several token counts."""

import itertools
from collections.abc import Callable, Sequence

from launch.profiling.models import Model, resolve
from launch.profiling.timer import Call, race
from launch.profiling.workload import Workload
from launch.runtime import driver

LAYERS = {"qwen3-30b-a3b": 1, "mixtral-8x7b": 2, "deepseek-v3": 8, "llama4-maverick": 8}  # and their TP
_SECONDS = 0.1

Contenders = Callable[[Model, int, Workload], list[list[Call]]]  # the usual way's calls, then the other's


def print_ratios(
    title: str,
    contenders: Contenders,
    counts: Sequence[int],
    quants: Sequence[str | None] = (None, "fp8_block"),
) -> None:
    print(f"{title}, on {driver.current_gpu().name}\n\n| Layer | {' | '.join(map(str, counts))} |")
    print("|---" * (1 + len(counts)) + "|")
    for quant, (name, tp) in itertools.product(quants, LAYERS.items()):
        model, ratios = resolve(name, tp=tp, quant=quant), []
        for tokens in counts:
            usual, other = race(contenders(model, tokens, Workload(model, tokens, [True, False])), _SECONDS)
            ratios.append(f"{other / usual:.2f}")
        print(f"| {name}, {quant or 'bf16'} | {' | '.join(ratios)} |", flush=True)
