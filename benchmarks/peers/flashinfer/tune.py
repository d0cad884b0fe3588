"""Searches FlashInfer's tactics again, and rewrites `tactics.json`. Stage with --every-tactic first."""

import itertools
import json

import torch

from benchmarks.peers.contenders.flashinfer import load, prepare
from benchmarks.peers.flashinfer.upstream import MODES, WINNERS, Tactic, read_winners
from benchmarks.peers.workload import SHAPES, TOKENS, Batch, Weights, make_batches, make_weights
from launch.profiling.timer import race

_FINALISTS = 12


def _ranked(
    tactics: list[Tactic], batches: list[Batch], weights: Weights, mode: str, seconds: float
) -> list[Tactic]:
    times = race(
        [[prepare(batch, weights, mode, tactic) for batch in batches] for tactic in tactics], seconds
    )
    return [tactics[i] for i in torch.tensor(times).argsort().tolist()]


def main() -> None:
    if not (space := load()["space"]):
        raise SystemExit("tuning needs `python -m benchmarks.peers.stage --every-tactic`")
    for name, shape in SHAPES.items():
        weights = make_weights(shape, "bf16")
        for tokens, mode in itertools.product(TOKENS, MODES):
            batches = make_batches(shape, tokens)[:8]
            finalists = _ranked(space[f"{name} {tokens}"], batches, weights, mode, 0)[:_FINALISTS]
            best = _ranked(finalists, batches, weights, mode, 2 if tokens > 512 else 0.3)[0]
            winners = read_winners() | {f"{name} {tokens} {mode}": best}
            lines = ",\n".join(
                f" {json.dumps(case)}: {json.dumps(tactic)}" for case, tactic in winners.items()
            )
            WINNERS.write_text(f"{{\n{lines}\n}}\n")
            print(name, tokens, mode, best, flush=True)


if __name__ == "__main__":
    main()
