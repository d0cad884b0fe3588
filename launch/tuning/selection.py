"""Chooses a call's tactic: from a table if there is one, or else by the cost model."""

import functools
import logging
from dataclasses import dataclass
from pathlib import Path

from launch.planning.calls import Chooser
from launch.planning.operand import expect_type
from launch.planning.tactic import AllreduceShape, Gpu, LayerShape, Tactic
from launch.runtime.dispatch import forget_plans
from launch.tuning import cost, tables
from launch.tuning.space import BUCKETS, bucket_of, nearby_bucket, reach, tiles_for


@dataclass(frozen=True)
class Choice:
    tactic: Tactic
    bucket: int  # the token count that the tactic was chosen for
    table: Path | None  # the file it is from, or None if the cost model chose it
    reason: str

    def __str__(self) -> str:
        return f"{self.tactic}: {self.reason}"


_tables = functools.cache(tables.read_all)


def reload_tables() -> None:
    _tables.cache_clear()
    forget_plans()


def choose(gpu: Gpu, shape: LayerShape, tokens: int) -> Choice:
    buckets = _tables().get(tables.Key(gpu, shape), {})
    if bucket := nearby_bucket(tokens, buckets):
        entry, path = buckets[bucket]
        return Choice(entry.tactic, bucket, path, f"the fastest measured at {bucket} tokens, in {path}")
    bucket = bucket_of(tokens)
    firsts, seconds = cost.rank_tiles(gpu, shape, bucket, tiles_for(shape, gpu.mainloop))
    lacking = f"a bucket near {tokens} tokens for this layer" if buckets else "this layer"
    reason = (
        f"the cost model's pick for {bucket} tokens, since no table has {lacking} on {gpu.name}; "
        "`python -m launch.profile` measures one"
    )
    tactic = Tactic(gemm1=firsts[0], gemm2=seconds[0], decode=cost.prefers_decode(shape, bucket))
    return Choice(tactic, bucket, None, reason)


def boundaries(gpu: Gpu, shape: LayerShape) -> set[int]:
    """Returns every token count after which `choose` may give another tactic."""
    measured = _tables().get(tables.Key(gpu, shape), {})
    return {*BUCKETS, *(end for n in measured for end in (reach(n).start - 1, n, reach(n).stop - 1))}


def measured_strategies(gpu: Gpu, shape: AllreduceShape) -> dict[int, str]:
    """By bucket. It is empty if this allreduce has not been profiled."""
    buckets = _tables().get(tables.Key(gpu, shape), {})
    return {tokens: entry.tactic.strategy for tokens, (entry, _) in buckets.items()}


@functools.cache
def _advise_once(gpu: Gpu) -> None:
    logging.getLogger("launch").warning(
        "cute-moe is using its slower, portable kernels on %s. `python -m launch.profile` checks the tcgen05 "
        "ones for your layer, and later calls use those that passed.",
        gpu.name,
    )


def _best(gpu: Gpu, shape: LayerShape, tokens: int) -> Tactic:
    choice = choose(gpu, shape, tokens)
    if gpu.has_tcgen05(shape.format) and choice.table is None:
        _advise_once(gpu)
    return choice.tactic


def given_or_best(tactic: Tactic | None) -> Tactic | Chooser:
    if tactic is None:
        return _best
    expect_type("tactic", tactic, Tactic)
    return tactic
