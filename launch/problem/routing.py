"""Checks where each token's experts come from: logits and a router, or choices that were made elsewhere."""

import math
from typing import NamedTuple

import torch

from cute_kernels.specs.routing import (
    GROUP_SCORINGS,
    MAX_EXPERTS,
    MAX_GROUPS,
    MAX_TOP_K,
    SCORINGS,
    RoutingRule,
)
from launch.arguments.checks import INT32_LIMIT, expect_choice, expect_flag, expect_integer
from launch.arguments.names import Outputs
from launch.arguments.operands import FLOATS, INTEGERS, Operand, Operands, dtype_name_of
from launch.problem.activations import Input

MAX_ROWS = INT32_LIMIT // 2  # tokens * top_k


class RouterOptions(NamedTuple):
    """The fields of `Router` that are not tensors."""

    top_k: int
    scoring: str = "softmax"
    renormalize: bool = True
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0
    group_scoring: str = "top2"
    round_logits: bool = True

    def check(self) -> None:
        expect_integer("top_k", self.top_k, 1, MAX_TOP_K)
        expect_choice("scoring", self.scoring, SCORINGS)
        expect_flag("renormalize", self.renormalize)
        expect_flag("round_logits", self.round_logits)
        expect_integer("groups", self.groups, 1, MAX_GROUPS)
        expect_integer("top_groups", self.top_groups, 1, self.groups)
        expect_choice("group_scoring", self.group_scoring, GROUP_SCORINGS)
        if not isinstance(self.scale, int | float) or not math.isfinite(self.scale):
            raise ValueError(f"scale={self.scale!r}; it must be a finite number")

    def check_experts(self, experts: int) -> None:
        expect_integer("the number of experts in logits", experts, 1, MAX_EXPERTS)
        size, remainder = divmod(experts, self.groups)
        smallest = 2 if self.group_scoring == "top2" else 1
        if self.groups > 1 and (remainder or size < smallest):
            raise ValueError(
                f"groups={self.groups} must split {experts} experts into equal groups of {smallest} or more"
            )
        if self.top_k > size * self.top_groups:
            raise ValueError(f"top_k={self.top_k}, but only {size * self.top_groups} experts can be chosen")


class Linear(NamedTuple):
    """A router's linear layer."""

    weight: Operand
    bias: Operand | None


class Logits(NamedTuple):
    """Choices that are still to be made."""

    source: Operand | Linear  # the logits, or the layer that makes them from x
    router: RouterOptions
    bias: Operand | None = None
    out_ids: Operand | None = None  # where they are reported
    out_weights: Operand | None = None

    @property
    def experts(self) -> int:
        return self.source.weight.shape[0] if isinstance(self.source, Linear) else self.source.shape[1]

    @property
    def top_k(self) -> int:
        return self.router.top_k

    @property
    def rule(self) -> RoutingRule:
        router = self.router
        return RoutingRule(
            experts=self.experts,
            top_k=router.top_k,
            scoring=router.scoring,
            renormalize=bool(router.renormalize),
            groups=router.groups,
            top_groups=router.top_groups,
            logits_dtype="float32" if isinstance(self.source, Linear) else self.source.dtype_name,
            bias_dtype=dtype_name_of(self.bias),
            group_scoring=router.group_scoring,
        )


class GivenChoices(NamedTuple):
    topk_ids: Operand
    topk_weights: Operand

    @property
    def top_k(self) -> int:
        return self.topk_ids.shape[1]


class EveryToken(NamedTuple):
    """The routing of a shared expert that has launches of its own."""

    top_k: int = 1


Routing = Logits | GivenChoices | EveryToken


def check_rows(tokens: int, top_k: int) -> None:
    expect_integer("tokens * top_k", tokens * top_k, 0, MAX_ROWS)


def check_linear(operands: Operands, experts: int | None = None, hidden: int | None = None) -> Linear | None:
    """Returns a router's linear layer, or None if it has none."""
    if not (weight := operands.optional_vector("router_weight", {"E": experts, "H": hidden}, FLOATS)):
        if "router_weight_bias" in operands:
            raise ValueError("the router's weight_bias is added to its product with x, so it needs a weight")
        return None
    if weight.shape[0] > 1:
        pitch_limit = (INT32_LIMIT - 1) // weight.dtype.itemsize
        expect_integer("the row stride of router_weight", weight.strides[0], weight.shape[1], pitch_limit)
    bias = operands.optional_vector("router_weight_bias", {"E": weight.shape[0]}, FLOATS)
    return Linear(weight.expect_aligned(), bias)


def _check_routing(
    operands: Operands, source: Operand | Linear, router: RouterOptions, tokens: int, experts: int
) -> Logits:
    router.check_experts(experts)
    check_rows(tokens, router.top_k)
    sizes = {"T": tokens, "top_k": router.top_k}
    reports = (
        operands.optional("out_ids", sizes, [torch.int32]),
        operands.optional("out_weights", sizes, [torch.float32]),
    )
    bias = operands.optional_vector("bias", {"E": experts}, FLOATS)
    return Logits(source, router, bias, *(report and report.expect_contiguous() for report in reports))


def check_logits(
    operands: Operands, router: RouterOptions, tokens: int | None = None, experts: int | None = None
) -> Logits:
    router.check()
    if "router_weight" in operands:
        raise ValueError(
            "logits were given, and the router has a weight to make them from x; pass logits=None to a "
            "layer, or use a Router without a weight"
        )
    if "logits" not in operands:
        raise TypeError("logits is None, and the router has no weight to make them from x")
    logits = operands["logits"].expect({"T": tokens, "E": experts}, FLOATS)
    return _check_routing(operands, logits, router, *logits.shape)


def check_router(operands: Operands, router: RouterOptions, x: Input, experts: int) -> Logits:
    """Checks how a layer routes x: by logits that are given, or by its router's linear layer."""
    tokens, hidden = x.data.shape
    if "logits" in operands or not (linear := check_linear(operands, experts, hidden)):
        return check_logits(operands, router, tokens, experts)
    if x.is_quantized:
        raise TypeError("x is Quantized, but the router's weight multiplies it in 16 bits; pass logits")
    router.check()
    return _check_routing(operands, linear, router, tokens, experts)


def check_choices(operands: Operands, tokens: int | None = None) -> GivenChoices:
    ids = operands["topk_ids"].expect({"T": tokens, "top_k": None}, INTEGERS)
    tokens, top_k = ids.shape
    expect_integer("top_k", top_k, 1, MAX_TOP_K)
    check_rows(tokens, top_k)
    return GivenChoices(ids, operands["topk_weights"].expect({"T": tokens, "top_k": top_k}, FLOATS))


def route_outputs(tokens: int, top_k: int) -> Outputs:
    return {"topk_ids": ((tokens, top_k), torch.int32), "topk_weights": ((tokens, top_k), torch.float32)}


def sort_outputs(local_experts: int, tokens: int, top_k: int) -> Outputs:
    return {
        "offsets": ((local_experts + 1,), torch.int32),
        "token_of_row": ((tokens * top_k,), torch.int32),
        "weight_of_row": ((tokens * top_k,), torch.float32),
        "row_of_slot": ((tokens, top_k), torch.int32),
    }
