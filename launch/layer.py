"""The whole MoE layer. Calls are asynchronous, on the current stream of their tensors' device."""

from typing import Any, TypedDict, overload

from torch import Tensor
from typing_extensions import Unpack

from launch.collective import add_tail, result_of
from launch.comm.communicator import Communicator
from launch.experts import Experts
from launch.norm import Norm, Normed
from launch.ops.calls import FUSED_EXPERTS, FUSED_MOE, ROUTE
from launch.ops.op import Tensors
from launch.planning.calls import most_scratch
from launch.planning.operand import expect_choice, expect_integer, expect_type, operands_of
from launch.planning.routing import RouterOptions
from launch.planning.tactic import Tactic
from launch.planning.weights import ExpertOptions, check_weights
from launch.quantized import Quantized, with_input
from launch.router import Router
from launch.runtime.dispatch import gpu_of
from launch.tuning import selection
from launch.tuning.selection import Choice


class _Keywords(TypedDict, total=False):
    """The keywords of both layer calls that do not change the type of the result."""

    out: Tensor | None
    shared: Tensor | None
    num_tokens: Tensor | None
    tactic: Tactic | None
    workspace: Tensor | None
    comm: Communicator | None
    deterministic: bool


def route(logits: Tensor, router: Router) -> tuple[Tensor, Tensor]:
    """Returns int32 `topk_ids` and fp32 `topk_weights`, both `[T, top_k]`, best expert first."""
    expect_type("router", router, Router)
    results = ROUTE.call({"logits": logits, "bias": router.bias}, router._options)
    return results["topk_ids"], results["topk_weights"]


def run_layer(
    x: Tensor | Quantized,
    tensors: Tensors,
    experts: ExpertOptions,
    router: RouterOptions | None = None,
    tactic: Tactic | None = None,
    comm: Communicator | None = None,
    norm: Norm | None = None,
    deterministic: bool = True,
) -> Any:
    """For callers that look up their weights at every call, and have no time to build an `Experts`."""
    expect_choice("deterministic", deterministic, (True, False))
    tensors, experts = with_input("x", x, tensors, experts)
    options = (experts, *add_tail(tensors, norm, comm), tactic, deterministic)
    if router is None:
        return result_of(FUSED_EXPERTS.call(tensors, *options), norm)
    return result_of(FUSED_MOE.call(tensors, *options, router), norm)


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
    return run_layer(x, tensors, experts._options, router._options, tactic, comm, norm, deterministic)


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
) -> Tensor | Normed:
    """Returns `[T, H]`: for each token, the weighted sum of its experts' outputs.

    Args:
        x: `[T, H]`, of the weights' type. For 8-bit weights: bf16, fp16 or `Quantized`.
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
    return run_layer(x, tensors, experts._options, None, tactic, comm, norm, deterministic)


def workspace_size(tokens: int, experts: Experts, top_k: int) -> int:
    """Bytes of `workspace` that serve any call with up to this many tokens, whatever its tactic."""
    expect_type("experts", experts, Experts)
    expect_integer("tokens", tokens, 0)
    return most_scratch(check_weights(operands_of(experts._tensors), experts._options, top_k), tokens)


def explain(tokens: int, experts: Experts, top_k: int) -> Choice:
    """Which tactic a call with this many tokens will use, and why. Print it, or read `.tactic`."""
    expect_type("experts", experts, Experts)
    expect_integer("tokens", tokens, 0)
    operands = operands_of(experts._tensors)
    return selection.choose(gpu_of(operands), check_weights(operands, experts._options, top_k), tokens)
