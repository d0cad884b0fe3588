"""Every kernel but the grouped GEMM compiles for every architecture, as intended and without spills."""

import dataclasses

import pytest

from cute_kernels.specs.batches import BatchOrderSpec
from cute_kernels.specs.comm import STRATEGIES, AllreduceSpec, Exchange, NormRule, Source
from cute_kernels.specs.decode import DecodeGemm1Spec, DecodeGemm2Spec, window_format
from cute_kernels.specs.formats import ActivationFormat
from cute_kernels.specs.gemm.traits import ARCHITECTURES
from cute_kernels.specs.linear import LinearSpec, LinearTile
from cute_kernels.specs.matmul import Activation
from cute_kernels.specs.pack import PackSpec, TallySpec
from cute_kernels.specs.quantize import QuantizeSpec
from cute_kernels.specs.routing import Choices, RouteSpec, RoutingRule, SortSpec
from cute_kernels.specs.rows import CopySpec, ReduceSpec
from tests.compile.listings import checked_opcodes, listings_of
from tests.compile.specs import (
    BLOCK_FP8,
    BY_BLOCK,
    FP8,
    FP8_INTERLEAVED,
    INT8,
    INTERLEAVED,
    MXFP4,
    MXFP8,
    NVFP4,
    SILU,
    STATIC,
    UE8M0_FP8,
    operands,
)

GROUPED = RoutingRule(256, 8, "sigmoid", True, 8, 4, "bfloat16", "float32")
LARGEST = RoutingRule(1024, 32, "softmax", True, 1, 1, "float32", "bfloat16")
GIVEN = Choices(256, 256, 8, "int32", "float32", None, None, None)
ROUTED = dataclasses.replace(GIVEN, rule=GROUPED)
TO_RANKS = dataclasses.replace(GIVEN, local_experts=8, map_dtype="int32")
TO_MOST_RANKS = Choices(1024, 1024, 32, "int64", "float16", "int32", "int64", None)
DENSE = Source("dense", True, weights_dtype="float32", ids_dtype="int64", active_dtype="int32")
NORM = NormRule("float32", True, "float32", True, "float32", "nvfp4_swizzled", True, True)


def gemm1(choices=GIVEN, dtype="bfloat16", activation=SILU, weights=None, weight_only=False, **options):
    options |= operands(dtype, weights, weight_only)
    return DecodeGemm1Spec(gather=True, activation=activation, choices=choices, **options)


def gemm2(top_k=8, dtype="bfloat16", weights=None, weight_only=False, **options):
    options |= operands(dtype, weights, weight_only)
    return DecodeGemm2Spec(weighting="after_bias", choices=dataclasses.replace(GIVEN, top_k=top_k), **options)


DECODE = {
    "decode h": gemm1(),
    "decode h from logits": gemm1(ROUTED, "float16", bias_dtype="float32", weighting="before_bias"),
    "decode h by blocks": gemm1(weights=BLOCK_FP8, converts_input=BY_BLOCK),
    "decode h from codes": gemm1(weights=UE8M0_FP8, activation=Activation("gelu", None, False)),
    "decode h in INT8": gemm1(weights=INT8, smoothing=True, converts_input=ActivationFormat("int8", "token")),
    "decode h of one token": gemm1(
        ROUTED, weights=BLOCK_FP8, converts_input=BY_BLOCK, single_token=True, slices=3
    ),
    "decode y of one token": gemm2(weights=BLOCK_FP8, converts_input=BY_BLOCK, single_token=True, slices=3),
    "decode y of one choice": gemm2(
        1, weights=BLOCK_FP8, converts_input=BY_BLOCK, single_token=True, slices=3
    ),
    "decode y": gemm2(),
    "decode y of one token in bf16": gemm2(single_token=True, slices=3),
    "decode y of 32": gemm2(32, "float16", shared=True, bias_dtype="float16"),
    "decode y by blocks": gemm2(weights=BLOCK_FP8, converts_input=BY_BLOCK),
    "decode y of 1": gemm2(1, weights=FP8, converts_input=ActivationFormat("e4m3", "token")),
    "decode h, weight-only": gemm1(ROUTED, weights=BLOCK_FP8, weight_only=True),
    "decode y, weight-only": gemm2(weights=INT8, weight_only=True, single_token=True, slices=3),
    "decode h, MXFP4": gemm1(
        weights=MXFP4, weight_only=True, converts_input=INTERLEAVED, converted_output=INTERLEAVED
    ),
    "decode y, MXFP4 by FP8": dataclasses.replace(
        gemm2(weights=MXFP4, converts_input=FP8_INTERLEAVED), input=window_format(MXFP4, FP8_INTERLEAVED)
    ),
    "decode y, NVFP4": gemm2(weights=NVFP4, weight_only=True, single_token=True, refills=True),
    "decode h of one token, MXFP4": gemm1(
        ROUTED,
        weights=MXFP4,
        weight_only=True,
        single_token=True,
        refills=True,
        slices=3,
        bias_dtype="bfloat16",
    ),
    "decode y, MXFP8": gemm2(weights=MXFP8, weight_only=True),
    "decode h with a shared expert": gemm1(
        dataclasses.replace(ROUTED, top_k=9, local_experts=257, shared_slot="gated"),
        weights=BLOCK_FP8,
        converts_input=BY_BLOCK,
        has_shared_expert=True,
    ),
    "decode rows": gemm2(combines=False, weights=FP8, converts_input=STATIC),
}
PORTABLE = {
    **{
        name: (spec, {"LDSM", "LDGSTS", "IMMA" if "INT8" in name else "HMMA"})
        for name, spec in DECODE.items()
    },
    **{
        f"linear, {spec.tile}": (spec, {"LDG", "HMMA", "UBLKPF"})
        for spec in [
            LinearSpec(tile=LinearTile(2, 2), x_dtype="bfloat16", weight_dtype="bfloat16", logits="bfloat16"),
            LinearSpec(tile=LinearTile(8, 16), x_dtype="float16", weight_dtype="float32"),
            LinearSpec(
                tile=LinearTile(16, 32), x_dtype="bfloat16", weight_dtype="float32", bias_dtype="float32"
            ),
        ]
    },
    "route in groups": (RouteSpec(GROUPED), {"REDUX"}),
    "route by each group's best": (RouteSpec(dataclasses.replace(GROUPED, group_scoring="max")), {"REDUX"}),
    "route among 1024": (RouteSpec(LARGEST), {"REDUX"}),
    "route by softplus": (
        RouteSpec(RoutingRule(5, 1, "sqrt_softplus", False, 1, 1, "float16", None)),
        {"MUFU"},
    ),
    "route and sort": (SortSpec("whole", ROUTED), {"MATCH", "REDUX"}),
    "sort": (
        SortSpec("whole", Choices(1024, 1024, 32, "int64", "float32", "int64", "int64", None)),
        {"ATOMS"},
    ),
    "count": (SortSpec("count", dataclasses.replace(GIVEN, has_padding=True)), {"ATOMS"}),
    "order batches": (BatchOrderSpec(), {"REDUX", "STG"}),
    "place": (
        SortSpec("place", Choices(1024, 1024, 6, "int64", "float16", "int64", "int32", None)),
        {"MATCH"},
    ),
    "reduce": (ReduceSpec("bfloat16", 8, shared=False), {"LDG", "STG"}),
    "reduce 32": (ReduceSpec("float16", 32, shared=True), {"LDG", "STG"}),
    "start a sum": (ReduceSpec("bfloat16", 0, shared=False), {"STG"}),
    "copy": (CopySpec(), {"LDG", "STG"}),
    "quantise": (QuantizeSpec("float16", ActivationFormat("int8", "token")), {"LDG", "STG"}),
    "quantise into sorted rows": (QuantizeSpec("bfloat16", BY_BLOCK, copies=2), {"F2FP", "STG"}),
    "interleave": (QuantizeSpec("bfloat16", INTERLEAVED, copies=1, is_sparse=True), {"SHFL", "STG"}),
    "sort and quantise": (
        SortSpec("whole", ROUTED, quantize=QuantizeSpec("bfloat16", BY_BLOCK)),
        {"MATCH", "F2FP"},
    ),
    "tally ranks": (TallySpec(TO_MOST_RANKS), {"ATOMS", "POPC"}),
    "pack": (PackSpec(TO_RANKS, 7, exact=False), {"REDUX", "UBLKPF", "STG"}),
    "pack by blocks": (PackSpec(TO_MOST_RANKS, 32, False, "float16", BY_BLOCK), {"REDUX", "F2FP"}),
    "pack by tokens": (PackSpec(TO_RANKS, 7, True, "bfloat16", ActivationFormat("int8", "token")), {"BAR"}),
    "sum and norm": (AllreduceSpec("bfloat16", DENSE, None, NORM), {"LDGSTS", "STAS", "SYNCS"}),
    "widest norm": (
        AllreduceSpec(
            "float16", DENSE, Exchange(7, False, False), dataclasses.replace(NORM, quant="fp8_token"), 512
        ),
        {"STAS", "F2FP"},
    ),
    **{
        f"{strategy} after 32 rows": (
            AllreduceSpec("bfloat16", Source("sorted", True, 32), Exchange.named(8, strategy), NORM),
            {"ATOMG", "STAS"},
        )
        for strategy in STRATEGIES
    },
}


# sm103 has the instructions of sm100 that these use, so one of each family is enough there.
FAMILIES = ["decode h by blocks", "decode y", "sort and quantise", "reduce", "sum and norm"]
NAMES = {arch: FAMILIES if arch == "sm_103a" else list(PORTABLE) for arch in ARCHITECTURES}


@pytest.fixture(scope="module")
def listings():
    return {arch: listings_of([PORTABLE[name][0] for name in names], arch) for arch, names in NAMES.items()}


@pytest.mark.parametrize(("name", "arch"), [(name, arch) for arch, names in NAMES.items() for name in names])
def test_portable_kernels(listings, name, arch):
    spec, expected = PORTABLE[name]
    opcodes = {opcode.replace("CREDUX", "REDUX") for opcode in checked_opcodes(spec, listings[arch][spec])}
    assert expected <= opcodes


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_only_blackwell_converts_to_fp4_in_one_instruction(listings, arch):
    assert ("F2FP.SATFINITE.E2M1" in listings[arch][PORTABLE["sum and norm"][0]].text) == (arch != "sm_90a")
    assert "F2FP.SATFINITE.E4M3" in listings[arch][PORTABLE["sort and quantise"][0]].text
