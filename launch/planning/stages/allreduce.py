"""Plans the kernel that sums over ranks and applies the norm."""

import math
from typing import Any, NamedTuple

import torch

from cute_kernels.specs.comm import AllreduceParams, AllreduceSpec, Exchange, Source, row_geometry
from launch.arguments.names import COMM_STATE, PEERS
from launch.arguments.operands import Operand, dtype_name, dtype_name_of
from launch.planning.plan import Launch, Plan, Ref, address_of, named
from launch.planning.rows import Output, Rows, readable_if_given, writable
from launch.problem.allreduce import WeightedSlots
from launch.problem.finalize import NormProblem, Ranks, quant_outputs
from launch.problem.gpu import Gpu

Fields = dict[str, Any]  # of `AllreduceParams`
_SPARE_SMS = 16  # when ranks share a GPU: kept free for the GEMMs of ranks that are behind

# A cluster lies within one GPC. Some GPCs have a few SMs more than this, which may hold no further cluster,
# and some SMs take only clusters of two. By the driver's occupancy, 120 of an H200's 132 SMs always count.
_GPC_SMS = 16
_SHARE_IN_GPCS = 0.91


class Contribution(NamedTuple):
    """Where the kernel finds this rank's part of the sum."""

    source: Source
    fields: Fields


class Result(NamedTuple):
    """The tensor that the kernel makes."""

    name: str
    given: Operand | None
    shape: tuple[int, int]
    dtype: torch.dtype


class PeerExchange(NamedTuple):
    ranks: Ranks
    strategy: str


def _rows_fields(name: str, rows: Rows | None) -> Fields:
    return {name: rows.base, f"{name}_pitch": rows.pitch} if rows else {}


def from_tensor(rows: Rows) -> Contribution:
    return Contribution(Source("tensor"), _rows_fields("x", rows))


def from_sorted_rows(rows: Rows, row_of_slot: Ref | int, top_k: int, shared: Rows | None) -> Contribution:
    fields = _rows_fields("x", rows) | _rows_fields("shared", shared) | {"row_of_slot": row_of_slot}
    return Contribution(Source("sorted", shared is not None, top_k), fields)


def from_slots(plan: Plan, rows: Operand, slots: WeightedSlots, tokens: int) -> Contribution:
    shared = readable_if_given(plan, slots.shared, tokens)
    source = Source(
        "dense",
        shared is not None,
        weights_dtype=slots.weights.dtype_name,
        ids_dtype=dtype_name_of(slots.expert_ids),
        active_dtype=dtype_name_of(slots.num_active),
    )
    fields = {
        **_rows_fields("x", Rows(named(rows.name), 2 * rows.strides[1])),
        **_rows_fields("shared", shared),
        "slots": rows.shape[0],
        "slot_pitch": 2 * rows.strides[0],
        "active": address_of(slots.num_active),
        "expert_ids": address_of(slots.expert_ids),
        "experts": slots.weights.shape[0],
        "weights": address_of(slots.weights),
        "weights_expert_stride": slots.weights.strides[0],
        "weights_token_stride": slots.weights.strides[1],
    }
    return Contribution(source, fields)


def _norm_fields(plan: Plan, norm: NormProblem, tokens: int, hidden: int) -> Fields:
    options = norm.options
    return {
        "bias": address_of(norm.bias),
        "pre_weight": address_of(norm.pre_weight),
        "weight": address_of(norm.weight),
        "quant_scale": address_of(norm.quant_scale),
        "weight_offset": options.weight_offset,
        "eps": options.eps,
        **_rows_fields("residual", readable_if_given(plan, norm.residual, tokens)),
        **(plan.outputs(quant_outputs(options.quant, tokens, hidden)) if options.quant else {}),
    }


def _exchange_fields(ranks: Ranks) -> Fields:
    return {
        "rank": ranks.rank,
        "buffer_bytes": ranks.buffer_bytes,
        "alarm": ranks.alarm,
        "timeout_ns": ranks.timeout_ns,
        "peers": named(PEERS),
        "state": named(COMM_STATE),
    }


def _most_clusters(sms: int, spec: AllreduceSpec, cluster: int, ranks_on_gpu: int, two_shot: bool) -> int:
    """Returns how many clusters may wait for other ranks: all must be resident, and not keep those out."""
    if ranks_on_gpu > 1:
        return (sms - _SPARE_SMS) // ranks_on_gpu // cluster
    if two_shot:
        in_one_gpc = _GPC_SMS * spec.blocks_per_sm // cluster
        return int(sms * _SHARE_IN_GPCS) * in_one_gpc // _GPC_SMS
    return sms * max(1, spec.blocks_per_sm // 2) // cluster


def _exchange_clusters(gpu: Gpu, spec: AllreduceSpec, cluster: int, ranks: Ranks, tokens: int) -> int:
    """Returns how many clusters share the tokens of a sum over ranks."""
    two_shot = spec.exchange is not None and spec.exchange.two_shot
    sms = ranks.fewest_sms or gpu.sms  # so that every rank launches the same grid
    most = max(1, _most_clusters(sms, spec, cluster, ranks.ranks_on_gpu, two_shot))
    if tokens <= most or not two_shot:
        return min(tokens, most)
    # Ranks own tokens in turn. With a common factor, some clusters would do all of a rank's relaying.
    return next(count for count in range(most, 0, -1) if math.gcd(count, ranks.world) == 1)


def add_allreduce(
    plan: Plan,
    gpu: Gpu,
    contribution: Contribution,
    result: Result,
    norm: NormProblem | None = None,
    exchange: PeerExchange | None = None,
) -> None:
    tokens, hidden = result.shape
    threads, cluster = row_geometry(hidden)
    rule = norm.rule if norm else None
    protocol = Exchange.named(exchange.ranks.world, exchange.strategy) if exchange else None
    spec = AllreduceSpec(dtype_name(result.dtype), contribution.source, protocol, rule, threads)

    fields, clusters = (
        contribution.fields | (_norm_fields(plan, norm, tokens, hidden) if norm else {}),
        tokens,
    )
    if exchange:
        fields |= _exchange_fields(exchange.ranks)
        clusters = _exchange_clusters(gpu, spec, cluster, exchange.ranks, tokens)
    outputs: dict[str, Output] = {}
    if rule is None or rule.writes_out:
        outputs["out"] = writable(plan, *result)
    if norm and norm.rule.writes_residual:
        outputs["residual_out"] = writable(
            plan, "residual_out", norm.residual_out, result.shape, result.dtype
        )
    for name, output in outputs.items():
        fields |= _rows_fields(name, output.rows)

    params = AllreduceParams(tokens=tokens, columns=hidden, cluster=cluster, **fields)
    plan.add(Launch(spec, clusters * cluster, params, cluster=cluster))
    for output in reversed(outputs.values()):
        output.finish(plan)
