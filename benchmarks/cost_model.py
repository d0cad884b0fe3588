"""`python -m benchmarks.cost_model`: what the shipped tables recorded of the cost model. It needs no GPU."""

import statistics
from pathlib import Path

from launch.tuning import tables


def main() -> None:
    ratios = [
        entry.measured["cost_model_us"] / entry.measured["us"]
        for path in Path(__file__).resolve().parents[1].glob("profiles/*.json")
        for buckets in tables.read(path).values()
        for entry in buckets.values()
        if entry.measured.get("cost_model_us")
    ]
    mean, worst = statistics.mean(ratios) - 1, max(ratios) - 1
    print(f"Over {len(ratios)} buckets, its pick is {mean:.1%} slower on average, and {worst:.1%} at worst")


if __name__ == "__main__":
    main()
