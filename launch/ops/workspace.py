"""Finds the most scratch that a layer can need, from the plans of its calls."""

import functools
from collections.abc import Iterator

import torch

from cute_kernels.specs.comm import MAX_HIDDEN
from cute_kernels.specs.tile import Tile
from launch.arguments.operands import Operand
from launch.ops import coverage, dispatch
from launch.planning.plan import Plan
from launch.planning.rows import scratch_rows
from launch.planning.stages.linear import scratch_products
from launch.problem.activations import Input
from launch.problem.batches import BatchProblem
from launch.problem.finalize import Finalize
from launch.problem.gpu import H100
from launch.problem.layer import Constraints, LayerProblem, plain_layer
from launch.problem.shared import joined
from launch.problem.tactic import Tactic
from launch.problem.weights import Weights
from launch.scheduling.tiles import refusal

# Between them these lay out scratch in every way: the narrow tile leaves h's codes to a launch of their own,
# and the tokenwise one may take its input sorted. No layout depends on the GPU.
_NARROW, _TOKENWISE = Tile(tokens=16, channels=64), Tile(tokens=128, channels=256, schedule="tokenwise")
_TACTICS = (
    Tactic(gemm1=_NARROW, gemm2=_NARROW),
    Tactic(gemm1=_NARROW, gemm2=_NARROW, decode=True),
    Tactic(gemm1=_TOKENWISE, gemm2=_NARROW),
)


def _hungriest_calls(weights: Weights, top_k: int) -> Iterator[LayerProblem]:
    """Yields calls that route, add a shared term, and may end in a norm: no other needs more."""
    plain = plain_layer(weights, 1, top_k)
    for tactic in _TACTICS:
        if refusal(H100, tactic.gemm1, plain.shape.operands) is None:
            for finalize in [None, Finalize()] if weights.hidden <= MAX_HIDDEN else [None]:
                yield plain._replace(shared=plain.x.data, finalize=finalize, constraints=Constraints(tactic))


def _scratch_bytes(problem: LayerProblem | BatchProblem) -> int:
    return dispatch.plan(H100, problem, dispatch.select(H100, problem)).scratch_bytes()


@functools.lru_cache(maxsize=256)
def _peaks(weights: Weights, top_k: int, max_tokens: int) -> list[tuple[LayerProblem, dict[int, int]]]:
    """Returns each call with its scratch at the end of each schedule, where the need may fall again."""
    return [
        (
            call,
            {
                at.tokens: dispatch.plan(H100, at, schedule).scratch_bytes()
                for at, schedule in coverage.schedules(H100, call, max_tokens)
            },
        )
        for call in _hungriest_calls(weights, top_k)
    ]


@functools.lru_cache(maxsize=2**15)
def most_scratch(weights: Weights, top_k: int, tokens: int) -> int:
    """Returns the most bytes that any call needs with up to so many tokens."""
    horizon = 1 << tokens.bit_length()  # so that nearby counts share their search for the peaks
    sizes = []
    for call, peaks in _peaks(weights, top_k, horizon):
        sizes += [size for count, size in peaks.items() if count < tokens]
        sizes.append(_scratch_bytes(call._replace(tokens=tokens)))
    return max(sizes)


def most_block_scratch(
    weights: Weights, top_k: int, tokens: int, makes_logits: bool, shared: Weights | None
) -> int:
    """Returns the same for calls that may also run a router's linear layer and a gated shared expert."""
    extras = Plan()
    scratch_products(extras, tokens, weights.experts if makes_logits else 0, has_gate=shared is not None)
    if shared is None:
        return extras.scratch_bytes() + most_scratch(weights, top_k, tokens)

    def with_shared(has_gate: bool) -> int:
        if together := joined(weights, shared, top_k, has_gate):
            return most_scratch(together, top_k, tokens)
        apart = Plan()
        scratch_rows(apart, "shared expert's output", tokens, weights.hidden)
        return apart.scratch_bytes() + most_scratch(shared, 1, tokens) + most_scratch(weights, top_k, tokens)

    return extras.scratch_bytes() + max(map(with_shared, [False, True]))


@functools.lru_cache(maxsize=256)
def most_batch_scratch(weights: Weights, capacity: int) -> int:
    """Returns the most bytes that padded batches of this capacity need: their input is then in 16 bits."""
    plain, device = plain_layer(weights, 1, 1), weights.w2.data.device
    sizes, strides = (
        (weights.w2.experts, capacity, weights.hidden),
        (capacity * weights.hidden, weights.hidden, 1),
    )
    x, out = (Operand(name, sizes, strides, plain.x.dtype, device, 0) for name in ["x", "out"])
    counts = Operand("counts", sizes[:1], (1,), torch.int32, device, 0)
    narrow = Constraints(Tactic(gemm1=_NARROW, gemm2=_NARROW))
    return _scratch_bytes(BatchProblem(1, plain.shape, weights, Input(x, x.dtype), counts, out, narrow))
