"""`fused_experts`, with the tactics that any call would use. All of it is timed."""

from functools import partial

from benchmarks.peers.workload import Batch, Call, Weights
from launch import Experts, fused_experts


def prepare(batch: Batch, weights: Weights, deterministic: bool = True) -> Call:
    return partial(fused_experts, *batch, Experts(**weights._asdict()), deterministic=deterministic)
