"""What runs in the profiler's GPU process. It keeps only caches, so it can be killed at any time."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from launch import reference
from launch.api.layer import fused_experts
from launch.api.queries import workspace_size
from launch.problem.tactic import Tactic
from launch.profiling import contention, timer
from launch.profiling.models import Model
from launch.profiling.workload import Demand, Workload


@functools.lru_cache(maxsize=1)
def _case(model: Model, tokens: int) -> tuple[Workload, Tensor]:
    torch.cuda.empty_cache()  # of the last graphs' pools, which a capture could not free
    workload = Workload(model, tokens, skews=(True, False))
    x, ids, weights, experts = workload.batches[0]
    exact_x = x if model.shape.operands.input.is_quantized else x.float()  # h's codes depend on its type
    return workload, reference.fused_experts(exact_x, ids, weights, experts, **workload.shared[0]).float()


def use_device(index: int) -> None:
    torch.cuda.set_device(index)


def ceilings(model: Model) -> timer.Ceilings:
    return timer.measure_ceilings(model.dtype, model.shape.operands.input.is_quantized)


def bandwidth_share() -> float:
    return contention.bandwidth_share()


def prepare(model: Model, tokens: int) -> Demand:
    return _case(model, tokens)[0].demand


def is_right(model: Model, tokens: int, tactic: Tactic) -> bool:
    return all(_agrees(model, tokens, tactic, deterministic) for deterministic in [True, False])


def _agrees(model: Model, tokens: int, tactic: Tactic, deterministic: bool) -> bool:
    """Returns whether a tactic is right. Output and scratch start as NaN, so nothing stale can pass."""
    workload, expected = _case(model, tokens)
    batch, shared = workload.batches[0], workload.shared[0]
    size = workspace_size(tokens, batch.experts, model.top_k, shared_expert=shared.get("shared_expert"))
    workspace = torch.full((size,), 0xFF, dtype=torch.uint8, device=expected.device)
    out = torch.full_like(batch.x, torch.nan)
    fused_experts(*batch, **shared, out=out, workspace=workspace, tactic=tactic, deterministic=deterministic)
    errors, norms = (out - expected).norm(dim=1), expected.norm(dim=1)
    tolerance = model.shape.format.tolerance(out.dtype, model.input_quant)
    return bool((errors <= tolerance * (norms + norms.mean()) / 2).all())


def race(
    model: Model, tokens: int, tactics: Sequence[Tactic], seconds: float, both_sums: bool
) -> list[list[float]]:
    """Returns each tactic's µs in every round.

    With `both_sums`, a time is the mean of the default's and `deterministic=False`'s.
    """
    calls = functools.partial(_case(model, tokens)[0].calls, fused_experts)
    modes = [True, False] if both_sums else [True]
    contenders = [[call for mode in modes for call in calls(tactic=t, deterministic=mode)] for t in tactics]
    return timer.samples(contenders, seconds)
