"""What a matmul of experts' weights and tokens computes, whether the tiled or the decode kernels run it."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from cute_kernels.specs.base import Address, Float, Int, Long
from cute_kernels.specs.formats import ActivationFormat, WeightFormat
from cute_kernels.specs.groups import GroupLayout, group_layout

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu2", "swiglu_oai", "swiglu_step", "situ")
OAI_ALPHA = 1.702  # the factor inside the sigmoid of "swiglu_oai"
SITU_GATE_BOUND, SITU_UP_BOUND = 4.0, 25.0  # that its two tanh approach
Weighting = Literal["before_bias", "after_bias"]

# Operands move in slices: 128 bytes of K from each row, which is the width of the 128-byte swizzle.
SLICE_BYTES = 128
SLICE = SLICE_BYTES // 2  # in 16-bit words, the unit in which kernels count K whatever the format


@dataclass(frozen=True)
class Activation:
    name: str
    gate: Literal["first", "second"] | None  # which of a pair of weight rows is the gate
    clamped: bool


class OrderParams(NamedTuple):
    """The sort's results. A row is one of a token's choices, and rows are grouped by expert."""

    offsets: Address = 0  # int32 [experts + 1]: each expert's first row
    token_of_row: Address = 0
    weight_of_row: Address = 0  # the routing weights


class BiasParams(NamedTuple):
    base: Address = 0
    expert_stride: Long = 0
    column_stride: Int = 1
    pair_stride: Int = 0  # from the first row of a gated pair to the second


class InputScaleParams(NamedTuple):
    base: Address = 0
    row_stride: Long = 0
    block_stride: Long = 0


class WeightScaleParams(NamedTuple):
    """Half h of output column c has the scales of weight row `c * column_step + h * pair_step`."""

    base: Address = 0
    expert_stride: Int = 0
    row_stride: Int = 0  # from one row of scales to the next
    block_stride: Int = 0  # along K
    column_step: Int = 0
    pair_step: Int = 0


class ZeroPointParams(NamedTuple):
    base: Address = 0  # int32 [experts, rows / 8, groups]: a nibble for each row
    expert_stride: Int = 0
    row_stride: Int = 0


class GlobalScaleParams(NamedTuple):
    base: Address = 0  # fp32
    expert_stride: Int = 0
    pair_stride: Int = 0  # from that of a gated pair's first row to that of its second


class SmoothingParams(NamedTuple):
    base: Address = 0  # fp32: a factor for each output column
    expert_stride: Long = 0


class SharedExpertParams(NamedTuple):
    """The shared expert is the last of the experts, and has their strides. For it, these replace each `base`.

    So each lies as far before the shared expert's tensor as the routed experts' tensor is long.
    """

    weight_scales: Address = 0
    zero_points: Address = 0
    global_scales: Address = 0
    bias: Address = 0
    smoothing: Address = 0


class MatmulParams(NamedTuple):
    order: OrderParams
    x: Address
    x_pitch: Int
    bias: BiasParams
    out: Address
    out_pitch: Int
    experts: Int
    rows: Int
    columns: Int  # of the output
    depth: Int  # 16-bit words in a row of the weights
    limit: Float  # of a clamped activation
    x_scales: InputScaleParams
    weight_scales: WeightScaleParams
    smoothing: SmoothingParams
    out_scales: Address  # a static scale to read, or fp32 [blocks, rows] to write
    zero_points: ZeroPointParams
    global_scales: GlobalScaleParams
    shared_expert: SharedExpertParams


@dataclass(frozen=True, kw_only=True)
class MatmulSpec:
    """Computes out[row] = activation(weights[expert] @ x[row] + bias), with the row's routing weight."""

    weights: WeightFormat
    input: ActivationFormat  # as it is multiplied. A static scale is one for each token, with a stride of 0.
    out_dtype: str  # the 16-bit type that results are rounded to
    converted_output: ActivationFormat | None = None  # the form in which the next matmul reads them
    gather: bool = False  # a row's input is x[token_of_row[row]]
    activation: Activation | None = None
    bias_dtype: str | None = None
    weighting: Weighting | None = None  # where the routing weight is applied
    smoothing: bool = False  # each output column has a factor
    has_shared_expert: bool = False  # the last expert has tensors of its own

    @property
    def gated(self) -> bool:
        return self.activation is not None and self.activation.gate is not None

    @property
    def converts_weights(self) -> bool:
        """Returns whether the weights must be converted, in registers, before they are multiplied."""
        return self.weights.element != self.input.element

    @property
    def reorders_input(self) -> bool:
        """Returns whether `mma.sync` must load the input in another order, to match 8-bit weights'."""
        return self.converts_weights and not self.input.interleaved

    @property
    def slice_bytes(self) -> int:
        """Returns the bytes of a row in one slice of the weights."""
        return SLICE_BYTES

    @property
    def groups(self) -> GroupLayout:
        return group_layout(self.weights, self.slice_bytes)

    @property
    def group_bytes(self) -> int:
        """Returns the shared memory that the group scales and zero points of 16 rows of a slice take."""
        return self.groups.strip_bytes if self.weights.by_group else 0

    @property
    def input_ratio(self) -> int:
        """Returns how many slices of the input span the same K as one slice of the weights."""
        return self.input.bits // self.weights.bits

    @property
    def scales_in_epilogue(self) -> bool:
        """Returns whether the scales that hold for all of K are left to the epilogue."""
        return False

    @property
    def token_terms(self) -> list[str]:
        """Returns the names of the values that the epilogue loads for each token."""
        needed = {
            "weight": self.weighting is not None,
            "scale": self.scales_in_epilogue and self.input.is_quantized,
        }
        return [name for name, is_needed in needed.items() if is_needed]

    @property
    def channel_terms(self) -> list[str]:
        """Returns the names of the values that the epilogue loads for each weight row."""
        needed = {
            "scale": self.scales_in_epilogue and self.weights.by_channel,
            "global_scale": self.weights.global_scale,
            "bias": self.bias_dtype,
            "smoothing": self.smoothing,
        }
        return [name for name, is_needed in needed.items() if is_needed]
