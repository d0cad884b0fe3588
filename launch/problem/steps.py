"""Checks the calls that are one step of a layer: routing, the sort, and each GEMM."""

import math
from typing import NamedTuple

import torch

from launch.arguments.operands import INTEGERS, Operand, Operands
from launch.problem.activations import Input, check_input, check_output
from launch.problem.routing import (
    GivenChoices,
    Logits,
    RouterOptions,
    check_choices,
    check_logits,
    check_rows,
)
from launch.problem.shape import LayerShape
from launch.problem.tactic import Tactic
from launch.problem.weights import ExpertOptions, Matrix, Weights, check_weights


class GemmOptions(NamedTuple):
    experts: ExpertOptions
    quantized_from: torch.dtype | None  # if the input is a `Quantized`, the type that it stands for
    tactic: Tactic | None


class RouteProblem(NamedTuple):
    tokens: int
    routing: Logits


class SortProblem(NamedTuple):
    tokens: int
    weights: Weights
    routing: GivenChoices
    num_tokens: Operand | None


class GemmProblem(NamedTuple):
    """One GEMM. Rows that arrive sorted, with only their offsets, count as tokens with one choice each."""

    tokens: int
    shape: LayerShape
    matrix: Matrix
    is_gemm1: bool
    order: tuple[Operand, ...]  # the fields of a `SortedRows`, or only the first
    input: Input
    shared: Operand | None
    out: Operand | None
    tactic: Tactic | None

    @property
    def rows(self) -> int:
        return self.tokens * self.shape.top_k

    @property
    def has_only_offsets(self) -> bool:
        return len(self.order) == 1


def check_route(operands: Operands, router: RouterOptions) -> RouteProblem:
    routing = check_logits(operands, router)
    return RouteProblem(operands["logits"].shape[0], routing)


def check_sort(operands: Operands, options: ExpertOptions) -> SortProblem:
    routing, weights = check_choices(operands), check_weights(operands, options)
    return SortProblem(
        routing.topk_ids.shape[0], weights, routing, operands.optional_scalar("num_tokens", INTEGERS)
    )


def _check_order(
    operands: Operands, weights: Weights, input_name: str
) -> tuple[int, LayerShape, tuple[Operand, ...]]:
    """Returns the token count and the shape that choose the GEMM's tile, and the sort's results."""
    local = weights.w2.experts
    offsets = operands["offsets"].expect({"E + 1": local + 1}, [torch.int32]).expect_dense_last()
    if "row_of_slot" not in operands:
        rows = math.prod(operands[input_name].shape[:1])
        check_rows(rows, 1)
        return rows, weights.shape(1)._replace(experts=local), (offsets,)
    slots = operands["row_of_slot"].expect({"T": None, "top_k": None}, [torch.int32]).expect_contiguous()
    tokens, top_k = slots.shape
    check_rows(tokens, top_k)
    token_of_row = operands["token_of_row"].expect({"T * top_k": tokens * top_k}, [torch.int32])
    weight_of_row = operands["weight_of_row"].expect({"T * top_k": tokens * top_k}, [torch.float32])
    order = offsets, token_of_row.expect_dense_last(), weight_of_row.expect_dense_last(), slots
    return tokens, weights.shape(top_k), order


def check_gemm1(operands: Operands, options: GemmOptions) -> GemmProblem:
    weights = check_weights(operands, options.experts)
    tokens, shape, order = _check_order(operands, weights, "x")
    x = check_input(operands, "x", {"T": tokens, "H": shape.hidden}, weights.w13, options.quantized_from)
    out = check_output(operands, "out", {"rows": tokens * shape.top_k, "I": shape.intermediate}, x.dtype)
    return GemmProblem(tokens, shape, weights.w13, True, order, x, None, out, options.tactic)


def check_gemm2(operands: Operands, options: GemmOptions) -> GemmProblem:
    weights = check_weights(operands, options.experts)
    tokens, shape, order = _check_order(operands, weights, "h")
    sizes = {"rows": tokens * shape.top_k, "I": shape.intermediate}
    h = check_input(operands, "h", sizes, weights.w2, options.quantized_from)
    sizes = {"T": tokens, "H": shape.hidden}
    shared, out = operands.optional("shared", sizes, [h.dtype]), check_output(operands, "out", sizes, h.dtype)
    problem = GemmProblem(tokens, shape, weights.w2, False, order, h, shared, out, options.tactic)
    if shared and problem.has_only_offsets:
        raise ValueError("shared is added to tokens, so it needs the SortedRows, not only offsets")
    return problem
