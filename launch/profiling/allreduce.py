"""Times allreduce strategies. Every rank of a `torchrun` job runs this, and all get the same figures."""

import functools
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, distributed
from torch.nn import functional

from cute_kernels.specs.comm import STRATEGIES
from launch.api.allreduce import allreduce
from launch.api.norm import Norm
from launch.comm.communicator import Communicator
from launch.comm.peers import gather, uuid_of
from launch.ops.flow import reload_tables
from launch.problem.shape import AllreduceShape
from launch.problem.tactic import GROUP, AllreduceTactic
from launch.profiling.profiler import Progress
from launch.profiling.search import ProfileError
from launch.profiling.timer import Call, environment, race
from launch.runtime import driver
from launch.tuning import tables

_CALLS = 8  # in a graph
_ROUNDS = 9  # fixed, since every rank must make as many calls as the others


class Timing(NamedTuple):
    tokens: int
    strategy: str
    us: float
    others_us: dict[str, float]


@contextmanager
def torchrun_group(option: str = "--allreduce") -> Iterator[int]:
    """Yields the rank. Ranks that share a GPU, as in a test, use gloo, since NCCL refuses them."""
    if "LOCAL_RANK" not in os.environ:
        raise ValueError(f"{option} needs a process for each rank: start the command with torchrun")
    if not torch.cuda.is_available():
        raise RuntimeError("there is no GPU to time on")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    store, rank, world = next(distributed.rendezvous("env://"))
    store = distributed.PrefixStore("cute-moe", store)
    store.set(f"gpu {rank}", uuid_of(torch.cuda.current_device()))
    gpus = {store.get(f"gpu {other}") for other in range(world)}
    distributed.init_process_group(
        "nccl" if len(gpus) == world else "gloo", store=store, rank=rank, world_size=world
    )
    try:
        yield rank
    finally:
        distributed.destroy_process_group()


def _communicator(max_tokens: int, hidden: int) -> Communicator:
    comm = Communicator(max_tokens=max_tokens, hidden=hidden)
    if comm._memory is None and not comm._group_can_be_captured():
        raise ProfileError(f"nothing can be timed: the group has no NCCL, and {comm._ranks.no_memory_reason}")
    return comm


def _inputs(tokens: int, hidden: int, dtype: str) -> tuple[Tensor, Norm]:
    """Returns a message of small integers, which every order of summing adds exactly, and a norm."""
    generator = torch.Generator("cuda").manual_seed(distributed.get_rank())
    x = torch.randint(-4, 5, (tokens, hidden), generator=generator, device="cuda").to(getattr(torch, dtype))
    return x, Norm(weight=torch.ones_like(x[0]), residual=torch.zeros_like(x))


def _slowest_rank_us(calls: dict[str, Call], comm: Communicator) -> dict[str, float]:
    times = race([[call] * _CALLS for call in calls.values()], 0, _ROUNDS)
    comm.check()
    return dict(zip(calls, map(max, zip(*gather(None, times), strict=True)), strict=True))


def _time_strategies(comm: Communicator, tokens: int, dtype: str) -> Timing:
    x, norm = _inputs(tokens, comm.hidden, dtype)
    expected = x.float()
    distributed.all_reduce(expected)
    calls: dict[str, Call] = {}
    for strategy in [*STRATEGIES, GROUP] if comm._group_can_be_captured() else STRATEGIES:
        if comm._ranks.can_run(strategy, tokens, comm.hidden):
            total = allreduce(x, comm, norm, strategy=strategy).residual
            if all(gather(None, total is not None and torch.equal(total.float(), expected))):
                calls[strategy] = functools.partial(allreduce, x, comm, norm, strategy=strategy)
    comm.check()
    if not calls:
        raise ProfileError(f"at {tokens} tokens no strategy gives the right sum")
    times = _slowest_rank_us(calls, comm)
    best = min(times, key=times.__getitem__)
    return Timing(tokens, best, times.pop(best), times)


def profile(
    hidden: int, dtype: str, buckets: Sequence[int], out: Path | None, progress: Progress
) -> tuple[list[Timing], list[Path]]:
    """Picks each bucket's strategy for a sum with a residual and a norm. Rank 0 saves the table."""
    if distributed.get_world_size() < 2:
        raise ValueError("one rank has no strategy to choose: use torchrun --nproc-per-node 2 or more")
    key = tables.Key(driver.current_gpu(), AllreduceShape(distributed.get_world_size(), hidden))
    places = tables.destinations(key, out)
    comm, timings = _communicator(max(buckets), hidden), list[Timing]()
    for tokens in buckets:
        progress("Timing", len(timings), len(buckets))
        timings.append(_time_strategies(comm, tokens, dtype))
    progress("Timing", len(timings), len(buckets))
    entries = {
        t.tokens: tables.Entry(AllreduceTactic(t.strategy), {"us": round(t.us, 1), **environment()})
        for t in timings
    }
    paths = gather(None, [tables.save(key, entries, place) for place in places if comm.rank == 0])[0]
    reload_tables()
    return timings, paths


def _separate_steps(x: Tensor, norm: Norm) -> Tensor:
    distributed.all_reduce(x)
    return functional.rms_norm(x + norm.residual, x.shape[1:], norm.weight, norm.eps)  # type: ignore[operator]


def bench(hidden: int, dtype: str, counts: Sequence[int]) -> list[Timing]:
    """Times the fused sum, residual and norm, beside "separate": the group's `all_reduce`, then PyTorch."""
    comm, timings = _communicator(max(counts), hidden), []
    for tokens in counts:
        x, norm = _inputs(tokens, hidden, dtype)
        calls: dict[str, Call] = {"fused": functools.partial(allreduce, x, comm, norm)}
        if comm._group_can_be_captured():
            calls["separate"] = functools.partial(_separate_steps, x.clone(), norm)
        times = _slowest_rank_us(calls, comm)
        timings.append(Timing(tokens, comm.strategy(tokens), times.pop("fused"), times))
    return timings
