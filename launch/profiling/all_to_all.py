"""Times a layer behind an all-to-all. Every rank of a `torchrun` job runs this, and gets the same figures."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, distributed

from launch.api.experts import Experts
from launch.api.module import MoeLayer
from launch.comm.all_to_all import AllToAll
from launch.comm.peers import gather, has_nccl
from launch.profiling.models import Model
from launch.profiling.timer import Call, race

_CALLS = 4  # in a round
_ROUNDS = 9  # fixed, since every rank must make as many calls as the others
# Later versions of torch have renamed these.
_all_gather = getattr(distributed, "all_gather_single", distributed.all_gather_into_tensor)
_reduce_scatter = getattr(distributed, "reduce_scatter_single", distributed.reduce_scatter_tensor)


class Timing(NamedTuple):
    """The slowest rank's µs for each call."""

    tokens: int  # of each rank
    exact_us: float
    fixed_us: float
    fixed_graph_us: float | None = None  # None if the group has no NCCL
    all_gather_graph_us: float | None = None


def over_ranks(model: Model, world: int) -> Model:
    """Returns one rank's part of the layer, if so many share its experts."""
    if model.ep not in (1, world):
        raise ValueError(
            f"--ep {model.ep}, but --all-to-all splits the experts over torchrun's {world} ranks"
        )
    if model.experts % world:
        raise ValueError(f"--all-to-all needs ranks that divide the {model.experts} experts, but has {world}")
    return dataclasses.replace(model, ep=world)


def _own_experts(model: Model) -> Experts:
    """Returns random weights for this rank's run of the experts."""
    experts = model.make_experts("cuda")
    if experts.expert_map is None:
        return experts
    return dataclasses.replace(
        experts, expert_map=experts.expert_map.roll(distributed.get_rank() * len(experts.w2))
    )


def _by_all_gather(layer: MoeLayer, *inputs: Tensor) -> Tensor:
    """Runs the same layer with every token on every rank."""
    gathered = [own.new_empty(distributed.get_world_size() * len(own), own.shape[1]) for own in inputs]
    for whole, own in zip(gathered, inputs, strict=True):
        _all_gather(whole, own)
    out = torch.empty_like(inputs[0])
    _reduce_scatter(out, layer(*gathered))
    return out


def _eager_us(call: Call) -> float:
    """Returns the median µs of a call by the host's clock, with the first third of the rounds left out."""
    times = []
    for _ in range(_ROUNDS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(_CALLS):
            call()
        torch.cuda.synchronize()
        times.append(1e6 * (time.perf_counter() - start) / _CALLS)
    return statistics.median(times[_ROUNDS // 3 :])


@torch.no_grad()
def bench(model: Model, counts: Sequence[int]) -> list[Timing]:
    """Times both modes with random logits, beside an all-gather and a reduce-scatter around the layer."""
    torch.manual_seed(0)
    router, shared_expert = model.make_router("cuda"), model.make_shared("cuda")
    torch.manual_seed(1 + distributed.get_rank())
    layer, timings = MoeLayer(_own_experts(model), router, **shared_expert), []
    for tokens in counts:
        inputs = [torch.randn(tokens, model.hidden, dtype=getattr(torch, model.dtype), device="cuda")]
        if not model.block:
            inputs.append(torch.randn(tokens, model.experts, device="cuda"))
        exact, fixed = (
            functools.partial(layer, *inputs, all_to_all=AllToAll(max_tokens=tokens, exact=is_exact))
            for is_exact in (True, False)
        )
        times = [_eager_us(exact), _eager_us(fixed)]
        if has_nccl(None):
            gathering = functools.partial(_by_all_gather, layer, *inputs)
            times += race([[fixed] * _CALLS, [gathering] * _CALLS], 0, _ROUNDS)
        timings.append(Timing(tokens, *map(max, zip(*gather(None, times), strict=True))))
    return timings
