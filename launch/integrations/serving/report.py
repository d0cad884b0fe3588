"""Words the start-up line that says which of a model's layers are ours."""

import itertools
import re
from collections.abc import Iterable, Mapping

_NUMBERED = re.compile(r"(.*?\.)(\d+)(\..*)?")


def _runs(numbers: Iterable[int]) -> str:
    """Returns numbers as "0-2,5"."""
    runs = []
    for _, run in itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0]):
        first, *rest = (number for _, number in run)
        runs.append(f"{first}-{rest[-1]}" if rest else str(first))
    return ",".join(runs)


def _listing(names: Iterable[str]) -> str:
    """Returns layers' names, with those that differ only in their index as one: "layers.{0-47}.mlp"."""
    families: dict[tuple[str, str], list[int]] = {}
    for name in names:
        if parts := _NUMBERED.fullmatch(name):
            families.setdefault((parts[1], parts[3] or ""), []).append(int(parts[2]))
        else:
            families[name, ""] = []
    return ", ".join(
        f"{head}{{{_runs(numbers)}}}{tail}" if numbers else head for (head, tail), numbers in families.items()
    )


def summary(outcomes: Mapping[str, str | None]) -> str:
    """Returns one line, from each layer's name and the reason why it is not ours, or None if it is."""
    layers: dict[str | None, list[str]] = {}
    for name, reason in outcomes.items():
        layers.setdefault(reason, []).append(name)
    ours = layers.pop(None, [])
    line = f"cute-moe runs {len(ours)} of {len(outcomes)} MoE layers"
    line += f": {_listing(ours)}." if ours else "."
    return line + "".join(f" The engine keeps {_listing(names)}: {why}." for why, names in layers.items())
