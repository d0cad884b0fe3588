"""How logits choose experts."""

from dataclasses import KW_ONLY, dataclass

from torch import Tensor

from launch.arguments.operands import FLOATS, is_traced, operands_of
from launch.problem.routing import RouterOptions, check_linear


class _Derived:
    """Declares attributes that are not fields, so that `dataclasses.replace` and `asdict` leave them out."""

    _options: RouterOptions
    _tensors: dict[str, Tensor]


@dataclass(frozen=True, eq=False)
class Router(_Derived):
    """Scores a token's logits in fp32, and takes the `top_k` best. Ties go to the lowest id.

    Args:
        top_k: Experts for each token, at most 32.
        scoring: "softmax", "sigmoid" or "sqrt_softplus".
        renormalize: Divide the chosen scores by their sum.
        bias: `[E]`, added to the scores for choosing only.
        groups: Consecutive experts form this many equal groups, at most 32.
        top_groups: Only the experts of this many best groups compete. Needed with `groups`.
        scale: Multiplies the final weights.
        group_scoring: "top2": a group scores the sum of its two best biased scores, as in DeepSeek-V3.
            "max": it scores its best, as in DeepSeek-V2 and Mistral Large 3.
        weight: `[E, H]` in bf16, fp16 or fp32. A layer then takes `logits=None`, and makes them as
            `x @ weight.T + weight_bias`, summed in fp32.
        weight_bias: `[E]`.
        round_logits: Round those logits to the type of `weight`, as most models do. DeepSeek-V3, GLM and
            Nemotron keep them in fp32.
    """

    top_k: int
    _: KW_ONLY
    scoring: str = "softmax"
    renormalize: bool = True
    bias: Tensor | None = None
    groups: int = 1
    top_groups: int | None = None
    scale: float = 1.0
    group_scoring: str = "top2"
    weight: Tensor | None = None
    weight_bias: Tensor | None = None
    round_logits: bool = True

    def __post_init__(self) -> None:
        top_groups = 1 if self.top_groups is None else self.top_groups
        options = RouterOptions(
            self.top_k,
            self.scoring,
            self.renormalize,
            self.groups,
            top_groups,
            self.scale,
            self.group_scoring,
            self.round_logits,
        )
        object.__setattr__(self, "_options", options)
        tensors = {"bias": self.bias, "router_weight": self.weight, "router_weight_bias": self.weight_bias}
        object.__setattr__(self, "_tensors", {name: t for name, t in tensors.items() if t is not None})
        if not is_traced():  # else the call checks them, when it runs
            options.check()
            operands = operands_of(tensors)
            linear = check_linear(operands)
            operands.optional_vector("bias", {"E": linear.weight.shape[0] if linear else None}, FLOATS)
        if self.groups > 1 and self.top_groups is None:
            raise ValueError(f"groups={self.groups} needs top_groups, the number of groups that compete")
