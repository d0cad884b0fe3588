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
from launch.arguments.names import SHARED_PREFIX, Tensors
from launch.comm.all_to_all import AllToAll
from launch.comm.communicator import Communicator
from launch.ops.all_to_all import ALL_TO_ALL, ExchangeOptions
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
    shared_expert: Experts | None
    shared_gate: Tensor | None
    expert_load: Tensor | None
    all_to_all: AllToAll | None


def add_shared_expert(tensors: Tensors, shared_expert: Experts) -> ExpertOptions:
    """Adds a shared expert's tensors to those of a call, and returns its options."""
    expect_type("shared_expert", shared_expert, Experts)
    tensors.update({SHARED_PREFIX + name: tensor for name, tensor in shared_expert._tensors.items()})
    return shared_expert._options


def run_layer(
    x: Tensor | Quantized,
    tensors: Tensors,
    experts: ExpertOptions,
    router: RouterOptions | None = None,
    constraints: Constraints = _UNCONSTRAINED,
    comm: Communicator | None = None,
    norm: Norm | None = None,
    shared_expert: ExpertOptions | None = None,
    all_to_all: AllToAll | None = None,
) -> Any:
    """Runs a layer on tensors by name, for callers that look up their weights at every call.

    Building an `Experts` each time would check them twice, at a cost in host time.
    """
    if constraints.tactic is not None:
        expect_type("tactic", constraints.tactic, Tactic)
    tensors, quantized_from = with_input("x", x, tensors)
    op = FUSED_EXPERTS if router is None else FUSED_MOE
    if norm is None and comm is None and all_to_all is None:  # the usual call, whose host time matters most
        options = LayerOptions(experts, router, quantized_from, None, None, constraints, shared_expert)
        return op.call(tensors, options)["out"]
    finalize = add_finalize(tensors, norm, comm)
    options = LayerOptions(experts, router, quantized_from, *finalize, constraints, shared_expert)
    if all_to_all is None:
        return result_of(op.call(tensors, options), norm)
    expect_type("all_to_all", all_to_all, AllToAll)
    if comm is not None:
        raise ValueError(
            "comm and all_to_all were both given, but all_to_all already sums over its ranks; to sum over "
            "tensor-parallel ranks too, pass the result to allreduce"
        )
    tensors.update(all_to_all._tensors)
    return result_of(ALL_TO_ALL.call(tensors, ExchangeOptions(options, all_to_all._name)), norm)


@overload
def fused_moe(
    x: Tensor | Quantized,
    logits: Tensor | None,
    experts: Experts,
    router: Router,
    *,
    out_ids: Tensor | None = None,
    out_weights: Tensor | None = None,
    norm: None = None,
    **keywords: Unpack[_Keywords],
) -> Tensor: ...
@overload
def fused_moe(
    x: Tensor | Quantized,
    logits: Tensor | None,
    experts: Experts,
    router: Router,
    *,
    out_ids: Tensor | None = None,
    out_weights: Tensor | None = None,
    norm: Norm,
    **keywords: Unpack[_Keywords],
) -> Normed: ...
def fused_moe(
    x: Tensor | Quantized,
    logits: Tensor | None,
    experts: Experts,
    router: Router,
    *,
    out: Tensor | None = None,
    out_ids: Tensor | None = None,
    out_weights: Tensor | None = None,
    shared: Tensor | None = None,
    num_tokens: Tensor | None = None,
    tactic: Tactic | None = None,
    workspace: Tensor | None = None,
    comm: Communicator | None = None,
    norm: Norm | None = None,
    deterministic: bool = True,
    batch_invariant: bool = False,
    shared_expert: Experts | None = None,
    shared_gate: Tensor | None = None,
    expert_load: Tensor | None = None,
    all_to_all: AllToAll | None = None,
) -> Tensor | Normed:
    """Routes each token by its `[T, E]` logits, then does what `fused_experts` does.

    If the router has a `weight`, `logits` is None, and the call makes them from x. `out_ids`, int32, and
    `out_weights`, fp32, receive the chosen experts and their weights. Both are contiguous `[T, top_k]`.
    """
    expect_type("router", router, Router)
    expect_type("experts", experts, Experts)
    tensors = {
        **experts._tensors,
        **router._tensors,
        "logits": logits,
        "out": out,
        "out_ids": out_ids,
        "out_weights": out_weights,
        "shared": shared,
        "num_tokens": num_tokens,
        "workspace": workspace,
        "shared_gate": shared_gate,
        "expert_load": expert_load,
    }
    shared_options = None if shared_expert is None else add_shared_expert(tensors, shared_expert)
    constraints = Constraints(tactic, deterministic, batch_invariant)
    return run_layer(
        x, tensors, experts._options, router._options, constraints, comm, norm, shared_options, all_to_all
    )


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
    shared_expert: Experts | None = None,
    shared_gate: Tensor | None = None,
    expert_load: Tensor | None = None,
    all_to_all: AllToAll | None = None,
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
        shared_expert: An `Experts` of one, whose output for every token is added. It is cut by tensor
            parallelism as the routed experts are. With an expert map, each rank passes the same one, and a
            token's term comes from the rank that has its first choice.
        shared_gate: `[H]` or `[1, H]`. `sigmoid(x @ shared_gate)` then scales the shared expert's output.
        expert_load: int32, with an element for each expert on any rank. Every choice adds one to its own.
        all_to_all: Each rank of its group passes its own tokens, any number up to `max_tokens`, and gets
            their whole outputs. The shared expert then runs on the rank whose tokens they are.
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
        "shared_gate": shared_gate,
        "expert_load": expert_load,
    }
    shared_options = None if shared_expert is None else add_shared_expert(tensors, shared_expert)
    constraints = Constraints(tactic, deterministic, batch_invariant)
    return run_layer(x, tensors, experts._options, None, constraints, comm, norm, shared_options, all_to_all)
