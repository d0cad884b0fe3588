"""Chooses a layer's tactic: from a table if there is one, or else by the cost model."""

import functools
import logging
from dataclasses import dataclass, replace
from pathlib import Path

from cute_kernels.specs.tile import Tile
from launch.problem.gpu import Gpu
from launch.problem.layer import Constraints
from launch.problem.routing import MAX_ROWS
from launch.problem.shape import AllreduceShape, LayerShape
from launch.problem.tactic import Tactic
from launch.scheduling.schedule import Schedule
from launch.scheduling.tiles import resolve_tile
from launch.tuning import cost, tables
from launch.tuning.space import BUCKETS, bucket_of, default_tiles, nearby_bucket, reach_ends, unproven_tiles


@dataclass(frozen=True)
class Choice:
    """A tactic, and why it was chosen."""

    tactic: Tactic
    bucket: int  # the token count that the tactic was chosen for
    table: Path | None  # the file it is from, or None if the cost model chose it
    reason: str
    schedule: Schedule | None = None  # of a call that uses it

    def __str__(self) -> str:
        return f"{self.tactic}: {self.reason}" + (f"\n{self.schedule}" if self.schedule else "")


_tables = functools.cache(tables.read_all)


def forget_tables() -> None:
    _tables.cache_clear()


@functools.lru_cache(maxsize=4096)
def _modelled(gpu: Gpu, shape: LayerShape, bucket: int) -> Tactic:
    gemm1, gemm2 = cost.rank_tiles(gpu, shape, bucket, default_tiles(gpu, shape))
    return Tactic(gemm1=gemm1[0], gemm2=gemm2[0], decode=cost.prefers_decode(shape, bucket))


def _measured(gpu: Gpu, shape: LayerShape) -> dict[int, tuple[tables.Entry, Path]]:
    """Returns a layer's buckets. If it has none with its shared expert, those without it serve."""
    found = _tables()
    return found.get(tables.Key(gpu, shape)) or found.get(
        tables.Key(gpu, shape._replace(shared_expert=False)), {}
    )


def _fastest(gpu: Gpu, shape: LayerShape, tokens: int) -> Choice:
    buckets = _measured(gpu, shape)
    if bucket := nearby_bucket(tokens, buckets):
        entry, path = buckets[bucket]
        return Choice(entry.tactic, bucket, path, f"the fastest measured at {bucket} tokens, in {path}")
    bucket = bucket_of(tokens)
    lacking = f"a bucket near {tokens} tokens for this layer" if buckets else "this layer"
    reason = (
        f"the cost model's pick for {bucket} tokens, since no table has {lacking} on {gpu.name}; "
        "`python -m launch.profile` measures one"
    )
    return Choice(_modelled(gpu, shape, bucket), bucket, None, reason)


def _invariant_tile(gpu: Gpu, shape: LayerShape, choice: Choice, gemm: str) -> Tile:
    """Returns a tile with the mainloop of the longest calls, since each mainloop rounds in its own way."""

    def mainloop_of(tactic: Tactic) -> str:
        return resolve_tile(gpu, getattr(tactic, gemm), shape.operands).mainloop

    wanted = mainloop_of(_fastest(gpu, shape, MAX_ROWS).tactic)
    measured = _measured(gpu, shape)
    by_distance = sorted(measured, key=lambda bucket: max(bucket / choice.bucket, choice.bucket / bucket))
    tactics = [
        choice.tactic,
        _modelled(gpu, shape, bucket_of(choice.bucket)),
        *(measured[n][0].tactic for n in by_distance),
    ]
    tile: Tile = getattr(next(tactic for tactic in tactics if mainloop_of(tactic) == wanted), gemm)
    return tile


def choose(gpu: Gpu, shape: LayerShape, tokens: int, batch_invariant: bool = False) -> Choice:
    """Returns the fastest tactic. If `batch_invariant`, it gives a row the same bits at every count."""
    choice = _fastest(gpu, shape, tokens)
    if not batch_invariant:
        return choice
    gemm1, gemm2 = (_invariant_tile(gpu, shape, choice, gemm) for gemm in ("gemm1", "gemm2"))
    return replace(
        choice, tactic=Tactic(gemm1=gemm1, gemm2=gemm2), reason=f"batch invariant, from {choice.reason}"
    )


@functools.cache
def _advise_once(gpu: Gpu) -> None:
    logging.getLogger("launch").warning(
        "cute-moe is using its slower, portable kernels on %s. `python -m launch.profile` checks the tcgen05 "
        "ones for your layer, and later calls use those that passed.",
        gpu.name,
    )


def tactic_for(gpu: Gpu, shape: LayerShape, tokens: int, constraints: Constraints) -> Tactic:
    """Returns the tactic that a call will use."""
    if constraints.tactic:
        return constraints.tactic
    choice = choose(gpu, shape, tokens, constraints.batch_invariant)
    if choice.table is None and unproven_tiles(gpu, shape):
        _advise_once(gpu)
    return choice.tactic


def boundaries(gpu: Gpu, shape: LayerShape) -> set[int]:
    """Returns every token count after which `choose` may give another tactic."""
    return {*BUCKETS, *reach_ends(_measured(gpu, shape))}


def measured_strategies(gpu: Gpu, shape: AllreduceShape) -> dict[int, str]:
    """Returns each bucket's fastest strategy, which is none if this allreduce has not been profiled."""
    buckets = _tables().get(tables.Key(gpu, shape), {})
    return {tokens: entry.tactic.strategy for tokens, (entry, _) in buckets.items()}
