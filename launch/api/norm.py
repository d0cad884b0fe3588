"""What follows the sum over ranks, and what it returns."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from launch.problem.finalize import NORM_TENSORS, NormOptions


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Norm:
    """`residual' = sum + bias + residual`, then `out = rms_norm(residual') * weight`.

    Both are computed in fp32. `residual'` is rounded to the activations' type before its norm is taken.

    Args:
        weight: `[H]`. Without it the norm is not scaled.
        residual: `[T, H]`, the same on every rank. It is added once, as is the bias.
        bias: `[H]`.
        eps: Added to the mean square.
        weight_offset: Added to `weight` and `pre_weight`: 1 for Gemma.
        pre_norm: Normalise `sum + bias` too, before the residual is added.
        pre_weight: `[H]`, the weight of that first norm.
        quant: Also quantise `out`: "fp8_static", "fp8_token", "fp8_block" (per 128), "nvfp4" or
            "nvfp4_swizzled".
        quant_scale: One fp32 on the device. "fp8_static" divides by it; NVFP4 multiplies by it.
        outputs: Which of "out", "residual" and "quant" to write. By default "out", "residual" if
            there is one, and "quant" if it is set.
        residual_out: Where to write the new residual. It may be `residual`.
    """

    weight: Tensor | None = None
    residual: Tensor | None = None
    bias: Tensor | None = None
    eps: float = 1e-6
    weight_offset: float = 0.0
    pre_norm: bool = False
    pre_weight: Tensor | None = None
    quant: str | None = None
    quant_scale: Tensor | None = None
    outputs: Collection[str] | None = None
    residual_out: Tensor | None = None

    @property
    def _tensors(self) -> dict[str, Tensor | None]:
        tensors = self.weight, self.residual, self.bias, self.pre_weight, self.quant_scale, self.residual_out
        return dict(zip(NORM_TENSORS, tensors, strict=True))

    @property
    def _options(self) -> NormOptions:
        outputs = [self.outputs] if isinstance(self.outputs, str) else self.outputs
        if outputs is None:
            has_residual = self.residual is not None or self.residual_out is not None
            wanted = {"out": True, "residual": has_residual, "quant": self.quant is not None}
            outputs = [name for name, is_wanted in wanted.items() if is_wanted]
        return NormOptions(self.eps, self.weight_offset, self.pre_norm, self.quant, tuple(outputs))


class Normed(NamedTuple):
    """The results of a `Norm`. One that was not asked for is None."""

    out: Tensor | None
    residual: Tensor | None
    quant: Tensor | None
    scales: Tensor | None


class ExpertOutputs(NamedTuple):
    """Every active expert's output for every token, still to be weighted and summed."""

    rows: Tensor  # [slots, T, H]
    weights: Tensor  # [E, T]
    expert_ids: Tensor | None = None  # [slots]: each slot's row of `weights`; by default its own index
    num_active: Tensor | None = None  # one integer on the device: later slots are not read
    shared: Tensor | None = None  # [T, H]: this rank's part of a shared expert's output
