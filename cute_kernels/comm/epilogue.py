"""From a token's sum to the next layer's input: bias, residual, RMSNorm and quantisation, in fp32."""

import operator
from typing import NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, cute

from cute_kernels.comm import quantized
from cute_kernels.comm.context import Context
from cute_kernels.numerics.vectors import Floats, add, amax, max_or_nan, narrow, widen
from cute_kernels.primitives.cluster import ClusterReducer
from cute_kernels.primitives.invariant import Invariant
from cute_kernels.primitives.memory import Vector, global_array, load_vector
from cute_kernels.primitives.scalar import bits_float, select
from cute_kernels.specs.comm import GIVEN_SCALE, MAX_CLUSTER, NormRule

_CLUSTER_TIMEOUT_NS = 10**10  # beyond the time that a block may spend waiting for other ranks


class Operands(NamedTuple):
    """What the norm loads before it waits for the sum. A field that the rule lacks is empty."""

    bias: list[Int32]
    pre_weight: list[Int32]
    residual: list[Int32]
    weight: list[Int32]
    quant_scale: list[Float32]


def _floats(dtype: str, words: list[Int32]) -> Floats:
    return [bits_float(word) for word in words] if dtype == "float32" else widen(dtype, words)


class PlainEpilogue(Invariant):
    def __init__(self, ctx: Context) -> None:
        self.ctx = ctx

    def fetch(self, token: Int32) -> Operands:
        return Operands([], [], [], [], [])

    def fetch_residual(self, token: Int32, wanted: Boolean | bool = True) -> list[Int32]:
        return []

    def store(self, round_: Int32, total: Vector, operands: Operands) -> None:
        self.ctx.store(self.ctx.params.out, self.ctx.params.out_pitch, self.ctx.token(round_), total)

    def close(self) -> None:
        pass


class NormEpilogue(Invariant):
    """It is built before the PDL wait, and so reads nothing until `fetch`."""

    def __init__(self, ctx: Context, rule: NormRule) -> None:
        self.ctx, self.rule = ctx, rule
        timeout_ns = ctx.params.timeout_ns + _CLUSTER_TIMEOUT_NS
        self.reducer = ClusterReducer(
            ctx.params.cluster, ctx.vector >> 5, ctx.spec.threads // 32, MAX_CLUSTER, timeout_ns
        )
        self.reducer.initialize()
        self.reductions = 1 + rule.pre_norm + (rule.quant == "fp8_token")  # for each token

    def fetch(self, token: Int32) -> Operands:
        params, rule = self.ctx.params, self.rule
        return Operands(
            bias=self._column_words(params.bias, rule.bias_dtype),
            pre_weight=self._column_words(params.pre_weight, rule.pre_weight_dtype),
            residual=self.fetch_residual(token),
            weight=self._column_words(params.weight, rule.weight_dtype),
            quant_scale=[global_array(params.quant_scale, Float32)[0]] if rule.quant in GIVEN_SCALE else [],
        )

    def fetch_residual(self, token: Int32, wanted: Boolean | bool = True) -> list[Int32]:
        """Loads the only operand that differs from one token to the next."""
        if not self.rule.residual:
            return []
        return list(self.ctx.load(self.ctx.params.residual, self.ctx.params.residual_pitch, token, wanted))

    def store(self, round_: Int32, total: Vector, operands: Operands) -> None:
        ctx, params, rule, dtype = self.ctx, self.ctx.params, self.rule, self.ctx.spec.dtype
        token, turn = ctx.token(round_), round_ * self.reductions
        values: Floats = widen(dtype, total)
        if rule.bias_dtype:
            values = add(values, _floats(rule.bias_dtype, operands.bias))
        if rule.pre_norm:
            values = self._normalize(values, rule.pre_weight_dtype, operands.pre_weight, turn)
            turn += 1
        if rule.residual:
            values = add(values, widen(dtype, operands.residual))
        residual = narrow(dtype, values) if rule.changes_sum else total
        if rule.writes_residual:
            ctx.store(params.residual_out, params.residual_out_pitch, token, residual)
        values = widen(dtype, residual)  # the norm is of the residual as it is returned
        words = narrow(dtype, self._normalize(values, rule.weight_dtype, operands.weight, turn))
        if rule.writes_out:
            ctx.store(params.out, params.out_pitch, token, words)
        if rule.quant:
            self._quantize(token, widen(dtype, words), operands, turn + 1)

    def close(self) -> None:
        if self.rule.quant == "nvfp4_swizzled":
            quantized.zero_padding_rows(self.ctx)

    def _column_words(self, address: Int64, dtype: str | None) -> list[Int32]:
        count = {None: 0, "float32": 2}.get(dtype, 1)
        starts = [address + Int64(16 * (count * self.ctx.vector + i)) for i in range(count)]
        return [word for start in starts for word in load_vector(start, self.ctx.inside)]

    def _normalize(
        self, values: Floats, weight_dtype: str | None, weight: list[Int32], turn: Int32
    ) -> Floats:
        params = self.ctx.params
        squares = self.reducer.reduce(operator.add, sum(value * value for value in values), turn)
        mean = squares * cute.arch.rcp_approx(Float32(params.columns))
        inverse = select(self.ctx.inside, cute.math.rsqrt(mean + params.eps), 0.0)
        if weight_dtype is None:
            return [value * inverse for value in values]
        weights = _floats(weight_dtype, weight)
        return [
            value * inverse * (w + params.weight_offset) for value, w in zip(values, weights, strict=True)
        ]

    def _quantize(self, token: Int32, values: Floats, operands: Operands, turn: Int32) -> None:
        ctx, quant = self.ctx, self.rule.quant
        if quant == "fp8_static":
            quantized.store_fp8(ctx, token, values, operands.quant_scale[0])
        elif quant == "fp8_token":
            peak = self.reducer.reduce(max_or_nan, amax(values), turn)
            quantized.store_fp8_token(ctx, token, values, peak)
        elif quant == "fp8_block":
            quantized.store_fp8_block(ctx, token, values)
        else:
            quantized.store_nvfp4(ctx, token, values, operands.quant_scale[0], quant == "nvfp4_swizzled")


Epilogue = PlainEpilogue | NormEpilogue
