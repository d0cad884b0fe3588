"""Checks a call of `fused_moe` or `fused_experts`."""

from typing import NamedTuple

import torch

from launch.arguments.checks import expect_flag
from launch.arguments.operands import INTEGERS, Operand, Operands
from launch.formats import DENSE
from launch.problem.activations import Input, check_input, check_output
from launch.problem.finalize import Finalize, NormOptions, Ranks, check_finalize
from launch.problem.routing import (
    EveryToken,
    Linear,
    Logits,
    RouterOptions,
    Routing,
    check_choices,
    check_router,
    check_rows,
)
from launch.problem.shape import LayerShape
from launch.problem.shared import check_input_apart, check_shared_expert, check_shared_gate, joined
from launch.problem.tactic import Tactic
from launch.problem.weights import ExpertOptions, Weights, check_weights


class Constraints(NamedTuple):
    """The keywords of a call that limit which schedule it may have."""

    tactic: Tactic | None = None
    deterministic: bool = True
    batch_invariant: bool = False

    def check(self) -> None:
        expect_flag("deterministic", self.deterministic)
        expect_flag("batch_invariant", self.batch_invariant)
        if self.batch_invariant and not self.deterministic:
            raise ValueError(
                "batch_invariant=True needs deterministic=True: atomic additions have no fixed order"
            )
        if self.batch_invariant and self.tactic and self.tactic.decode:
            raise ValueError(
                "batch_invariant=True needs a tactic with decode=False: those kernels add in another order"
            )


class LayerOptions(NamedTuple):
    """All the arguments of a layer's call that are not tensors."""

    experts: ExpertOptions
    router: RouterOptions | None
    quantized_from: torch.dtype | None  # if x is a `Quantized`, the type that it stands for
    norm: NormOptions | None
    comm: str | None  # the name of a `Communicator`
    constraints: Constraints
    shared_expert: ExpertOptions | None = None


class LayerProblem(NamedTuple):
    """Only `tokens` says how many tokens there are, so replacing it gives the same call at another size."""

    tokens: int
    shape: LayerShape
    weights: Weights
    x: Input
    routing: Routing
    num_tokens: Operand | None = None
    padding: Operand | None = None  # a server's flags for the tokens that are to go to no expert
    shared: Operand | None = None
    out: Operand | None = None
    finalize: Finalize | None = None
    constraints: Constraints = Constraints()
    shared_apart: Weights | None = None  # a shared expert that is not among `weights`
    shared_gate: Operand | None = None
    expert_load: Operand | None = None

    @property
    def rows(self) -> int:
        return self.tokens * self.shape.slots

    @property
    def linear(self) -> Linear | None:
        """Returns the router's linear layer, if the call is to run it."""
        source = self.routing.source if isinstance(self.routing, Logits) else None
        return source if isinstance(source, Linear) else None

    @property
    def may_route_late(self) -> bool:
        """Returns whether there are logits, which the first kernel that needs the choices may route.

        Under expert parallelism, a shared expert's own launches need them sooner.
        """
        return isinstance(self.routing, Logits) and not (self.shared_apart and self.weights.expert_map)

    @property
    def shared_layer(self) -> "LayerProblem | None":
        """Returns the launches of a shared expert that has its own, as a layer that sums over no ranks."""
        if (weights := self.shared_apart) is None:
            return None
        constraints = self.constraints._replace(tactic=None)
        return LayerProblem(
            self.tokens,
            weights.shape(1),
            weights,
            self.x,
            EveryToken(),
            self.num_tokens,
            shared=self.shared,
            constraints=constraints,
        )


def with_shared_expert(problem: LayerProblem, shared: Weights, gate: Operand | None) -> LayerProblem:
    top_k = problem.shape.top_k
    if weights := joined(problem.weights, shared, top_k, gate is not None):
        check_rows(problem.tokens, top_k + 1)
        return problem._replace(shape=weights.shape(top_k), weights=weights, shared_gate=gate)
    check_input_apart(problem.x, problem.weights, shared)
    return problem._replace(shared_apart=shared, shared_gate=gate)


def check_layer(operands: Operands, options: LayerOptions, ranks: Ranks | None = None) -> LayerProblem:
    options.constraints.check()
    weights = check_weights(operands, options.experts)
    x = check_input(operands, "x", {"T": None, "H": weights.hidden}, weights.w13, options.quantized_from)
    tokens = x.data.shape[0]
    sizes = {"T": tokens, "H": weights.hidden}
    routing: Routing
    if options.router:
        routing = check_router(operands, options.router, x, weights.experts)
    else:
        routing = check_choices(operands, tokens)
    is_finalized = options.norm is not None or ranks is not None
    problem = LayerProblem(
        tokens=tokens,
        shape=weights.shape(routing.top_k),
        weights=weights,
        x=x,
        routing=routing,
        num_tokens=operands.optional_scalar("num_tokens", INTEGERS),
        padding=operands.optional_vector("padding", {"T": tokens}, [torch.bool]),
        shared=operands.optional("shared", sizes, [x.dtype]),
        finalize=check_finalize(operands, options.norm, ranks, x.data.shape, x.dtype)
        if is_finalized
        else None,
        out=check_output(operands, "out", sizes, x.dtype),
        constraints=options.constraints,
        expert_load=operands.optional_vector("expert_load", {"E": weights.experts}, [torch.int32]),
    )
    gate = check_shared_gate(operands, x, options.shared_expert is not None)
    if options.shared_expert is None:
        return problem
    return with_shared_expert(
        problem, check_shared_expert(operands, options.shared_expert, weights.hidden), gate
    )


def plain_layer(weights: Weights, tokens: int, top_k: int, linear: Linear | None = None) -> LayerProblem:
    """Returns the problem of a `fused_moe` with contiguous inputs, and none of the optional arguments."""
    shape, w2 = weights.shape(top_k), weights.w2.data
    check_rows(tokens, top_k)

    def contiguous(name: str, columns: int, dtype: torch.dtype) -> Operand:
        return Operand(name, (tokens, columns), (columns, 1), dtype, w2.device, 0)

    x = contiguous("x", weights.hidden, w2.dtype if shape.format is DENSE else torch.bfloat16)
    routing = Logits(linear or contiguous("logits", weights.experts, torch.float32), RouterOptions(top_k))
    return LayerProblem(tokens, shape, weights, Input(x, x.dtype), routing)
