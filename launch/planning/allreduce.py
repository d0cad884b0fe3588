"""Plans the fused allreduce, on its own or as the last launch of a layer."""

import math
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from cute_kernels.specs.base import VECTOR, ceil_div, round_up
from cute_kernels.specs.comm import (
    GIVEN_SCALE,
    MAX_HIDDEN,
    QUANTS,
    AllreduceParams,
    AllreduceSpec,
    Exchange,
    NormRule,
    Source,
    row_geometry,
)
from launch.planning.operand import (
    FLOATS,
    HALVES,
    INTEGERS,
    Operands,
    dtype_name,
    expect_choice,
    expect_integer,
    expect_scalar,
    optional_dtype,
)
from launch.planning.plan import Launch, Outputs, Plan, Ref, Rows, optional_ref
from launch.planning.tactic import Gpu
from launch.planning.views import readable, shared_rows, writable

OUTPUTS = ("out", "residual", "quant")
NORM_TENSORS = ("norm_weight", "residual", "norm_bias", "pre_weight", "quant_scale", "residual_out")
TAIL_TENSORS = (*NORM_TENSORS, "out", "quant", "scales")  # all that are touched after the exchange
_SPARE_SMS = 16  # when ranks share a GPU: kept free for the GEMMs of ranks that are behind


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


class Link(NamedTuple):
    """One call's way through a `Communicator`. Its tensors are the operands "peers" and "comm_state"."""

    exchange: Exchange
    rank: int
    buffer_bytes: int
    alarm: int
    timeout_ns: int
    ranks_on_gpu: int


class Tail(NamedTuple):
    """What follows a rank's contribution."""

    link: Link | None = None
    norm: NormOptions | None = None


def message_units(tokens: int, hidden: int) -> int:
    threads, cluster = row_geometry(hidden)
    return tokens * cluster * threads // 32


def expect_hidden(name: str, hidden: int) -> None:
    expect_integer(name, hidden, VECTOR, MAX_HIDDEN)
    if hidden % VECTOR:
        raise ValueError(f"{name}={hidden}; it must be a multiple of {VECTOR}")


def _rows_fields(name: str, rows: Rows | None) -> dict[str, Any]:
    return {name: rows.base, f"{name}_pitch": rows.pitch} if rows else {}


def quant_outputs(quant: str, tokens: int, hidden: int) -> Outputs:
    fp8 = torch.float8_e4m3fn
    if quant == "fp8_static":
        return {"quant": ((tokens, hidden), fp8)}
    if quant.startswith("fp8"):
        blocks = 1 if quant == "fp8_token" else ceil_div(hidden, 128)
        return {"quant": ((tokens, hidden), fp8), "scales": ((tokens, blocks), torch.float32)}
    if hidden % 16:
        raise ValueError(f"H={hidden}; quant={quant!r} needs a multiple of 16")
    shape = (tokens, hidden // 16) if quant == "nvfp4" else (round_up(tokens, 128), round_up(hidden // 16, 4))
    return {"quant": ((tokens, hidden // 2), torch.uint8), "scales": (shape, fp8)}


def _add_norm(
    plan: Plan, operands: Operands, norm: NormOptions, shape: dict[str, int], dtype: torch.dtype
) -> tuple[NormRule, dict[str, Any]]:
    norm.check(operands)
    tokens, hidden = shape.values()
    for name in ["norm_bias", "pre_weight", "norm_weight"]:
        if name in operands:
            operands[name].expect({"H": hidden}, FLOATS).expect_dense_last().expect_aligned()
    if "quant_scale" in operands:
        expect_scalar(operands["quant_scale"], [torch.float32])
    if "out" in operands and "out" not in norm.outputs:
        raise ValueError("out was given, but the norm's outputs do not name 'out'")
    residual = readable(plan, operands["residual"].expect(shape, [dtype])) if "residual" in operands else None
    rule = NormRule(
        bias_dtype=optional_dtype(operands, "norm_bias"),
        pre_norm=bool(norm.pre_norm),
        pre_weight_dtype=optional_dtype(operands, "pre_weight"),
        residual=residual is not None,
        weight_dtype=optional_dtype(operands, "norm_weight"),
        quant=norm.quant,
        writes_residual="residual" in norm.outputs,
        writes_out="out" in norm.outputs,
    )
    return rule, {
        "bias": optional_ref(operands, "norm_bias"),
        "pre_weight": optional_ref(operands, "pre_weight"),
        "weight": optional_ref(operands, "norm_weight"),
        "quant_scale": optional_ref(operands, "quant_scale"),
        "weight_offset": norm.weight_offset,
        "eps": norm.eps,
        **_rows_fields("residual", residual),
        **(plan.outputs(quant_outputs(norm.quant, tokens, hidden)) if norm.quant else {}),
    }


def _link_fields(link: Link) -> dict[str, Any]:
    constants = {name: getattr(link, name) for name in ["rank", "buffer_bytes", "alarm", "timeout_ns"]}
    return constants | {"peers": Ref("peers"), "state": Ref("comm_state")}


def _most_blocks(gpu: Gpu, spec: AllreduceSpec, link: Link) -> int:
    """Blocks that wait for other ranks must all be resident, and must not keep those ranks out."""
    if link.ranks_on_gpu > 1:
        return (gpu.sms - _SPARE_SMS) // link.ranks_on_gpu
    return gpu.sms * max(1, spec.blocks_per_sm // 2)


def add_allreduce(
    plan: Plan,
    gpu: Gpu,
    operands: Operands,
    tail: Tail,
    source: Source,
    source_fields: dict[str, Any],
    shape: dict[str, int],
    dtype: torch.dtype,
) -> None:
    """`source_fields` are the parameters that say where the source lies."""
    (tokens, hidden), (link, norm) = shape.values(), tail
    expect_hidden("H", hidden)
    threads, cluster = row_geometry(hidden)
    expect_integer("T", tokens, 0, 2**30 // cluster)
    rule, fields = _add_norm(plan, operands, norm, shape, dtype) if norm else (None, {})
    spec = AllreduceSpec(dtype_name(dtype), source, link.exchange if link else None, rule, threads)
    clusters = tokens
    if link:
        fields |= _link_fields(link)
        clusters = min(tokens, max(1, _most_blocks(gpu, spec, link) // cluster))
    written = ["out"] * rule.writes_out + ["residual_out"] * rule.writes_residual if rule else ["out"]
    with ExitStack() as outputs:
        for name in written:
            rows = outputs.enter_context(writable(plan, operands, shape, dtype, name=name))
            fields |= _rows_fields(name, rows)
        params = AllreduceParams(tokens=tokens, columns=hidden, cluster=cluster, **source_fields, **fields)
        plan.launches.append(Launch(spec, clusters * cluster, params, cluster=cluster))


def tensor_source(rows: Rows) -> tuple[Source, dict[str, Any]]:
    return Source("tensor"), _rows_fields("x", rows)


def sorted_source(
    rows: Rows, row_of_slot: Ref | None, top_k: int, shared: Rows | None
) -> tuple[Source, dict[str, Any]]:
    fields = _rows_fields("x", rows) | _rows_fields("shared", shared) | {"row_of_slot": row_of_slot}
    return Source("sorted", shared is not None, top_k), fields


def _dense_source(plan: Plan, operands: Operands) -> tuple[Source, dict[str, Any]]:
    rows = operands["rows"].expect({"slots": None, "T": None, "H": None}, HALVES)
    slots, tokens, hidden = rows.shape
    expect_integer("the number of slots in rows", slots, 1)
    rows.expect_dense_last().expect_aligned()
    weights = operands["weights"].expect(
        {"E": None if "expert_ids" in operands else slots, "T": tokens}, FLOATS
    )
    expect_integer("the number of experts in weights", weights.shape[0], 1)
    if "expert_ids" in operands:
        operands["expert_ids"].expect({"slots": slots}, INTEGERS).expect_dense_last()
    if "num_active" in operands:
        expect_scalar(operands["num_active"], INTEGERS)
    shared = shared_rows(plan, operands, {"T": tokens, "H": hidden}, rows.dtype)
    source = Source(
        "dense",
        shared is not None,
        weights_dtype=weights.dtype_name,
        ids_dtype=optional_dtype(operands, "expert_ids"),
        active_dtype=optional_dtype(operands, "num_active"),
    )
    return source, {
        **_rows_fields("x", Rows(Ref("rows"), 2 * rows.strides[1])),
        **_rows_fields("shared", shared),
        "slots": slots,
        "slot_pitch": 2 * rows.strides[0],
        "active": optional_ref(operands, "num_active"),
        "expert_ids": optional_ref(operands, "expert_ids"),
        "experts": weights.shape[0],
        "weights": Ref("weights"),
        "weights_expert_stride": weights.strides[0],
        "weights_token_stride": weights.strides[1],
    }


def plan_allreduce(gpu: Gpu, operands: Operands, tail: Tail | None = None) -> Plan:
    plan = Plan()
    if "rows" in operands:
        given, (source, fields) = operands["rows"], _dense_source(plan, operands)
    else:
        given = operands["x"].expect({"T": None, "H": None}, HALVES)
        source, fields = tensor_source(readable(plan, given))
    shape = {"T": given.shape[-2], "H": given.shape[-1]}
    add_allreduce(plan, gpu, operands, tail or Tail(), source, fields, shape, given.dtype)
    return plan
