"""Checks a call of `allreduce`."""

from typing import NamedTuple

from launch.arguments.checks import expect_integer
from launch.arguments.operands import FLOATS, HALVES, INTEGERS, Operand, Operands
from launch.problem.activations import check_output
from launch.problem.finalize import Finalize, NormOptions, Ranks, check_finalize


class AllreduceOptions(NamedTuple):
    norm: NormOptions | None
    comm: str | None  # the name of a `Communicator`
    strategy: str | None


class WeightedSlots(NamedTuple):
    """The fields of an `ExpertOutputs` that say how its rows are summed."""

    weights: Operand
    expert_ids: Operand | None
    num_active: Operand | None
    shared: Operand | None


class AllreduceProblem(NamedTuple):
    tokens: int
    rows: Operand  # [T, H], or [slots, T, H]
    slots: WeightedSlots | None
    out: Operand | None
    finalize: Finalize

    @property
    def hidden(self) -> int:
        return self.rows.shape[-1]


def _check_slots(operands: Operands, rows: Operand) -> WeightedSlots:
    slots, tokens, hidden = rows.shape
    expect_integer("the number of slots in rows", slots, 1)
    rows.expect_dense_last().expect_aligned()
    expert_ids = operands.optional_vector("expert_ids", {"slots": slots}, INTEGERS)
    weights = operands["weights"].expect({"E": None if expert_ids else slots, "T": tokens}, FLOATS)
    expect_integer("the number of experts in weights", weights.shape[0], 1)
    shared = operands.optional("shared", {"T": tokens, "H": hidden}, [rows.dtype])
    return WeightedSlots(weights, expert_ids, operands.optional_scalar("num_active", INTEGERS), shared)


def check_allreduce(
    operands: Operands, options: AllreduceOptions, ranks: Ranks | None = None
) -> AllreduceProblem:
    if "rows" in operands:
        rows = operands["rows"].expect({"slots": None, "T": None, "H": None}, HALVES)
        slots = _check_slots(operands, rows)
    else:
        rows, slots = operands["x"].expect({"T": None, "H": None}, HALVES), None
    tokens, hidden = rows.shape[-2:]
    finalize = check_finalize(operands, options.norm, ranks, (tokens, hidden), rows.dtype)
    out = check_output(operands, "out", {"T": tokens, "H": hidden}, rows.dtype)
    return AllreduceProblem(tokens, rows, slots, out, finalize._replace(strategy=options.strategy))
