"""`python -m benchmarks.peers.report`: tables in Markdown, and a plot, of what `measure` saved."""

import json
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import typer

from benchmarks.peers.contenders import OURS
from launch.profiling import plot
from launch.profiling.timer import Ceilings
from launch.profiling.workload import Demand

_ADDING = f"{OURS}/nondeterministic"
_TITLES = {
    OURS: OURS,
    _ADDING: "deterministic=False",
    "flashinfer": "FlashInfer",
    "vllm": "vLLM",
    "deepgemm": "DeepGEMM",
    "triton_kernels": "triton_kernels",
    "humming": "Humming",
    "marlin": "Marlin",
}
_GROUPS = {
    "One token": range(1, 2),
    "From 2 to 64": range(2, 65),
    "Up to 64": range(1, 65),
    "From 512": range(512, 2**31),
}


class Case(NamedTuple):
    shape: str
    tokens: int
    floor_us: float
    us: dict[str, float]  # a peer has the time of its fastest correct variant

    def speed_up(self, name: str) -> float | None:
        peers = [us for other, us in self.us.items() if not other.startswith(OURS)]
        return min(peers) / self.us[name] if peers and name in self.us else None


def cases_of(rows: list[dict[str, Any]], ceilings: Ceilings) -> list[Case]:
    cases: dict[tuple[str, int], Case] = {}
    for row in rows:
        if "us" in row and "failure" not in row:
            key, floor_us = (
                (row["shape"], row["tokens"]),
                Demand(row["bytes"], row["flops"]).floor_us(ceilings),
            )
            times = cases.setdefault(key, Case(*key, floor_us, {})).us
            name = row["contender"] if row["contender"] == _ADDING else row["contender"].partition("/")[0]
            times[name] = min(row["us"], times.get(name, row["us"]))
    return list(cases.values())


def _print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|")


def _time(us: float | None) -> str:
    return "-" if us is None else f"{us:.{int(us < 1000)}f}"


def _print_table(cases: list[Case]) -> None:
    names = [name for name in _TITLES if any(name in case.us for case in cases)]
    _print_row("Layer", "Tokens", "Floor", *(_TITLES[name] for name in names), "Speed-up")
    print("|---" * (len(names) + 4) + "|")
    for case in cases:
        times, gain = [case.floor_us, *map(case.us.get, names)], case.speed_up(OURS)
        _print_row(case.shape, case.tokens, *map(_time, times), f"{gain:.2f}" if gain else "-")
    print()
    for name in [OURS, _ADDING]:
        for group, counts in _GROUPS.items():
            if gains := [gain for case in cases if case.tokens in counts and (gain := case.speed_up(name))]:
                mean = statistics.geometric_mean(gains)
                print(f"- {_TITLES[name]}, {group.lower()}: {mean:.3f} times, and {min(gains):.3f} at worst")


def main(measured: Path, plot_file: Path | None = None) -> None:
    rows = [json.loads(line) for line in measured.read_text().splitlines()]
    settings = [row for row in rows if "gpu" in row]
    panels: dict[str, plot.Curves] = {}
    for setting in settings:
        form, ceilings = setting["format"], Ceilings(setting["read_tbps"], setting["matmul_tflops"])
        cases = cases_of([row for row in rows if row["format"] == form], ceilings)
        print(f"\n{setting}\n")
        _print_table(cases)
        for case in cases:
            curves = panels.setdefault(f"{case.shape}, {form}", defaultdict(dict))
            for name, us in case.us.items():
                curves[_TITLES[name]][case.tokens] = us / case.floor_us
    for row in rows:
        if "failure" in row:
            print("Failed:", *(row[key] for key in ["format", "shape", "tokens", "contender", "failure"]))
    if plot_file:
        plot.draw(dict(sorted(panels.items())), plot_file, settings[0]["gpu"], columns=len(settings))


if __name__ == "__main__":
    typer.run(main)
