"""The 8-bit formats of weights: checks their scales, and says where each row's lies."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from cute_kernels.specs.base import ceil_div, round_up
from cute_kernels.specs.product import Quant
from cute_kernels.specs.quantize import BLOCK, Codes, Coding
from launch.planning.operand import INT32_LIMIT, Operand, Operands, expect_scalar


class Format(NamedTuple):
    codes: Codes
    sharing: str  # the weights that have one scale

    @property
    def dtype(self) -> torch.dtype:
        return torch.int8 if self.codes == "int8" else torch.float8_e4m3fn

    @property
    def may_be_static(self) -> bool:
        return self.codes == "e4m3" and self.sharing != "block"

    def coding(self, static: bool) -> Coding:
        """Of the activations."""
        return Coding(self.codes, "block" if self.sharing == "block" else "static" if static else "token")

    def quant(self, scale_dtype: torch.dtype = torch.float32, smooth: bool = False) -> Quant:
        if self.sharing != "block":
            return Quant(self.codes, None, smooth)
        return Quant(self.codes, "float32" if scale_dtype == torch.float32 else "ue8m0", smooth)


FORMATS = {
    "fp8_block": Format("e4m3", "block"),
    "fp8_tensor": Format("e4m3", "tensor"),
    "fp8_channel": Format("e4m3", "channel"),
    "int8_channel": Format("int8", "channel"),
}
SCALES = ("w13_scale", "w2_scale", "x_scale", "h_scale", "h_smooth")
CODES_VECTOR = 16  # 8-bit elements in one 16-byte access
_EXPONENTS = (torch.float8_e8m0fnu, torch.uint8)


class ScaleLayout(NamedTuple):
    """Fields of `GemmParams`. Half h of column c has the scales of row `c * column_step + h * pair_step`."""

    scale_expert_stride: int
    scale_row_stride: int = 0
    scale_block_stride: int = 0
    scale_column_step: int = 0
    scale_pair_step: int = 0


def _expect_one_of(scale: Operand, shapes: Sequence[Mapping[str, int]], dtypes: list[torch.dtype]) -> None:
    """An error describes the first of the shapes that has as many dimensions."""
    alike = [shape for shape in shapes if len(shape) == len(scale.shape)] or shapes
    scale.expect(next((s for s in alike if tuple(s.values()) == tuple(scale.shape)), alike[0]), dtypes)


def scale_layout(form: Format, w: Operand, scale: Operand, pairs: tuple[int, int] | None) -> ScaleLayout:
    """Checks a matrix's scales. `pairs` are the rows from one column, and from one half, to the next."""
    (experts, rows, depth), steps = w.shape, pairs or (1, 0)
    if (
        sum(max(1, size - 1) * stride for size, stride in zip(scale.shape, scale.strides, strict=True))
        >= INT32_LIMIT
    ):
        raise ValueError(
            f"{scale.name} has strides {list(scale.strides)}; it must span fewer than 2**31 elements"
        )
    if form.sharing == "tensor":
        halves = [{"E": experts, "halves": count} for count in ([2, 1] if pairs else [1])]
        _expect_one_of(scale, [{"E": experts}, *halves], [torch.float32])
        return ScaleLayout(scale.strides[0], scale.strides[-1], scale_pair_step=int(scale.shape[1:] == (2,)))
    if form.sharing == "channel":
        shape = {"E": experts, "rows": rows}
        _expect_one_of(scale, [shape, shape | {"one": 1}], [torch.float32])
        return ScaleLayout(scale.strides[0], scale.strides[1], 0, *steps)
    counts = {"ceil(rows / 128)": ceil_div(rows, BLOCK)}
    if steps[0] == 1 and pairs:  # the halves were separate matrices, unless the shape says otherwise
        counts = {"2 * ceil(I / 128)": 2 * ceil_div(rows // 2, BLOCK)} | counts
        if scale.shape[1:2] == (2 * ceil_div(rows // 2, BLOCK),):
            steps = (1, round_up(rows // 2, BLOCK))
    shapes = [
        {"E": experts, name: n, "ceil(columns / 128)": ceil_div(depth, BLOCK)} for name, n in counts.items()
    ]
    _expect_one_of(scale, shapes, [torch.float32, *_EXPONENTS])
    return ScaleLayout(scale.strides[0], scale.strides[1], scale.strides[2], *steps)


def check_scales(operands: Operands, quant: str | None, pairs: tuple[int, int] | None) -> None:
    given = [name for name in SCALES if name in operands]
    if quant is None:
        if given:
            raise ValueError(f"{given[0]} needs quant, one of {', '.join(map(repr, FORMATS))}")
        return
    form = FORMATS[quant]
    scale_layout(form, operands["w13"], operands["w13_scale"], pairs)
    scale_layout(form, operands["w2"], operands["w2_scale"], None)
    for name in filter(operands.__contains__, ["x_scale", "h_scale"]):
        if not form.may_be_static:
            raise ValueError(f"quant={quant!r} finds its activations' scales itself, so it takes no {name}")
        expect_scalar(operands[name], [torch.float32])
    if "h_smooth" in given:
        check_smoothing(operands)


def check_smoothing(operands: Operands) -> None:
    (experts, _, columns), smooth = operands["w2"].shape, operands["h_smooth"]
    _expect_one_of(smooth, [{"E": experts, "I": columns}, {"I": columns}], [torch.float32])
    smooth.expect_dense_last()
