"""The layer's three steps, for callers who put their own work between them."""

from typing import Any, NamedTuple

from torch import Tensor

from launch.experts import Experts
from launch.ops.calls import GEMM1, GEMM2, SORT
from launch.planning.operand import expect_type
from launch.planning.tactic import Tactic
from launch.quantized import Quantized, with_input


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
    results = SORT.call(tensors, experts._options)
    return SortedRows(*[results[name] for name in SortedRows._fields])


def _operands(order: SortedRows | Tensor, experts: Experts) -> dict[str, Any]:
    expect_type("experts", experts, Experts)
    return experts._tensors | (order._asdict() if isinstance(order, SortedRows) else {"offsets": order})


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
    tensors = _operands(order, experts) | {"out": out}
    return GEMM1.call(*with_input("x", x, tensors, experts._options), tactic)["out"]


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
    tensors = _operands(order, experts) | {"out": out, "shared": shared, "workspace": workspace}
    return GEMM2.call(*with_input("h", h, tensors, experts._options), tactic)["out"]
