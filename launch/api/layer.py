"""The whole MoE layer. Calls are asynchronous, on the current stream of their tensors' device."""

from typing import Any, TypedDict, overload

from torch import Tensor
from typing_extensions import Unpack

from launch.api.allreduce import add_finalize, result_of
from launch.api.experts import Experts
from launch.api.norm import Norm, Normed
from launch.api.quantized import Quantized, with_input
from launch.api.router import Router
from launch.arguments.checks import expect_type
from launch.arguments.names import Tensors
from launch.comm.communicator import Communicator
from launch.ops.calls import FUSED_EXPERTS, FUSED_MOE
from launch.problem.layer import Constraints, LayerOptions
from launch.problem.routing import RouterOptions
from launch.problem.tactic import Tactic
from launch.problem.weights import ExpertOptions

_UNCONSTRAINED = Constraints()


class _Keywords(TypedDict, total=False):
    """The keywords of both layer calls that do not change the type of the result."""

    out: Tensor | None
    shared: Tensor | None
    num_tokens: Tensor | None
    tactic: Tactic | None
    workspace: Tensor | None
    comm: Communicator | None
    deterministic: bool
    batch_invariant: bool


def run_layer(
    x: Tensor | Quantized,
    tensors: Tensors,
    experts: ExpertOptions,
    router: RouterOptions | None = None,
    constraints: Constraints = _UNCONSTRAINED,
    comm: Communicator | None = None,
    norm: Norm | None = None,
) -> Any:
    """Runs a layer on tensors by name, for callers that look up their weights at every call.

    Building an `Experts` each time would check them twice, at a cost in host time.
    """
    if constraints.tactic is not None:
        expect_type("tactic", constraints.tactic, Tactic)
    tensors, quantized_from = with_input("x", x, tensors)
    op = FUSED_EXPERTS if router is None else FUSED_MOE
    if norm is None and comm is None:  # the usual call, whose host time matters most
        return op.call(tensors, LayerOptions(experts, router, quantized_from, None, None, constraints))["out"]
    options = LayerOptions(experts, router, quantized_from, *add_finalize(tensors, norm, comm), constraints)
    return result_of(op.call(tensors, options), norm)


@overload
def fused_moe(
    x: Tensor | Quantized,
    logits: Tensor,
    experts: Experts,
    router: Router,
    *,
    out_ids: Tensor | None = None,
    norm: None = None,
    **keywords: Unpack[_Keywords],
) -> Tensor: ...
@overload
def fused_moe(
    x: Tensor | Quantized,
    logits: Tensor,
    experts: Experts,
    router: Router,
    *,
    out_ids: Tensor | None = None,
    norm: Norm,
    **keywords: Unpack[_Keywords],
) -> Normed: ...
def fused_moe(
    x: Tensor | Quantized,
    logits: Tensor,
    experts: Experts,
    router: Router,
    *,
    out: Tensor | None = None,
    out_ids: Tensor | None = None,
    shared: Tensor | None = None,
    num_tokens: Tensor | None = None,
    tactic: Tactic | None = None,
    workspace: Tensor | None = None,
    comm: Communicator | None = None,
    norm: Norm | None = None,
    deterministic: bool = True,
    batch_invariant: bool = False,
) -> Tensor | Normed:
    """Routes each token by its `[T, E]` logits, then does what `fused_experts` does.

    `out_ids`, contiguous int32 `[T, top_k]`, receives the chosen experts.
    """
    expect_type("router", router, Router)
    expect_type("experts", experts, Experts)
    tensors = {
        **experts._tensors,
        "logits": logits,
        "bias": router.bias,
        "out": out,
        "out_ids": out_ids,
        "shared": shared,
        "num_tokens": num_tokens,
        "workspace": workspace,
    }
    constraints = Constraints(tactic, deterministic, batch_invariant)
    return run_layer(x, tensors, experts._options, router._options, constraints, comm, norm)


@overload
def fused_experts(
    x: Tensor | Quantized,
    topk_ids: Tensor,
    topk_weights: Tensor,
    experts: Experts,
    *,
    norm: None = None,
    **keywords: Unpack[_Keywords],
) -> Tensor: ...
@overload
def fused_experts(
    x: Tensor | Quantized,
    topk_ids: Tensor,
    topk_weights: Tensor,
    experts: Experts,
    *,
    norm: Norm,
    **keywords: Unpack[_Keywords],
) -> Normed: ...
def fused_experts(
    x: Tensor | Quantized,
    topk_ids: Tensor,
    topk_weights: Tensor,
    experts: Experts,
    *,
    out: Tensor | None = None,
    shared: Tensor | None = None,
    num_tokens: Tensor | None = None,
    tactic: Tactic | None = None,
    workspace: Tensor | None = None,
    comm: Communicator | None = None,
    norm: Norm | None = None,
    deterministic: bool = True,
    batch_invariant: bool = False,
) -> Tensor | Normed:
    """Returns `[T, H]`: for each token, the weighted sum of its experts' outputs.

    Args:
        x: `[T, H]`, of the weights' type. For quantised ones bf16 or fp16, and for 8 bits `Quantized` too.
        topk_ids: `[T, top_k]`, int32 or int64. An id that this GPU does not hold is skipped.
        topk_weights: `[T, top_k]`, fp32, bf16 or fp16.
        experts: The weights.
        out: Where to write. It may be `x` or `shared`.
        shared: `[T, H]` to add to the result, such as a shared expert's output.
        num_tokens: One integer on the device. Tokens from there on go to no expert.
        tactic: Used in place of the table's or the cost model's choice.
        workspace: uint8 scratch of `workspace_size` bytes. By default it comes from torch's allocator.
        comm: Also sum over these ranks, in the launch that sums each token's experts.
        norm: Apply this in that launch too, and return a `Normed`.
        deterministic: If False, a token's rows may be added atomically, where that is faster. Each addition
            then rounds to the output's type, and their order can differ between calls.
        batch_invariant: A token's bits depend neither on how many others are in the call, nor on where it
            is among them. The decode kernels are then not used, so the smallest calls are slower.
    """
    expect_type("experts", experts, Experts)
    tensors = {
        **experts._tensors,
        "topk_ids": topk_ids,
        "topk_weights": topk_weights,
        "out": out,
        "shared": shared,
        "num_tokens": num_tokens,
        "workspace": workspace,
    }
    constraints = Constraints(tactic, deterministic, batch_invariant)
    return run_layer(x, tensors, experts._options, None, constraints, comm, norm)
