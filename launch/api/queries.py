"""Questions about a layer's calls, which launch nothing."""

from dataclasses import replace

from launch.api.experts import Experts
from launch.arguments.checks import expect_integer, expect_type
from launch.arguments.operands import operands_of
from launch.ops.flow import gpu_of
from launch.ops.workspace import most_scratch
from launch.problem.layer import Constraints, LayerProblem, plain_layer
from launch.scheduling.layer import select_layer
from launch.tuning.selection import Choice, choose


def _plain_call(tokens: int, experts: Experts, top_k: int) -> LayerProblem:
    expect_type("experts", experts, Experts)
    expect_integer("tokens", tokens, 0)
    return plain_layer(experts._weights(), tokens, top_k)


def workspace_size(tokens: int, experts: Experts, top_k: int) -> int:
    """Returns the bytes of `workspace` that serve any call with up to so many tokens, whatever its tactic."""
    return most_scratch(_plain_call(tokens, experts, top_k).weights, top_k, tokens)


def explain(
    tokens: int, experts: Experts, top_k: int, *, deterministic: bool = True, batch_invariant: bool = False
) -> Choice:
    """Returns which tactic a call with this many tokens will use, and why.

    Print it to see that, with the schedule of a `fused_moe` that has no other keywords, or read `.tactic`.
    """
    constraints = Constraints(None, deterministic, batch_invariant)
    constraints.check()
    problem = _plain_call(tokens, experts, top_k)._replace(constraints=constraints)
    gpu = gpu_of(operands_of(experts._tensors))
    choice = choose(gpu, problem.shape, tokens, batch_invariant)
    return replace(choice, schedule=select_layer(gpu, problem, choice.tactic))
