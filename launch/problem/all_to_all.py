"""Checks a layer's call with `all_to_all`, and describes the two ends of its exchange."""

from typing import NamedTuple

import torch

from cute_kernels.specs.base import LINE_BYTES, VECTOR, round_up
from cute_kernels.specs.pack import MOST_WARPS, WARP_BYTES, rank_slots
from launch.arguments.checks import INT32_LIMIT, expect_integer
from launch.arguments.operands import Operand, Operands, dtype_name
from launch.problem.activations import check_output
from launch.problem.finalize import Finalize, NormOptions, check_finalize
from launch.problem.layer import LayerOptions, LayerProblem, check_layer
from launch.problem.routing import MAX_ROWS
from launch.problem.shared import check_input_apart, check_shared_expert, check_shared_gate

OWNERS = "owners"  # int32 [E]: each expert's rank
_MAX_HIDDEN = MOST_WARPS * WARP_BYTES // 2  # a block holds a row in its registers


class Capacity(NamedTuple):
    """What a plan needs to know about an `AllToAll`."""

    world: int
    max_tokens: int  # of each rank
    exact: bool

    @property
    def all_tokens(self) -> int:
        """Returns the most tokens that all ranks can have together, and so that one can receive."""
        return self.world * self.max_tokens


class Message(NamedTuple):
    """What a rank gets of one token: x or its codes, int32 ids, fp32 weights, and fp32 scales."""

    hidden: int
    dtype: torch.dtype  # the call's 16-bit type
    codes: torch.dtype | None  # their type, if x travels quantised
    top_k: int
    scales: int

    @property
    def ids_offset(self) -> int:
        return self.hidden * (self.codes or self.dtype).itemsize

    @property
    def scales_offset(self) -> int:
        return self.ids_offset + 8 * self.top_k

    @property
    def size(self) -> int:
        """Returns its bytes, so many that every message starts on a line of L2."""
        return int(round_up(self.scales_offset + 4 * self.scales, LINE_BYTES))

    def __str__(self) -> str:
        codes = f" as {dtype_name(self.codes)} with {self.scales} scales" if self.codes else ""
        return f"top-{self.top_k} tokens of {self.hidden} {dtype_name(self.dtype)}{codes}"


class PackOptions(NamedTuple):
    layer: LayerOptions
    capacity: Capacity


class PackProblem(NamedTuple):
    """All that a rank does to its own tokens before it sends them."""

    tokens: int
    call: LayerProblem  # as if there were no other rank, and with its shared expert apart
    capacity: Capacity
    message: Message

    @property
    def layer(self) -> LayerProblem:
        return self.call._replace(tokens=self.tokens)

    @property
    def slots(self) -> int:
        return rank_slots(self.capacity.world, self.message.top_k)


class SumOptions(NamedTuple):
    norm: NormOptions | None


class SumProblem(NamedTuple):
    """The sum of the rows that have come back for each token."""

    tokens: int
    replies: Operand  # [messages, H]
    row_of_slot: Operand
    shared: Operand | None
    out: Operand | None
    finalize: Finalize | None


def _message_of(call: LayerProblem) -> Message:
    """Returns the form of the messages. A static scale is the receiver's own, so it is applied there."""
    w13, shape = call.weights.w13, call.shape
    if w13.takes_codes and w13.input_format and w13.input_format.has_dynamic_scales:
        scales = w13.input_format.scales_in_row(shape.hidden)
        return Message(shape.hidden, call.x.dtype, w13.data.dtype, shape.top_k, scales)
    if call.x.is_quantized:
        raise TypeError(
            "x is Quantized, but with all_to_all each rank applies its own static x_scale; pass x in 16 bits"
        )
    return Message(shape.hidden, call.x.dtype, None, shape.top_k, 0)


def _check_with_shared_expert_apart(operands: Operands, options: LayerOptions) -> LayerProblem:
    routed = Operands({name: operand for name, operand in operands.items() if name != "shared_gate"})
    call = check_layer(routed, options._replace(shared_expert=None))
    gate = check_shared_gate(operands, call.x, options.shared_expert is not None)
    if options.shared_expert is None:
        return call
    shared = check_shared_expert(operands, options.shared_expert, call.shape.hidden)
    check_input_apart(call.x, call.weights, shared)
    return call._replace(shared_apart=shared, shared_gate=gate)


def check_pack(operands: Operands, options: PackOptions) -> PackProblem:
    """Checks the whole call, so that nothing is refused once the other ranks have its tokens."""
    call, capacity = _check_with_shared_expert_apart(operands, options.layer), options.capacity
    if call.tokens > capacity.max_tokens:
        raise ValueError(f"x has {call.tokens} tokens, but all_to_all has max_tokens={capacity.max_tokens}")
    hidden, top_k = call.shape.hidden, call.shape.top_k
    expect_integer("with all_to_all, H", hidden, VECTOR, _MAX_HIDDEN)
    most_tokens = min(MAX_ROWS // top_k // capacity.world, (INT32_LIMIT - 1) // hidden * VECTOR)
    expect_integer("for this layer, all_to_all's max_tokens", capacity.max_tokens, 1, most_tokens)
    return PackProblem(call.tokens, call, capacity, _message_of(call))


def check_replies(operands: Operands, options: SumOptions) -> SumProblem:
    replies, row_of_slot = operands["replies"], operands["row_of_slot"]
    shape, dtype = (row_of_slot.shape[0], replies.shape[1]), replies.dtype
    sizes = {"T": shape[0], "H": shape[1]}
    return SumProblem(
        tokens=shape[0],
        replies=replies,
        row_of_slot=row_of_slot,
        shared=operands.optional("shared", sizes, [dtype]),
        out=check_output(operands, "out", sizes, dtype),
        finalize=check_finalize(operands, options.norm, None, shape, dtype) if options.norm else None,
    )
