"""The layer's steps, for callers who put their own work between them."""

from typing import NamedTuple

from torch import Tensor

from launch.api.experts import Experts
from launch.api.quantized import Quantized, with_input
from launch.api.router import Router
from launch.arguments.checks import expect_type
from launch.arguments.names import Tensors
from launch.ops.calls import GEMM1, GEMM2, ROUTE, SORT
from launch.problem.steps import GemmOptions
from launch.problem.tactic import Tactic


class SortedRows(NamedTuple):
    """The `T * top_k` choices as rows: by expert, then in their original order, with no padding.

    Skipped choices come last, from `offsets[E]` on.
    """

    offsets: Tensor  # int32 [E + 1]: local expert e has rows offsets[e] to offsets[e + 1]
    token_of_row: Tensor  # int32 [T * top_k]
    weight_of_row: Tensor  # fp32 [T * top_k]
    row_of_slot: Tensor  # int32 [T, top_k]: -1 where the choice is skipped


def route(logits: Tensor, router: Router) -> tuple[Tensor, Tensor]:
    """Returns int32 `topk_ids` and fp32 `topk_weights`, both `[T, top_k]`, best expert first."""
    expect_type("router", router, Router)
    results = ROUTE.call({"logits": logits, **router._tensors}, router._options)
    return results["topk_ids"], results["topk_weights"]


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
    results = SORT.call(tensors, experts._options)
    return SortedRows(*[results[name] for name in SortedRows._fields])


def _gemm_arguments(
    name: str,
    given: Tensor | Quantized,
    order: SortedRows | Tensor,
    experts: Experts,
    tactic: Tactic | None,
    others: Tensors,
) -> tuple[Tensors, GemmOptions]:
    expect_type("experts", experts, Experts)
    if tactic is not None:
        expect_type("tactic", tactic, Tactic)
    sorted_rows = order._asdict() if isinstance(order, SortedRows) else {"offsets": order}
    tensors, quantized_from = with_input(name, given, experts._tensors | sorted_rows | others)
    return tensors, GemmOptions(experts._options, quantized_from, tactic)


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
    return GEMM1.call(*_gemm_arguments("x", x, order, experts, tactic, {"out": out}))["out"]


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
    others = {"out": out, "shared": shared, "workspace": workspace}
    return GEMM2.call(*_gemm_arguments("h", h, order, experts, tactic, others))["out"]
