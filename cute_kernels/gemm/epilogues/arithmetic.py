"""What turns sums into an output, wherever a mainloop has left them: scales, weight, bias and activation."""

from collections.abc import Sequence

import cutlass
from cutlass import Float32, Int32, Int64

from cute_kernels.gemm import scales
from cute_kernels.gemm.context import Context
from cute_kernels.gemm.scheduler import Work
from cute_kernels.numerics.activations import activate
from cute_kernels.primitives.memory import global_array
from cute_kernels.primitives.scalar import select

Terms = dict[str, Float32]  # by the names in `spec.token_terms` or `spec.channel_terms`


def load_token_terms(c: Context, row: Int32) -> Terms:
    def weight() -> Float32:
        return global_array(c.p.weight_of_row, Float32)[row]

    def scale() -> Float32:
        token = global_array(c.p.token_of_row, Int32)[row] if c.spec.gather else row
        return global_array(scales.token_scale_address(c, token), Float32)[0]

    loads = {"weight": weight, "scale": scale}
    return {name: loads[name]() for name in c.spec.token_terms}


def load_channel_terms(c: Context, work: Work, tile_column: Int32, half: Int32 | int) -> Terms:
    """`half` picks a row of a gated pair. Past the last column the weights are zero, and so is the bias."""
    p, column = c.p, work.first_column + tile_column
    clamped, expert = cutlass.min(column, p.columns - 1), Int64(work.expert)

    def scale() -> Float32:
        return global_array(p.weight_scales, Float32)[scales.weight_scale_index(c, work, tile_column, half)]

    def bias() -> Float32:
        at = expert * p.bias_expert_stride + Int64(clamped * p.bias_column_stride + half * p.bias_pair_stride)
        return select(column < p.columns, Float32(global_array(p.bias, c.spec.bias_dtype)[at]), 0.0)

    def smoothing() -> Float32:
        return global_array(p.smooth, Float32)[expert * p.smooth_expert_stride + Int64(clamped)]

    loads = {"scale": scale, "bias": bias, "smoothing": smoothing}
    return {name: loads[name]() for name in c.spec.channel_terms}


def load_static_scale(c: Context) -> Float32 | None:
    static = c.spec.coding and c.spec.coding.scope == "static"
    return global_array(c.p.out_scales, Float32)[0] if static else None


def output(c: Context, sums: Sequence[Float32 | Int32], channels: Sequence[Terms], token: Terms) -> Float32:
    """From one channel's sum, or from a gated pair's."""
    spec = c.spec

    def linear(value: Float32, channel: Terms) -> Float32:
        if spec.scales_at_end:
            value = value * channel["scale"] * token["scale"]
        if spec.weighting == "before_bias":
            value *= token["weight"]
        if spec.bias_dtype:
            value += channel["bias"]
        return value * token["weight"] if spec.weighting == "after_bias" else value

    inputs = [linear(Float32(total), channel) for total, channel in zip(sums, channels, strict=True)]
    value = activate(spec.activation, inputs, c.p.limit) if spec.activation else inputs[0]
    return value * channels[0]["smoothing"] if "smoothing" in channels[0] else value
