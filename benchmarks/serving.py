"""Times whole vLLM runs, ours beside stock: `python -m benchmarks.serving [MODEL ...]`.

Each engine is a process of its own, with vLLM's default compilation and random weights. As many start at once
as fit in the GPU. They are then timed one at a time, in alternating rounds.
"""

import json
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import torch
import typer

from benchmarks.serving_engine import CASES, MODELS, REPLY

ENGINE_GIB = 4  # for an engine's cache, activations and graphs
USABLE_MEMORY = 0.97


class Engine:
    def __init__(self, model: str, is_ours: bool, layers: int) -> None:
        self.model, self.is_ours = model, is_ours
        self.times: dict[str, list[float]] = {case: [] for case in CASES}
        environment = os.environ | {"CUTE_MOE": str(int(is_ours)), "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        command = [sys.executable, "-m", "benchmarks.serving_engine", model, str(layers)]
        self._process = subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def _reply(self) -> Any:
        for line in self._process.stdout:
            if line.startswith(REPLY):
                return json.loads(line.removeprefix(REPLY))
            print(line, end="", file=sys.stderr)
        raise RuntimeError(f"the engine for {self.model} has ended")

    def wait_until_ready(self) -> None:
        self.backend = self._reply()

    def measure(self) -> None:
        print(file=self._process.stdin, flush=True)
        for case, seconds in self._reply().items():
            self.times[case].append(seconds)

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()

    def milliseconds(self, case: str) -> float:
        return 1e3 * statistics.median(self.times[case])


def groups_that_fit(models: list[str], layers: int, gibibytes: float) -> Iterator[list[tuple[str, bool]]]:
    """Yields the engines in groups that can share the GPU."""
    sizes = {model: MODELS[model].with_at_most(layers).gibibytes + ENGINE_GIB for model in models}
    group: list[tuple[str, bool]] = []
    for engine in [(model, is_ours) for model in models for is_ours in (False, True)]:
        if group and sum(sizes[model] for model, _ in [*group, engine]) > gibibytes:
            yield group
            group = []
        group.append(engine)
    yield group


def report(stock: Engine, ours: Engine) -> None:
    print(f"{ours.model}: {ours.backend} beside {stock.backend}")
    for case in CASES:
        theirs, mine = stock.milliseconds(case), ours.milliseconds(case)
        print(
            f"  {case:>24}: {mine:8.3f} ms, stock {theirs:8.3f} ms, {theirs / mine:.2f} times as fast",
            flush=True,
        )


def main(
    models: Annotated[list[str] | None, typer.Argument()] = None, layers: int = 48, rounds: int = 5
) -> None:
    """Cuts each model to at most so many layers, at its full width."""
    gpu, stocks = torch.cuda.get_device_properties(0), {}
    print(f"{gpu.name}, at most {layers} layers", flush=True)
    for group in groups_that_fit(models or list(MODELS), layers, USABLE_MEMORY * gpu.total_memory / 2**30):
        engines = [Engine(*engine, layers) for engine in group]
        try:
            for engine in engines:
                engine.wait_until_ready()
            for engine in engines * rounds:
                engine.measure()
        finally:
            for engine in engines:
                engine.stop()
        for engine in engines:
            if engine.is_ours:
                report(stocks[engine.model], engine)
            else:
                stocks[engine.model] = engine


if __name__ == "__main__":
    typer.run(main)
