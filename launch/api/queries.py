"""Questions about a layer's calls, which launch nothing."""

from dataclasses import replace

from launch.api.experts import Experts
from launch.api.layer import add_shared_expert
from launch.api.router import Router
from launch.arguments.checks import expect_integer, expect_type
from launch.arguments.names import Tensors
from launch.arguments.operands import operands_of
from launch.ops import dispatch
from launch.ops.flow import gpu_of
from launch.ops.workspace import most_block_scratch
from launch.problem.layer import Constraints, plain_layer, with_shared_expert
from launch.problem.routing import Linear, check_linear, check_rows
from launch.problem.shared import check_shared_expert
from launch.problem.weights import Weights
from launch.tuning.selection import Choice, choose


def _routed_weights(tokens: int, experts: Experts) -> Weights:
    expect_type("experts", experts, Experts)
    expect_integer("tokens", tokens, 0)
    return experts._weights()


def _linear(weights: Weights, top_k: int, router: Router | None) -> Linear | None:
    if router is None:
        return None
    expect_type("router", router, Router)
    if router.top_k != top_k:
        raise ValueError(f"top_k={top_k}, but the router has top_k={router.top_k}")
    return check_linear(operands_of(router._tensors), weights.experts, weights.hidden)


def _shared_weights(weights: Weights, shared_expert: Experts | None) -> Weights | None:
    if shared_expert is None:
        return None
    tensors: Tensors = {}
    options = add_shared_expert(tensors, shared_expert)
    return check_shared_expert(operands_of(tensors), options, weights.hidden)


def workspace_size(
    tokens: int,
    experts: Experts,
    top_k: int,
    *,
    router: Router | None = None,
    shared_expert: Experts | None = None,
) -> int:
    """Returns the bytes of `workspace` that serve any call with up to so many tokens, whatever its tactic.

    Calls need more if their router has a `weight`, or if they have a shared expert: pass those too.
    """
    weights = _routed_weights(tokens, experts)
    check_rows(tokens, weights.shape(top_k).top_k)
    makes_logits = _linear(weights, top_k, router) is not None
    return most_block_scratch(weights, top_k, tokens, makes_logits, _shared_weights(weights, shared_expert))


def explain(
    tokens: int,
    experts: Experts,
    top_k: int,
    *,
    deterministic: bool = True,
    batch_invariant: bool = False,
    router: Router | None = None,
    shared_expert: Experts | None = None,
) -> Choice:
    """Returns which tactic a call with this many tokens will use, and why.

    Print it to see that, with the schedule of a `fused_moe` that has no other keywords, or read `.tactic`.
    """
    constraints = Constraints(None, deterministic, batch_invariant)
    constraints.check()
    weights = _routed_weights(tokens, experts)
    problem = plain_layer(weights, tokens, top_k, _linear(weights, top_k, router))._replace(
        constraints=constraints
    )
    if shared := _shared_weights(weights, shared_expert):
        problem = with_shared_expert(problem, shared, gate=None)
    gpu = gpu_of(operands_of(experts._tensors))
    choice = choose(gpu, problem.shape, tokens, batch_invariant)
    return replace(
        choice,
        schedule=dispatch.select(
            gpu, problem._replace(constraints=constraints._replace(tactic=choice.tactic))
        ),
    )
