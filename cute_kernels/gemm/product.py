"""What all products of weights and tokens share: where scales and biases lie, and how they are applied."""

from collections.abc import Sequence
from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32, Int64, Uint8

from cute_kernels.numerics.activations import activate
from cute_kernels.primitives.invariant import Invariant
from cute_kernels.primitives.memory import global_array, load_word
from cute_kernels.primitives.scalar import bits_float, divide, divide_up, select
from cute_kernels.specs.gemm import SLICE, GemmParams
from cute_kernels.specs.product import ProductSpec
from cute_kernels.specs.quantize import BLOCK

Coordinates = tuple[Int32 | int, ...]
Terms = dict[str, Float32]  # by the names in `spec.token_terms` or `spec.channel_terms`


class Product(Invariant):
    """The base of a kernel's context."""

    spec: ProductSpec
    p: GemmParams


class Work(NamedTuple):
    expert: Int32
    first_row: Int32
    rows: Int32
    first_column: Int32

    def row(self, index: Int32) -> Int32:
        """Rows past the tile's end repeat its last."""
        return self.first_row + cutlass.min(index, self.rows - 1)


def weight_coordinates(c: Product, work: Work, k: Int32) -> Coordinates:
    """A gated map alternates eight rows of each half, so gate and up meet in one thread's sums."""
    column = work.first_column
    return (k, 0, 0, column >> 3, work.expert) if c.spec.gated else (k, column, work.expert)


def token_of(c: Product, row: Int32) -> Int32:
    return global_array(c.p.token_of_row, Int32)[row]


def address_of(c: Product, row: Int32, byte: Int32) -> Int64:
    return c.p.out + Int64(byte) + Int64(row) * Int64(c.p.out_pitch)


def scale_block(c: Product, block: Int32) -> Int32:
    """One that lies past K, where the operands are zero, takes the last one's scales."""
    return cutlass.min(block, divide_up(c.p.depth, SLICE) - 1)


def weight_scale_index(c: Product, work: Work, column: Int32, half: Int32 | int) -> Int32:
    """Of a column of the tile, in the first slice. `half` picks a row of a gated pair."""
    p = c.p
    row = cutlass.min(work.first_column + column, p.columns - 1) * p.scale_column_step
    if c.spec.gated:
        row += half * p.scale_pair_step
    if c.spec.block_scaled:
        row = divide(row, BLOCK)[0]
    return work.expert * p.scale_expert_stride + row * p.scale_row_stride


def token_scale_address(c: Product, token: Int32) -> Int64:
    return c.p.x_scales + 4 * Int64(token) * c.p.x_scale_row_stride


def load_weight_scale(c: Product, index: Int32) -> Int32:
    """As it is stored, so that nothing waits for it yet."""
    return (
        Int32(global_array(c.p.weight_scales, Uint8)[index])
        if c.spec.ue8m0
        else load_word(c.p.weight_scales + 4 * Int64(index))
    )


def weight_scale_value(c: Product, bits: Int32) -> Float32:
    return bits_float(select(bits > 0, bits << 23, 1 << 22) if c.spec.ue8m0 else bits)


def load_static_scale(c: Product) -> Float32 | None:
    static = c.spec.coding and c.spec.coding.scope == "static"
    return global_array(c.p.out_scales, Float32)[0] if static else None


def load_token_terms(c: Product, row: Int32) -> Terms:
    def weight() -> Float32:
        return global_array(c.p.weight_of_row, Float32)[row]

    def scale() -> Float32:
        token = token_of(c, row) if c.spec.gather else row
        return global_array(token_scale_address(c, token), Float32)[0]

    loads = {"weight": weight, "scale": scale}
    return {name: loads[name]() for name in c.spec.token_terms}


def load_channel_terms(c: Product, work: Work, tile_column: Int32, half: Int32 | int) -> Terms:
    """`half` picks a row of a gated pair. Past the last column the weights are zero, and so is the bias."""
    p, column = c.p, work.first_column + tile_column
    clamped, expert = cutlass.min(column, p.columns - 1), Int64(work.expert)

    def scale() -> Float32:
        return global_array(p.weight_scales, Float32)[weight_scale_index(c, work, tile_column, half)]

    def bias() -> Float32:
        at = expert * p.bias_expert_stride + Int64(clamped * p.bias_column_stride + half * p.bias_pair_stride)
        return select(column < p.columns, Float32(global_array(p.bias, c.spec.bias_dtype)[at]), 0.0)

    def smoothing() -> Float32:
        return global_array(p.smooth, Float32)[expert * p.smooth_expert_stride + Int64(clamped)]

    loads = {"scale": scale, "bias": bias, "smoothing": smoothing}
    return {name: loads[name]() for name in c.spec.channel_terms}


def output(c: Product, sums: Sequence[Float32 | Int32], channels: Sequence[Terms], token: Terms) -> Float32:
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
