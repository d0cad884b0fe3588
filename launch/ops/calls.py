"""The op of each public call, and what it runs."""

from collections.abc import Hashable

from torch import Tensor

from launch.comm.communicator import Communicator
from launch.ops import results
from launch.ops.op import Op, Tensors
from launch.planning.allreduce import TAIL_TENSORS, NormOptions, Tail, plan_allreduce
from launch.planning.calls import plan_gemm1, plan_gemm2, plan_layer, plan_route, plan_sort
from launch.planning.routing import RouterOptions
from launch.planning.tactic import Tactic
from launch.planning.weights import ExpertOptions
from launch.runtime.dispatch import Planner, execute, is_dry, rehearse
from launch.tuning.selection import given_or_best


def _through_group(
    planner: Planner,
    tensors: Tensors,
    options: tuple[Hashable, ...],
    norm: NormOptions | None,
    comm: Communicator,
) -> Tensors:
    """The rank's part, the group's own `all_reduce`, and then the norm."""
    rehearse(planner, tensors, *options, Tail(None, norm))  # so that bad input raises before any launch
    tail = {name: tensors.pop(name, None) for name in TAIL_TENSORS}
    total = execute(planner, tensors, *options)["out"]
    if total.numel() and not is_dry():
        comm._sum_by_group(total)
    if norm is None and tail["out"] is None:
        return {"out": total}
    return execute(plan_allreduce, {"x": total, **tail}, Tail(None, norm))


def _with_tail(
    planner: Planner,
    tensors: Tensors,
    options: tuple[Hashable, ...],
    norm: NormOptions | None,
    comm_name: str | None,
    strategy: str | None,
) -> Tensors:
    """Runs the planner's work into the exchange and the norm."""
    link, given = None, tensors.get("rows", tensors.get("x"))
    comm = Communicator._named(comm_name) if comm_name else None
    # A `given` that is no matrix is left for the planner to refuse.
    if comm and comm.world_size > 1 and isinstance(given, Tensor) and given.dim() > 1:
        link = comm._link(given.shape[-2], given.shape[-1], strategy)
        if link is None:
            return _through_group(planner, tensors, options, norm, comm)
    return execute(planner, tensors, *options, Tail(link, norm))


def _layer(
    tensors: Tensors,
    experts: ExpertOptions,
    norm: NormOptions | None,
    comm: str | None,
    tactic: Tactic | None,
    deterministic: bool,
    router: RouterOptions | None = None,
) -> Tensors:
    options = (experts, router, given_or_best(tactic), deterministic)
    if comm is None and norm is None:
        return execute(plan_layer, tensors, *options)
    return _with_tail(plan_layer, tensors, options, norm, comm, None)


def _allreduce(tensors: Tensors, norm: NormOptions | None, comm: str | None, strategy: str | None) -> Tensors:
    return _with_tail(plan_allreduce, tensors, (), norm, comm, strategy)


def _route(tensors: Tensors, router: RouterOptions) -> Tensors:
    return execute(plan_route, tensors, router)


def _sort(tensors: Tensors, experts: ExpertOptions) -> Tensors:
    return execute(plan_sort, tensors, experts)


def _gemm1(tensors: Tensors, experts: ExpertOptions, tactic: Tactic | None) -> Tensors:
    return execute(plan_gemm1, tensors, experts, given_or_best(tactic))


def _gemm2(tensors: Tensors, experts: ExpertOptions, tactic: Tactic | None) -> Tensors:
    return execute(plan_gemm2, tensors, experts, given_or_best(tactic))


_LAYER = {"experts": ExpertOptions, "norm": NormOptions, "comm": str, "tactic": Tactic, "deterministic": bool}

FUSED_EXPERTS = Op("fused_experts", _layer, results.of_layer, **_LAYER)
FUSED_MOE = Op("fused_moe", _layer, results.of_layer, **_LAYER, router=RouterOptions)
ALLREDUCE = Op("allreduce", _allreduce, results.of_allreduce, norm=NormOptions, comm=str, strategy=str)
ROUTE = Op("route", _route, results.of_route, router=RouterOptions)
SORT = Op("sort_by_expert", _sort, results.of_sort, experts=ExpertOptions)
GEMM1 = Op("grouped_gemm1", _gemm1, results.of_gemm1, experts=ExpertOptions, tactic=Tactic)
GEMM2 = Op("grouped_gemm2", _gemm2, results.of_gemm2, experts=ExpertOptions, tactic=Tactic)
