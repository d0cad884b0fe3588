"""All that affects which tactic is fastest, besides the GPU and the token count. These are tables' keys.

A new field needs a default that describes the layers from before it, so that their tables still match.
"""

import functools
from typing import NamedTuple

from cute_kernels.specs.decode import LONGEST_ROW, MAX_SLOTS
from cute_kernels.specs.formats import ActivationFormat, WeightFormat
from launch.formats import DENSE, FORMATS, Format

# Endings of a layer's `dtype`.
STATIC = "_static"  # h has a static scale, which saves a launch
WEIGHT_ONLY = "_weight_only"


class OperandFormats(NamedTuple):
    """The two operands of a layer's GEMMs, as they are multiplied."""

    weights: WeightFormat
    input: ActivationFormat

    @property
    def weight_only(self) -> bool:
        return self.weights.element != self.input.element


@functools.cache
def _operand_formats(form: Format, weight_only: bool) -> OperandFormats:
    quantized = form.quantized_input("none" if weight_only else "auto")
    return OperandFormats(form.weight_format("bfloat16"), quantized or ActivationFormat("bfloat16"))


class LayerShape(NamedTuple):
    dtype: str  # of the weights, or their format
    experts: int
    local_experts: int
    top_k: int
    hidden: int
    intermediate: int
    activation: str
    gated: bool
    bias: bool

    @property
    def format(self) -> Format:
        return FORMATS.get(self.dtype.removesuffix(STATIC).removesuffix(WEIGHT_ONLY), DENSE)

    @property
    def operands(self) -> OperandFormats:
        """Returns its formats, with bf16 standing for both 16-bit types, whose speed is the same."""
        return _operand_formats(self.format, self.dtype.endswith(WEIGHT_ONLY))

    @property
    def w13_rows(self) -> int:
        return self.intermediate * (2 if self.gated else 1)

    @property
    def row_bytes(self) -> int:
        """Returns the bytes of a row of x or of h, whichever is longer, as it is multiplied."""
        return max(self.hidden, self.intermediate) * self.operands.input.bits // 8

    @property
    def expert_bytes(self) -> int:
        return self.hidden * (self.w13_rows + self.intermediate) * self.operands.weights.bits // 8

    def can_decode(self, tokens: int) -> bool:
        """Returns whether the decode kernels can run so many tokens."""
        return tokens * self.top_k <= MAX_SLOTS and self.row_bytes <= LONGEST_ROW


class AllreduceShape(NamedTuple):
    world: int
    hidden: int
