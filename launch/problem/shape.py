"""All that affects which tactic is fastest, besides the GPU and the token count. These are tables' keys.

A new field needs a default that describes the layers from before it, so that their tables still match.
"""

import functools
from typing import NamedTuple

from cute_kernels.specs.base import WARP, ceil_div
from cute_kernels.specs.decode import MAX_SLOTS, longest_row, window_format
from cute_kernels.specs.formats import ActivationFormat, WeightFormat
from launch.formats import DENSE, FORMATS, Format

_STATIC = "_static"  # h has a static scale, which saves a launch
_INPUT_ENDINGS = {
    "auto": "",
    "none": "_weight_only",
    "fp8": "_fp8",
}  # for an `input_quant` that changes the input


class OperandFormats(NamedTuple):
    """The two operands of a layer's GEMMs, as they are multiplied."""

    weights: WeightFormat
    input: ActivationFormat

    @property
    def converts_weights(self) -> bool:
        return self.weights.element != self.input.element


def key_dtype(form: Format, input_quant: str, static: bool) -> str:
    """Returns the `dtype` of a layer with quantised weights: their format, and what is done to its input."""
    if static:
        return form.name + _STATIC
    is_default = form.input_format(input_quant) == form.input_format("auto")
    return form.name + ("" if is_default else _INPUT_ENDINGS[input_quant])


@functools.cache
def _formats_of(dtype: str) -> tuple[Format, OperandFormats]:
    """Undoes `key_dtype`."""
    keys = {
        form.name + ending: (form, quant)
        for form in FORMATS.values()
        for quant, ending in _INPUT_ENDINGS.items()
    }
    form, input_quant = keys.get(dtype.removesuffix(_STATIC), (DENSE, "auto"))
    converted = form.input_format(input_quant)
    return form, OperandFormats(form.weight_format("bfloat16"), converted or ActivationFormat("bfloat16"))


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
    shared_expert: bool = False  # one more expert, which every token has, runs in the same launches

    @property
    def slots(self) -> int:
        """Returns the experts that a token goes to, and so its rows."""
        return self.top_k + 1 if self.shared_expert else self.top_k

    @property
    def format(self) -> Format:
        return _formats_of(self.dtype)[0]

    @property
    def operands(self) -> OperandFormats:
        """Returns its formats, with bf16 standing for both 16-bit types, whose speed is the same."""
        return _formats_of(self.dtype)[1]

    @property
    def w13_rows(self) -> int:
        return self.intermediate * (2 if self.gated else 1)

    @property
    def row_bytes(self) -> int:
        """Returns the bytes of a row of x or of h, whichever is longer, in the decode kernels."""
        return max(self.hidden, self.intermediate) * window_format(*self.operands).bits // 8

    @property
    def expert_bytes(self) -> int:
        return self.hidden * (self.w13_rows + self.intermediate) * self.operands.weights.bits // 8

    def can_decode(self, tokens: int) -> bool:
        """Returns whether the decode kernels can run so many tokens."""
        slots, held = tokens * self.slots, self.local_experts + (1 if self.shared_expert else 0)
        # Before it holds rows, the window holds a mask for each expert, with a bit for each slot.
        mask_bytes = 4 * ceil_div(slots, WARP) * held
        return slots <= MAX_SLOTS and max(self.row_bytes, mask_bytes) <= longest_row(self.operands.weights)


class AllreduceShape(NamedTuple):
    world: int
    hidden: int
