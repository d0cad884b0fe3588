"""The sum over ranks, fused with what comes before and after it."""

from collections.abc import Callable
from typing import Any, overload

from torch import Tensor, distributed

from cute_kernels.specs.comm import STRATEGIES
from launch.comm.communicator import Communicator
from launch.norm import ExpertOutputs, Norm, Normed
from launch.planning.allreduce import Tail, plan_allreduce
from launch.planning.operand import expect_choice, expect_type
from launch.planning.tactic import GROUP
from launch.runtime.dispatch import execute, rehearse

# Runs a call's planner with more tensors and a tail. It is given `execute` or `rehearse`.
Stage = Callable[[Callable[..., Any], dict[str, Any], Tail | None], dict[str, Tensor]]


def finish(
    stage: Stage,
    given: Any,
    comm: Communicator | None,
    norm: Norm | None,
    out: Tensor | None,
    strategy: str | None,
) -> Tensor | Normed:
    """Runs `stage`, whose last two dimensions are those of `given`, into the exchange and the norm."""
    extras: dict[str, Any] = {"out": out}
    options, link = None, None
    if norm is not None:
        expect_type("norm", norm, Norm)
        extras |= norm._tensors
        options = norm._options
    if comm is not None:
        expect_type("comm", comm, Communicator)
    # A `given` that is no matrix is left for the planner to refuse.
    if comm is not None and comm.world_size > 1 and isinstance(given, Tensor) and given.dim() > 1:
        link = comm._link(given.shape[-2], given.shape[-1], strategy)
        if link is None:
            stage(rehearse, extras, Tail(None, options))  # so that bad input raises before any launch
            total = stage(execute, {}, None)["out"]
            if total.numel():
                distributed.all_reduce(total, group=comm._group)
            return total if norm is None and out is None else allreduce(total, None, norm, out=out)
        extras |= comm._tensors
    results = stage(execute, extras, Tail(link, options))
    if norm is None:
        return results["out"]
    return Normed(results["out"], results["residual_out"], results.get("quant"), results.get("scales"))


@overload
def allreduce(
    x: Tensor | ExpertOutputs,
    comm: Communicator | None,
    norm: None = None,
    *,
    out: Tensor | None = None,
    strategy: str | None = None,
) -> Tensor: ...
@overload
def allreduce(
    x: Tensor | ExpertOutputs,
    comm: Communicator | None,
    norm: Norm,
    *,
    out: Tensor | None = None,
    strategy: str | None = None,
) -> Normed: ...
def allreduce(
    x: Tensor | ExpertOutputs,
    comm: Communicator | None,
    norm: Norm | None = None,
    *,
    out: Tensor | None = None,
    strategy: str | None = None,
) -> Tensor | Normed:
    """Sums x over the ranks, and applies the norm, in one launch. Every rank gets the same bits.

    Args:
        x: This rank's `[T, H]`, in bf16 or fp16, or expert outputs that first need summing.
        comm: The ranks, or None for a single GPU.
        norm: Without it the sum is returned.
        out: Where to write the sum, or the norm's `out`. It may be x.
        strategy: "one_shot", "two_shot", either with "_pull", or "group". By default `comm.strategy`.
    """
    expect_choice("strategy", strategy, (None, *STRATEGIES, GROUP))
    tensors: dict[str, Any] = x._asdict() if isinstance(x, ExpertOutputs) else {"x": x}

    def stage(run: Callable[..., Any], extras: dict[str, Any], tail: Tail | None) -> dict[str, Tensor]:
        return run(plan_allreduce, tensors | extras, tail or Tail(None, None))

    return finish(stage, x.rows if isinstance(x, ExpertOutputs) else x, comm, norm, out, strategy)
