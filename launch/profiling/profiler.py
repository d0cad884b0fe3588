"""Measures the best tactic of each token bucket, and saves the table."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from cute_kernels.specs.tile import Tile
from launch.arguments.checks import expect_integer
from launch.ops.flow import reload_tables
from launch.problem.gpu import H100, Gpu
from launch.problem.shape import LayerShape
from launch.problem.tactic import Tactic
from launch.profiling import kernels, timer
from launch.profiling.models import Model
from launch.profiling.referee import Referee
from launch.profiling.search import ProfileError, search
from launch.runtime import compiler, driver
from launch.runtime.worker import Worker, WorkerError
from launch.tuning import cost, selection, tables
from launch.tuning.space import default_tiles, unproven_tiles

Progress = Callable[[str, int, int], None]  # a phase's name, its steps done, and its steps
_CANDIDATES = 8  # of each GEMM, in each bucket


@dataclass(frozen=True)
class BucketResult:
    """One bucket's winner. Its figures are None if nothing was timed."""

    tokens: int
    tactic: Tactic
    us: float | None = None
    floor_us: float | None = None
    cost_model_us: float | None = None  # the time of the tactic that is used without a table
    tflops: float | None = None
    tbps: float | None = None

    @property
    def over_floor(self) -> float | None:
        return self.us / self.floor_us if self.us and self.floor_us else None


@dataclass(frozen=True)
class Profile:
    gpu: str | None  # None if there was no GPU to time on
    results: list[BucketResult]
    table: Path | None
    copies: tuple[Path, ...] = ()  # in a checkout, the same table in the user's folder


def check_buckets(buckets: Iterable[int]) -> list[int]:
    buckets = list(buckets)
    if not buckets:
        raise ValueError("no token counts were given")
    for tokens in buckets:
        expect_integer("a token count", tokens, 1)
    return sorted(set(buckets))


def _candidates(gpu: Gpu, shape: LayerShape, tokens: int) -> list[list[Tile]]:
    """Returns the tiles to try for each GEMM. The first is the one that is used without a table."""
    ranked = cost.rank_tiles(gpu, shape, tokens, default_tiles(gpu, shape))
    if not unproven_tiles(gpu, shape):
        return [tiles[:_CANDIDATES] for tiles in ranked]
    others = cost.rank_tiles(gpu, shape, tokens, unproven_tiles(gpu, shape))
    return [tiles[: _CANDIDATES // 2] + more for tiles, more in zip(ranked, others, strict=True)]


def _compile(model: Model, tactics: list[Tactic], gpu: Gpu, progress: Progress) -> None:
    specs = kernels.for_tactics(model, tactics, gpu)
    major = driver.cuda_version() // 1000 if torch.cuda.is_available() else None
    compiler.binaries(specs, gpu.arch, lambda done, total: progress("Compiling", done, total), major)


def _entry(result: BucketResult) -> tables.Entry:
    measured: dict[str, Any] = {
        name: round(value, 1)
        for name in ["us", "floor_us", "cost_model_us"]
        if (value := getattr(result, name)) is not None
    }
    return tables.Entry(result.tactic, measured | timer.environment())


def run(model: Model, buckets: Iterable[int], out: Path | None, progress: Progress) -> Profile:
    buckets, shape, timed = check_buckets(buckets), model.shape, torch.cuda.is_available()
    if out is not None and not timed:
        raise ValueError(f"there is no GPU to time on, so no table can be written to {out}")
    gpu = driver.current_gpu() if timed else H100
    key = tables.Key(gpu, shape)
    places = tables.destinations(key, out) if timed else []

    candidates = {n: _candidates(gpu, shape, n) for n in buckets}
    pairs = [Tactic(gemm1=a, gemm2=b) for tiles in candidates.values() for a, b in zip(*tiles, strict=True)]
    decodes = {n: cost.prefers_decode(shape, n) for n in buckets if shape.can_decode(n)}
    if decodes:
        pairs.append(replace(pairs[0], decode=True))
    try:
        _compile(model, list(dict.fromkeys(pairs)), gpu, progress)
    except compiler.CompileError as error:
        if not timed:
            raise
        warnings.warn(f"some candidates will be left out: {error}", stacklevel=1)
    if not timed:
        return Profile(None, [BucketResult(n, selection.choose(gpu, shape, n).tactic) for n in buckets], None)

    results, ceilings = list[BucketResult](), None
    with Worker() as worker:
        for tokens in buckets:
            progress("Timing", len(results), len(buckets))
            try:
                referee = Referee(worker, torch.cuda.current_device(), model, tokens)
                ceilings = ceilings or referee.ceilings()
                gemm1_tiles, gemm2_tiles = candidates[tokens]
                tactic, us, model_us = search(referee, gemm1_tiles, gemm2_tiles, decodes.get(tokens))
                disturbance = referee.disturbance()
            except (WorkerError, ProfileError) as error:
                kept = "the smaller buckets were saved" if results else "nothing was saved"
                raise ProfileError(f"at {tokens} tokens ({kept}): {error}") from error
            for loser, reason in referee.rejected.items():
                warnings.warn(f"at {tokens} tokens, {loser} was left out: {reason}", stacklevel=1)
            if disturbance:
                warnings.warn(
                    f"at {tokens} tokens, {disturbance}. Profile again when it is idle", stacklevel=1
                )
            demand = referee.demand
            rates = demand.flops / us / 1e6, demand.bytes / us / 1e6
            results.append(BucketResult(tokens, tactic, us, demand.floor_us(ceilings), model_us, *rates))
            paths = [tables.save(key, {tokens: _entry(results[-1])}, place) for place in places]
            reload_tables()
    progress("Timing", len(results), len(buckets))
    return Profile(gpu.name, results, paths[0], tuple(paths[1:]))
