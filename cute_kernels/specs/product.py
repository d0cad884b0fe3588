"""What a product of weights and tokens computes, whichever kernel runs it."""

from dataclasses import dataclass
from typing import Literal

from cute_kernels.specs.quantize import Codes, Coding

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu2", "swiglu_oai")
Weighting = Literal["before_bias", "after_bias"]


@dataclass(frozen=True)
class Activation:
    name: str
    gate: Literal["first", "second"] | None  # which of a pair of weight rows is the gate
    clamped: bool


@dataclass(frozen=True)
class Quant:
    """Both operands are 8-bit codes."""

    codes: Codes
    block_dtype: Literal["float32", "ue8m0"] | None = None  # of the weights' scales, if they are by block
    smooth: bool = False  # each output column has a factor


@dataclass(frozen=True, kw_only=True)
class ProductSpec:
    """out[row] = activation(weights[expert] @ x[row] + bias), with the row's routing weight."""

    dtype: str
    gather: bool = False  # a row's input is x[token_of_row[row]]
    activation: Activation | None = None
    bias_dtype: str | None = None
    weighting: Weighting | None = None
    quant: Quant | None = None
    coding: Coding | None = None  # of the output, after it is rounded to `dtype`

    @property
    def gated(self) -> bool:
        return self.activation is not None and self.activation.gate is not None

    @property
    def block_scaled(self) -> bool:
        return self.quant is not None and self.quant.block_dtype is not None

    @property
    def ue8m0(self) -> bool:
        return self.quant is not None and self.quant.block_dtype == "ue8m0"

    @property
    def scales_at_end(self) -> bool:
        """Whether the sums still lack their scales when they reach the epilogue."""
        return False

    @property
    def token_terms(self) -> list[str]:
        """What the epilogue needs to know of each token."""
        return ["weight"] * (self.weighting is not None) + ["scale"] * self.scales_at_end

    @property
    def channel_terms(self) -> list[str]:
        smooth = self.quant is not None and self.quant.smooth
        return ["scale"] * self.scales_at_end + ["bias"] * bool(self.bias_dtype) + ["smoothing"] * smooth
