"""Checks what may follow a rank's own sum: the sum over ranks, and the norm."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from cute_kernels.specs.base import VECTOR, WARP, ceil_div, round_up
from cute_kernels.specs.comm import (
    GIVEN_SCALE,
    MAX_HIDDEN,
    QUANTS,
    UNIT_BYTES,
    Exchange,
    NormRule,
    row_geometry,
)
from cute_kernels.specs.formats import SCALE_BLOCK
from launch.arguments.checks import expect_choice, expect_integer
from launch.arguments.names import Outputs
from launch.arguments.operands import FLOATS, Operand, Operands, dtype_name_of
from launch.problem.activations import check_output
from launch.problem.tactic import GROUP

OUTPUTS = ("out", "residual", "quant")
NORM_TENSORS = ("norm_weight", "residual", "norm_bias", "pre_weight", "quant_scale", "residual_out")
_MAX_BLOCKS = 2**30
_NVFP4_BLOCK = 16
_SWIZZLED_TILE = (128, 4)  # rows and blocks of NVFP4's scales


class NormOptions(NamedTuple):
    """The fields of `Norm` that are not tensors."""

    eps: float
    weight_offset: float
    pre_norm: bool
    quant: str | None
    outputs: tuple[str, ...]

    def check(self, given: Operands) -> None:
        for name, value in [("eps", self.eps), ("weight_offset", self.weight_offset)]:
            if not isinstance(value, int | float) or not 0 <= value < math.inf:
                raise ValueError(f"{name}={value!r}; it must be a finite number, 0 or more")
        expect_choice("quant", self.quant, (None, *QUANTS))
        for output in self.outputs:
            expect_choice("an entry of outputs", output, OUTPUTS)
        if not self.outputs:
            raise ValueError("outputs is empty")
        if ("quant" in self.outputs) != bool(self.quant):
            raise ValueError(f"quant={self.quant!r}; outputs must name 'quant' if, and only if, it is set")
        if (self.quant in GIVEN_SCALE) != ("quant_scale" in given):
            verb = "needs a" if self.quant in GIVEN_SCALE else "takes no"
            raise ValueError(f"quant={self.quant!r} {verb} quant_scale")
        if "pre_weight" in given and not self.pre_norm:
            raise ValueError("pre_weight needs pre_norm=True")
        if "residual_out" in given and "residual" not in self.outputs:
            raise ValueError("residual_out needs 'residual' in outputs")


class NormProblem(NamedTuple):
    options: NormOptions
    bias: Operand | None
    pre_weight: Operand | None
    weight: Operand | None
    quant_scale: Operand | None
    residual: Operand | None
    residual_out: Operand | None

    @property
    def rule(self) -> NormRule:
        return NormRule(
            bias_dtype=dtype_name_of(self.bias),
            pre_norm=bool(self.options.pre_norm),
            pre_weight_dtype=dtype_name_of(self.pre_weight),
            residual=self.residual is not None,
            weight_dtype=dtype_name_of(self.weight),
            quant=self.options.quant,
            writes_residual="residual" in self.options.outputs,
            writes_out="out" in self.options.outputs,
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class Ranks:
    """What a schedule and a plan need to know about a `Communicator`."""

    world: int
    max_tokens: int
    hidden: int
    buffer_bytes: int
    rank: int = 0
    measured: Mapping[int, str] = field(default_factory=dict)  # the fastest strategy of each bucket
    has_group: bool = False
    no_memory_reason: str | None = None  # why there is no peer memory, if there is none
    slow_link_reason: str | None = None  # why the group's own sum is the default even so, if it is
    alarm: int = 0  # the address of a word of host memory, which a kernel sets if it times out
    timeout_ns: int = 0
    ranks_on_gpu: int = 1
    fewest_sms: int | None = None  # of any rank's GPU, if they may differ

    def can_run(self, strategy: str, tokens: int, hidden: int) -> bool:
        if strategy == GROUP:
            return self.has_group
        return self.no_memory_reason is None and self.why_too_large(tokens, hidden, strategy) is None

    def why_not_fused(self, tokens: int, hidden: int) -> str | None:
        """Returns what to warn of when a call that named no strategy uses the group's own sum."""
        return self.why_too_large(tokens, hidden) or self.slow_link_reason

    def why_too_large(self, tokens: int, hidden: int, strategy: str = "two_shot") -> str | None:
        """Returns why a message does not fit the buffers, or None if it does. Two-shot needs the least."""
        extent = Exchange.named(self.world, strategy).extent(message_units(tokens, hidden))
        if tokens * hidden <= self.max_tokens * self.hidden and UNIT_BYTES * extent <= self.buffer_bytes:
            return None
        return (
            f"a message of {tokens} x {hidden} does not fit buffers for max_tokens={self.max_tokens}, "
            f"hidden={self.hidden}"
        )


class Finalize(NamedTuple):
    norm: NormProblem | None = None
    ranks: Ranks | None = None  # if there are two or more
    strategy: str | None = None  # if the caller chose one


def message_units(tokens: int, hidden: int) -> int:
    """Returns the size of a message, in the units that one warp sends."""
    threads, cluster = row_geometry(hidden)
    return tokens * cluster * threads // WARP


def expect_hidden(name: str, hidden: int) -> None:
    expect_integer(name, hidden, VECTOR, MAX_HIDDEN)
    if hidden % VECTOR:
        raise ValueError(f"{name}={hidden}; it must be a multiple of {VECTOR}")


def quant_outputs(quant: str, tokens: int, hidden: int) -> Outputs:
    """Returns the codes and scales that a norm writes."""
    fp8 = torch.float8_e4m3fn
    if quant == "fp8_static":
        return {"quant": ((tokens, hidden), fp8)}
    if quant.startswith("fp8"):
        blocks = 1 if quant == "fp8_token" else ceil_div(hidden, SCALE_BLOCK)
        return {"quant": ((tokens, hidden), fp8), "scales": ((tokens, blocks), torch.float32)}
    if hidden % _NVFP4_BLOCK:
        raise ValueError(f"H={hidden}; quant={quant!r} needs a multiple of {_NVFP4_BLOCK}")
    shape = (tokens, hidden // _NVFP4_BLOCK)
    if quant == "nvfp4_swizzled":
        shape = (round_up(shape[0], _SWIZZLED_TILE[0]), round_up(shape[1], _SWIZZLED_TILE[1]))
    return {"quant": ((tokens, hidden // 2), torch.uint8), "scales": (shape, fp8)}


def _check_norm(
    operands: Operands, options: NormOptions, tokens: int, hidden: int, dtype: torch.dtype
) -> NormProblem:
    def vector(name: str) -> Operand | None:
        given = operands.optional_vector(name, {"H": hidden}, FLOATS)
        return given.expect_aligned() if given else None

    options.check(operands)
    if options.quant:
        quant_outputs(options.quant, tokens, hidden)
    if "out" in operands and "out" not in options.outputs:
        raise ValueError("out was given, but the norm's outputs do not name 'out'")
    sizes = {"T": tokens, "H": hidden}
    return NormProblem(
        options=options,
        bias=vector("norm_bias"),
        pre_weight=vector("pre_weight"),
        weight=vector("norm_weight"),
        quant_scale=operands.optional_scalar("quant_scale", [torch.float32]),
        residual=operands.optional("residual", sizes, [dtype]),
        residual_out=check_output(operands, "residual_out", sizes, dtype),
    )


def check_finalize(
    operands: Operands,
    norm: NormOptions | None,
    ranks: Ranks | None,
    shape: tuple[int, ...],
    dtype: torch.dtype,
) -> Finalize:
    """Checks the steps that follow a sum of this `[T, H]` shape."""
    tokens, hidden = shape
    expect_hidden("H", hidden)
    expect_integer("T", tokens, 0, _MAX_BLOCKS // row_geometry(hidden)[1])
    checked = _check_norm(operands, norm, tokens, hidden, dtype) if norm else None
    return Finalize(checked, ranks if ranks and ranks.world > 1 else None)
