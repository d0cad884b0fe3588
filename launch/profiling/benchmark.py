"""Times the layer with the tactics that calls would use, beside its floor and a PyTorch baseline."""

import time
from typing import NamedTuple

import torch

from launch.api.layer import fused_experts
from launch.api.queries import explain
from launch.profiling.baseline import grouped_mm_experts
from launch.profiling.models import Model
from launch.profiling.timer import Call, Ceilings, race
from launch.profiling.workload import Workload

_SECONDS = 1.0


class Measurement(NamedTuple):
    tokens: int
    us: float
    floor_us: float
    # Only for routed experts in bf16: in fp16 `torch._grouped_mm` cannot be captured.
    grouped_mm_us: float | None
    host_us: float
    tactic: str
    profiled: bool


def host_us(call: Call) -> float:
    """Returns the host's median µs for a call, in bursts too short to fill the launch queue."""
    bursts = []
    for _ in range(5):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(20):
            call()
        bursts.append((time.perf_counter() - start) / 20 * 1e6)
    return sorted(bursts)[2]


def measure(
    model: Model, tokens: int, skewed: bool, ceilings: Ceilings, deterministic: bool = True
) -> Measurement:
    workload = Workload(model, tokens, [skewed])
    ours = workload.calls(fused_experts, deterministic=deterministic)
    has_baseline = model.shape.dtype == "bfloat16" and model.shared_model is None
    others = [workload.calls(grouped_mm_experts)] if has_baseline else []
    us, *baseline = race([ours, *others], _SECONDS)
    shared_expert = workload.shared[0].get("shared_expert")
    choice = explain(tokens, workload.batches[0].experts, model.top_k, shared_expert=shared_expert)
    return Measurement(
        tokens=tokens,
        us=us,
        floor_us=workload.demand.floor_us(ceilings),
        grouped_mm_us=baseline[0] if baseline else None,
        host_us=host_us(ours[0]),
        tactic=str(choice.tactic),
        profiled=choice.table is not None,
    )
