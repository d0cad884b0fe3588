"""triton_kernels, as vLLM bundles it. The sort is not timed."""

import functools
from typing import Any

from torch import Tensor

from benchmarks.peers.contenders import glue, wheel
from benchmarks.peers.workload import Batch, Call, Weights


def _tk(name: str) -> Any:
    return wheel.module(f"triton_kernels.{name}")


@functools.lru_cache(maxsize=2)
def _transposed(w: Tensor, interleave: bool) -> Tensor:
    return (w.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2) if interleave else w).mT


def prepare(batch: Batch, weights: Weights, split_k: int | None = 1) -> Call:
    """Returns matmul_ogs with a fused gather and activation. vLLM pins split_k to 1; None frees it."""
    (x, topk_ids, topk_weights), (w13, w2) = batch, weights[:2]
    ogs, routing = _tk("matmul_ogs"), _tk("routing")
    experts, layout = len(w2), glue.sort_slots(topk_ids, len(w2))
    gammas = topk_weights.flatten()[layout.slot_of_row]
    tiles = routing.compute_expt_data_torch(layout.counts, experts, topk_ids.numel())
    data = routing.RoutingData(gammas, layout.counts, experts, topk_ids.shape[1], tiles)
    gather = routing.GatherIndx(layout.slot_of_row, layout.row_of_slot)
    scatter = routing.ScatterIndx(layout.row_of_slot, layout.slot_of_row)
    act = ogs.FusedActivation(ogs.FnSpecs("silu_mul", glue.interleaved_swiglu, ()), (), 2)
    up, down, precision = _transposed(w13, True), _transposed(w2, False), ogs.PrecisionConfig()

    def call() -> Tensor:
        ogs.update_opt_flags_constraints({"split_k": split_k})
        h = ogs.matmul_ogs(x, up, None, data, gather, None, precision, fused_activation=act)
        if data.n_expts_act == 1:
            return ogs.matmul_ogs(h, down, None, data, None, scatter, precision, gammas=gammas)
        return glue.combine(ogs.matmul_ogs(h, down, None, data, None, None, precision), layout, topk_weights)

    return call
