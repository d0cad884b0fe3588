"""A layer's weights, and all that says how to compute with them."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from launch.arguments.names import Tensors
from launch.arguments.operands import INTEGERS, is_traced, operands_of
from launch.formats.base import Stored
from launch.problem.weights import DEFAULT_LIMITS, SCALES, ExpertOptions, Weights, check_weights
from launch.runtime.constants import int32_constant


def check_values(tensors: Tensors, options: ExpertOptions) -> None:
    """Raises if the weights hold values that the kernels would change. A call cannot, as it never waits."""
    for name in ["w13", "w2"]:
        stored = Stored.among(tensors, name)
        if not any(part is not None and part.is_meta for part in stored):
            options.format.check_values(name, stored, options.input_quant)


class _Derived:
    """Declares attributes that are not fields, so that `dataclasses.replace` and `asdict` leave them out."""

    _options: ExpertOptions
    _tensors: dict[str, Tensor]


@dataclass(frozen=True, eq=False, repr=False)
class Experts(_Derived):
    """The experts that this GPU holds. The tensors are used in place and never copied.

    Args:
        w13: `[E, 2I, H]` gate and up weights, or `[E, I, H]` if not `gated`. bf16 or fp16,
            or with `quant` float8_e4m3fn or int8. 4-bit codes are uint8 `[E, rows, columns / 2]`,
            or a checkpoint's own view of those bytes.
        w2: `[E, H, I]` down weights, of the same type.
        b13: `[E, 2I]` or `[E, I]` bias, ordered as the rows of `w13`.
        b2: `[E, H]` bias, added before the routing weight.
        activation: "silu", "gelu", "gelu_tanh", "relu2", gpt-oss's "swiglu_oai", Step's "swiglu_step", or
            Kimi K3's "situ".
        gated: Whether h is `activation(gate) * up`, or the activation of a single product.
        layout: The rows of `w13`: "gate_up", "up_gate", or "interleaved" with the gate first.
        limit: Clamps the gate from above, and up from both sides. "swiglu_step" clamps the gate after its
            SiLU. For that and "swiglu_oai" it is 7 by default.
        weight_on_input: The routing weight scales an expert's input, not its output.
        expert_map: For expert parallelism: each expert's index in `w13`, or -1 if it is elsewhere.
        expert_mask: The same as flags: `w13` holds the flagged experts, in order. It is read
            once, here, which waits for the device.
        quant: "fp8_block", "fp8_tensor", "fp8_channel", "mxfp8", "int8_block", "int8_channel", "mxfp4",
            "nvfp4" or "int4".
        w13_scale, w2_scale: A weight is its code times its scale. By block `[E, rows / 128, columns / 128]`,
            rounded up; by channel `[E, rows]`; by tensor `[E]`, or `[E, 2]` for the halves of `w13`.
            These are fp32, bf16 or fp16. For "mxfp8" and 4-bit weights `[E, rows, groups]`.
        w13_global_scale, w2_global_scale: NVFP4's fp32 multipliers, shaped as scales by tensor are.
        w13_zero_point, w2_zero_point: INT4's, as int32 `[E, rows / 8, groups]`. Without them, it is 8.
        x_scale, h_scale: One fp32 each, to quantise x or h with, in place of a scale for each token.
            Given `[E]`, the largest serves every expert, and each call takes a launch to find it.
        h_smooth: fp32 `[E, I]` or `[I]`. It multiplies h before that is quantised.
        input_quant: "auto" quantises x and h to the type of 8-bit weights, and "fp8" insists on FP8.
            "none" leaves them in 16 bits, as "auto" does for "mxfp8" and 4-bit weights. With "mxfp4" and
            "fp8", the range of the scales is checked here, which waits for the device.
    """

    w13: Tensor
    w2: Tensor
    _: KW_ONLY
    b13: Tensor | None = None
    b2: Tensor | None = None
    activation: str = "silu"
    gated: bool = True
    layout: str = "gate_up"
    limit: float | None = None
    weight_on_input: bool = False
    expert_map: Tensor | None = None
    expert_mask: Tensor | None = None
    quant: str | None = None
    w13_scale: Tensor | None = None
    w2_scale: Tensor | None = None
    x_scale: Tensor | None = None
    h_scale: Tensor | None = None
    h_smooth: Tensor | None = None
    input_quant: str = "auto"
    w13_global_scale: Tensor | None = None
    w2_global_scale: Tensor | None = None
    w13_zero_point: Tensor | None = None
    w2_zero_point: Tensor | None = None

    def __post_init__(self) -> None:
        limit = DEFAULT_LIMITS.get(self.activation) if self.limit is None else self.limit
        options = ExpertOptions(
            self.activation,
            self.gated,
            self.layout,
            limit,
            self.weight_on_input,
            self.quant,
            self.input_quant,
        )
        tensors = {"w13": self.w13, "w2": self.w2, "b13": self.b13, "b2": self.b2, "expert_map": self._map()}
        tensors |= {name: getattr(self, name) for name in SCALES}
        object.__setattr__(self, "_options", options)
        object.__setattr__(self, "_tensors", {name: t for name, t in tensors.items() if t is not None})
        if not is_traced():  # else the call checks them, when it runs
            self._weights()
            check_values(self._tensors, options)

    def __repr__(self) -> str:
        shapes = f"w13={list(self.w13.shape)}, w2={list(self.w2.shape)}"
        return f"Experts({shapes}, {self.quant or self.w2.dtype}, {self.activation})"

    def _weights(self) -> Weights:
        """Checks the tensors as they are now, and returns their description."""
        return check_weights(operands_of(self._tensors), self._options)

    def _map(self) -> Tensor | None:
        if self.expert_mask is None:
            return self.expert_map
        if self.expert_map is not None:
            raise ValueError("expert_map and expert_mask were both given; give one")
        if not is_traced():
            self._check_mask(self.expert_mask)
        held = self.expert_mask != 0
        local_ids = torch.where(held, held.cumsum(0) - 1, -1).to(torch.int32)
        if is_traced() or local_ids.is_meta:
            return local_ids
        return int32_constant(tuple(local_ids.tolist()), local_ids.device)

    def _check_mask(self, mask: Tensor) -> None:
        given = operands_of({"w2": self.w2, "expert_mask": mask})
        given["expert_mask"].expect({"all experts": None}, [torch.bool, torch.uint8, *INTEGERS])
        if not mask.is_meta and (count := int(mask.count_nonzero())) != len(self.w2):
            raise ValueError(f"expert_mask flags {count} experts, but w2 holds {len(self.w2)}")
