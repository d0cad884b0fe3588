"""Turns accumulators into outputs, with the terms of their tokens and channels: scales, biases and so on."""

from collections.abc import Sequence

import cutlass
from cutlass import Float32, Int32, Int64, cute

from cute_kernels.matmul.context import Matmul, WorkTile
from cute_kernels.matmul.scales import token_scale_address, weight_scale_dtype, weight_scale_index
from cute_kernels.numerics.activations import activate
from cute_kernels.numerics.four_bit import missing_factor
from cute_kernels.primitives.memory import global_array
from cute_kernels.primitives.scalar import select

Terms = dict[str, Float32]  # by the names in `spec.token_terms` or `spec.channel_terms`


def load_token_terms(ctx: Matmul, row: Int32) -> Terms:
    def weight() -> Float32:
        return global_array(ctx.params.order.weight_of_row, Float32)[row]

    def scale() -> Float32:
        token = ctx.token_of(row) if ctx.spec.gather else row
        return global_array(token_scale_address(ctx, token), Float32)[0]

    loads = {"weight": weight, "scale": scale}
    return {name: loads[name]() for name in ctx.spec.token_terms}


def channel_term_pointer(
    ctx: Matmul, name: str, work: WorkTile, tile_column: Int32, half: Int32 | int
) -> cute.Pointer:
    """Returns where one weight row has a term. `half` picks a row of a gated pair."""
    params, expert = ctx.params, Int64(work.expert)
    column = cutlass.min(work.first_column + tile_column, params.columns - 1)

    def scale() -> cute.Pointer:
        index = weight_scale_index(ctx, work, tile_column, half)
        return global_array(ctx.base_of("weight_scales", work), weight_scale_dtype(ctx)) + index

    def global_scale() -> cute.Pointer:
        base, (_, expert_stride, pair_stride) = ctx.base_of("global_scales", work), params.global_scales
        return global_array(base, Float32) + (expert * expert_stride + Int64(half * pair_stride))

    def bias() -> cute.Pointer:
        base, (_, expert_stride, column_stride, pair_stride) = ctx.base_of("bias", work), params.bias
        index = expert * expert_stride + Int64(column * column_stride + half * pair_stride)
        return global_array(base, ctx.spec.bias_dtype) + index

    def smoothing() -> cute.Pointer:
        base, expert_stride = ctx.base_of("smoothing", work), params.smoothing.expert_stride
        return global_array(base, Float32) + (expert * expert_stride + Int64(column))

    return {"scale": scale, "global_scale": global_scale, "bias": bias, "smoothing": smoothing}[name]()


def load_channel_terms(ctx: Matmul, work: WorkTile, tile_column: Int32, half: Int32 | int) -> Terms:
    """Returns the terms of one weight row. Past the last column the weights are zero, and so is the bias."""
    names = ctx.spec.channel_terms
    terms = {name: Float32(channel_term_pointer(ctx, name, work, tile_column, half)[0]) for name in names}
    if "bias" in terms:
        terms["bias"] = select(work.first_column + tile_column < ctx.params.columns, terms["bias"], 0.0)
    return terms


def output_value(
    ctx: Matmul, acc: Sequence[Float32 | Int32], channels: Sequence[Terms], token: Terms
) -> Float32:
    """Returns one element of the output, from one channel's accumulator or from a gated pair's."""
    spec = ctx.spec

    def linear(value: Float32, channel: Terms) -> Float32:
        if (factor := missing_factor(spec.weights, spec.input.element)) != 1:
            value = value * factor
        if "global_scale" in channel:
            value = value * channel["global_scale"]
        if "scale" in channel:
            value = value * channel["scale"]
        if "scale" in token:
            value = value * token["scale"]
        if spec.weighting == "before_bias":
            value *= token["weight"]
        if spec.bias_dtype:
            value += channel["bias"]
        return value * token["weight"] if spec.weighting == "after_bias" else value

    inputs = [linear(Float32(total), channel) for total, channel in zip(acc, channels, strict=True)]
    value = activate(spec.activation, inputs, ctx.params.limit) if spec.activation else inputs[0]
    return value * channels[0]["smoothing"] if spec.smoothing else value
