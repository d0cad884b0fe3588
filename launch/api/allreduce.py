"""The sum over ranks, fused with what comes before and after it."""

from typing import Any, overload

from torch import Tensor

from cute_kernels.specs.comm import STRATEGIES
from launch.api.norm import ExpertOutputs, Norm, Normed
from launch.arguments.checks import expect_choice, expect_type
from launch.arguments.names import Tensors
from launch.comm.communicator import Communicator
from launch.ops.calls import ALLREDUCE
from launch.problem.allreduce import AllreduceOptions
from launch.problem.finalize import NormOptions
from launch.problem.tactic import GROUP

_NORMED = ("out", "residual_out", "quant", "scales")


def add_finalize(
    tensors: Tensors, norm: Norm | None, comm: Communicator | None
) -> tuple[NormOptions | None, str | None]:
    """Adds the tensors of both to a call's, and returns them as an op's options."""
    if norm is not None:
        expect_type("norm", norm, Norm)
        tensors.update(norm._tensors)
    if comm is not None:
        expect_type("comm", comm, Communicator)
        tensors.update(comm._tensors)
    return None if norm is None else norm._options, None if comm is None else comm._name


def result_of(results: Tensors, norm: Norm | None) -> Tensor | Normed:
    return results["out"] if norm is None else Normed(*[results.get(name) for name in _NORMED])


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
    tensors: dict[str, Any] = dict(x._asdict()) if isinstance(x, ExpertOutputs) else {"x": x}
    tensors["out"] = out
    options = AllreduceOptions(*add_finalize(tensors, norm, comm), strategy)
    return result_of(ALLREDUCE.call(tensors, options), norm)
