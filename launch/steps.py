"""The layer's three steps, for callers who put their own work between them."""

from typing import NamedTuple

from torch import Tensor

from launch.experts import Experts
from launch.planning.calls import plan_gemm1, plan_gemm2, plan_sort
from launch.planning.operand import expect_type
from launch.planning.tactic import Tactic
from launch.quantized import Quantized, with_input
from launch.runtime.dispatch import execute
from launch.tuning import selection


class SortedRows(NamedTuple):
    """The `T * top_k` choices as rows: by expert, then in their original order, with no padding.

    Skipped choices come last, from `offsets[E]` on.
    """

    offsets: Tensor  # int32 [E + 1]: local expert e has rows offsets[e] to offsets[e + 1]
    token_of_row: Tensor  # int32 [T * top_k]
    weight_of_row: Tensor  # fp32 [T * top_k]
    row_of_slot: Tensor  # int32 [T, top_k]: -1 where the choice is skipped


def sort_by_expert(
    topk_ids: Tensor, topk_weights: Tensor, experts: Experts, *, num_tokens: Tensor | None = None
) -> SortedRows:
    """Groups the choices by expert. The arguments are those of `fused_experts`."""
    expect_type("experts", experts, Experts)
    tensors = {
        "topk_ids": topk_ids,
        "topk_weights": topk_weights,
        "num_tokens": num_tokens,
        **experts._tensors,
    }
    results = execute(plan_sort, tensors, experts._options)
    return SortedRows(*(results[name] for name in SortedRows._fields))


def _order(order: SortedRows | Tensor) -> dict[str, Tensor]:
    return order._asdict() if isinstance(order, SortedRows) else {"offsets": order}


def grouped_gemm1(
    x: Tensor | Quantized,
    order: SortedRows | Tensor,
    experts: Experts,
    *,
    out: Tensor | None = None,
    tactic: Tactic | None = None,
) -> Tensor:
    """Returns h, `[rows, I]`: each row's product with `w13`, after the bias, the activation and `h_smooth`.

    With `SortedRows`, x is `[T, H]` and is gathered. With only int32 `[E + 1]` offsets, x is
    `[rows, H]` and grouped by expert already. Rows that belong to no expert are not written.
    `out` must not overlap x.
    """
    tensors, options = with_input("x", x, experts)
    tensors |= {"out": out, **_order(order)}
    return execute(plan_gemm1, tensors, options, selection.given_or_best(tactic))["out"]


def grouped_gemm2(
    h: Tensor | Quantized,
    order: SortedRows | Tensor,
    experts: Experts,
    *,
    out: Tensor | None = None,
    shared: Tensor | None = None,
    tactic: Tactic | None = None,
    workspace: Tensor | None = None,
) -> Tensor:
    """Multiplies h, `[rows, I]`, by `w2`, and adds the bias.

    With `SortedRows` it returns each token's weighted sum, `[T, H]`. With only offsets it returns
    `[rows, H]`, unweighted, and does not write rows that belong to no expert. `out` must not
    overlap h.
    """
    tensors, options = with_input("h", h, experts)
    tensors |= {"out": out, "shared": shared, "workspace": workspace, **_order(order)}
    return execute(plan_gemm2, tensors, options, selection.given_or_best(tactic))["out"]
