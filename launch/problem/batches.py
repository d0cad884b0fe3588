"""Checks a call whose rows arrive in a padded batch for each expert, as from a low-latency all-to-all."""

from typing import NamedTuple

import torch

from launch.arguments.checks import expect_integer
from launch.arguments.operands import Operand, Operands
from launch.problem.activations import Input, check_input
from launch.problem.layer import Constraints
from launch.problem.routing import check_rows
from launch.problem.shape import LayerShape
from launch.problem.weights import ExpertOptions, Weights, check_weights


class BatchOptions(NamedTuple):
    experts: ExpertOptions
    quantized_from: torch.dtype | None  # if x is a `Quantized`, the type that it stands for
    # Only the device knows how full the batches are, so these two choose the tiles.
    tokens: int  # over all ranks
    top_k: int
    constraints: Constraints


class BatchProblem(NamedTuple):
    tokens: int  # over all ranks. They choose the tiles, and size nothing.
    shape: LayerShape
    weights: Weights
    x: Input
    counts: Operand
    out: Operand
    constraints: Constraints

    @property
    def capacity(self) -> int:
        return self.x.data.shape[1]

    @property
    def rows(self) -> int:
        return self.shape.local_experts * self.capacity


def _check_packed(batches: Operand) -> Operand:
    """Raises unless the batches are one matrix of rows."""
    experts, capacity, hidden = batches.shape
    wanted = zip(batches.shape, batches.strides, (capacity * hidden, hidden, 1), strict=True)
    if experts * capacity and any(size > 1 and stride != packed for size, stride, packed in wanted):
        raise ValueError(f"{batches.name} has strides {list(batches.strides)}; it must be contiguous")
    return batches.expect_aligned()


def check_batches(operands: Operands, options: BatchOptions) -> BatchProblem:
    options.constraints.check()
    expect_integer("tokens", options.tokens, 1)
    weights = check_weights(operands, options.experts)
    local = weights.w2.experts
    sizes = {"E": local, "capacity": None, "H": weights.hidden}
    x = check_input(operands, "x", sizes, weights.w13, options.quantized_from)
    sizes["capacity"] = _check_packed(x.data).shape[1]
    counts = operands["counts"].expect({"E": local}, [torch.int32]).expect_dense_last()
    out = _check_packed(operands["out"].expect(sizes, [x.dtype]))
    shape = weights.shape(options.top_k)
    problem = BatchProblem(options.tokens, shape, weights, x, counts, out, options.constraints)
    check_rows(problem.rows, 1)
    return problem
