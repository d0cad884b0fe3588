"""Every kind of kernel compiles for its architectures, to the intended instructions, without spills."""

import dataclasses
import os
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest

from cute_kernels.specs.base import ARCHITECTURES, param_codes
from cute_kernels.specs.comm import STRATEGIES, AllreduceSpec, Exchange, NormRule, Source
from cute_kernels.specs.decode import FirstSpec, SecondSpec
from cute_kernels.specs.gemm import GemmSpec, Tile
from cute_kernels.specs.product import ACTIVATIONS, Activation, Quant
from cute_kernels.specs.quantize import Coding, QuantizeSpec
from cute_kernels.specs.routing import Choices, RouteSpec, RoutingRule, SortSpec
from cute_kernels.specs.rows import CopySpec, ReduceSpec
from launch.runtime import compiler
from launch.tuning.space import FP8_TILES, TILES
from tests.compile.sass import disassemble

GROUPED = RoutingRule(256, 8, "sigmoid", True, 8, 4, "bfloat16", "float32")
LARGEST = RoutingRule(1024, 32, "softmax", True, 1, 1, "float32", "bfloat16")
GIVEN = Choices(256, 256, 8, "int32", "float32", None, None, None)
ROUTED = dataclasses.replace(GIVEN, rule=GROUPED)
DENSE = Source("dense", True, weights_dtype="float32", ids_dtype="int64", active_dtype="int32")
NORM = NormRule("float32", True, "float32", True, "float32", "nvfp4_swizzled", True, True)
BY_BLOCK, BLOCK_FP8 = Coding("e4m3", "block"), Quant("e4m3", "float32")
SILU = Activation("silu", "first", clamped=False)


def first(choices=GIVEN, dtype="bfloat16", activation=SILU, **options):
    return FirstSpec(dtype=dtype, gather=True, activation=activation, choices=choices, **options)


def second(top_k=8, dtype="bfloat16", sums=True, **options):
    choices = dataclasses.replace(GIVEN, top_k=top_k)
    return SecondSpec(dtype=dtype, weighting="after_bias", choices=choices, sums=sums, **options)


DECODE = {
    "decode h": first(),
    "decode h from logits": first(ROUTED, "float16", bias_dtype="float32", weighting="before_bias"),
    "decode h by blocks": first(quant=BLOCK_FP8, encodes=BY_BLOCK),
    "decode h from codes": first(quant=Quant("e4m3", "ue8m0"), activation=Activation("gelu", None, False)),
    "decode h in INT8": first(quant=Quant("int8", smooth=True), encodes=Coding("int8", "token")),
    "decode h of one token": first(ROUTED, quant=BLOCK_FP8, encodes=BY_BLOCK, lone=True, roomy=True),
    "decode y of one token": second(quant=BLOCK_FP8, encodes=BY_BLOCK, lone=True, roomy=True),
    "decode y of one choice": second(1, quant=BLOCK_FP8, encodes=BY_BLOCK, lone=True, roomy=True),
    "decode y": second(),
    "decode y of one token in bf16": second(lone=True, roomy=True),
    "decode y of 32": second(32, "float16", shared=True, bias_dtype="float16"),
    "decode y by blocks": second(quant=BLOCK_FP8, encodes=BY_BLOCK),
    "decode y of 1": second(1, quant=Quant("e4m3"), encodes=Coding("e4m3", "token")),
    "decode rows": second(sums=False, quant=Quant("e4m3"), encodes=Coding("e4m3", "static")),
}
PORTABLE = {
    **{
        name: (spec, {"LDSM", "LDGSTS", "IMMA" if "INT8" in name else "HMMA"})
        for name, spec in DECODE.items()
    },
    "route in groups": (RouteSpec(GROUPED), {"REDUX"}),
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
    "count": (SortSpec("count", GIVEN), {"ATOMS"}),
    "place": (
        SortSpec("place", Choices(1024, 1024, 6, "int64", "float16", "int64", "int32", None)),
        {"MATCH"},
    ),
    "reduce": (ReduceSpec("bfloat16", 8, shared=False), {"LDG", "STG"}),
    "reduce 32": (ReduceSpec("float16", 32, shared=True), {"LDG", "STG"}),
    "start a sum": (ReduceSpec("bfloat16", 0, shared=False), {"STG"}),
    "copy": (CopySpec(), {"LDG", "STG"}),
    "quantise": (QuantizeSpec("float16", Coding("int8", "token")), {"LDG", "STG"}),
    "quantise into sorted rows": (QuantizeSpec("bfloat16", BY_BLOCK, copies=4), {"F2FP", "STG"}),
    "sort and quantise": (
        SortSpec("whole", ROUTED, quantize=QuantizeSpec("bfloat16", BY_BLOCK)),
        {"MATCH", "F2FP"},
    ),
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


def gemm1(tile, activation=Activation("silu", "first", clamped=False), **options):  # noqa: B008
    return GemmSpec(
        tile=tile,
        dtype=options.pop("dtype", "bfloat16"),
        expert_capacity=256,
        gather=options.pop("gather", True),
        activation=activation,
        **options,
    )


def gemm2(tile, dtype="bfloat16", capacity=256, **options):
    return GemmSpec(
        tile=tile,
        dtype=dtype,
        expert_capacity=capacity,
        weighting="after_bias",
        early_weights=True,
        **options,
    )


# The tiles with the most accumulators leave the fewest registers to an epilogue.
TIGHTEST = [
    Tile(tokens=160, channels=256, schedule="cooperative"),
    Tile(tokens=64, channels=128, blocks_per_sm=2),
]
TOKENWISE = Tile(tokens=128, channels=256, schedule="tokenwise")
GEMMS = [
    *(make(tile) for tile in TILES for make in (gemm1, gemm2)),
    *(gemm2(tile, "float16", 1024, scatter=True, bias_dtype="float32") for tile in TIGHTEST),
    *(
        gemm1(
            tile,
            Activation(name, "second", clamped=True),
            dtype="float16",
            bias_dtype="float16",
            weighting="before_bias",
        )
        for tile in TIGHTEST
        for name in ACTIVATIONS
    ),
    *(gemm1(tile, Activation("gelu", None, clamped=False), bias_dtype="bfloat16") for tile in TIGHTEST),
    *(gemm1(tile, quant=BLOCK_FP8, coding=BY_BLOCK if tile.channels == 256 else None) for tile in FP8_TILES),
    *(gemm2(tile, quant=BLOCK_FP8) for tile in FP8_TILES),
    *(
        spec
        for tile in FP8_TILES[-2:]
        for spec in [
            gemm1(tile, quant=Quant("e4m3", "ue8m0"), coding=BY_BLOCK),
            gemm1(tile, quant=Quant("e4m3"), coding=Coding("e4m3", "static")),
            gemm1(tile, quant=Quant("int8", smooth=True)),
            gemm2(tile, quant=Quant("e4m3"), scatter=True),
        ]
    ),
    gemm1(TOKENWISE, quant=BLOCK_FP8, coding=BY_BLOCK, scale_span=32, bias_dtype="float32"),
    gemm1(TOKENWISE, quant=BLOCK_FP8, coding=BY_BLOCK, gather=False),
    gemm2(TOKENWISE, quant=BLOCK_FP8, stores_boxes=True),
    gemm2(TOKENWISE, quant=BLOCK_FP8, scatter=True, adds=True),
    gemm2(TIGHTEST[0], "float16", scatter=True, adds=True),
    gemm2(TOKENWISE, "float16", 1024, stores_boxes=True, bias_dtype="float32"),
]


@pytest.fixture(scope="module")
def listings():
    specs, found = [*GEMMS, *(spec for spec, _ in PORTABLE.values())], {}
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        patch.setenv("PYTHONWARNINGS", "error::DeprecationWarning")  # for the workers
        for arch in ARCHITECTURES:
            binaries = compiler.binaries([s for s in specs if arch in s.architectures], arch)
            found[arch] = dict(
                zip(binaries, pool.map(disassemble, [b.cubin for b in binaries.values()]), strict=True)
            )
    return found


def checked_opcodes(spec, listing):
    sizes = [struct.calcsize(code) for code in param_codes(spec.params)]
    assert listing.parameter_sizes == [128] * spec.tensor_maps + sizes
    assert listing.reads_block_index
    assert listing.stack_bytes == listing.opcodes["STL"] == listing.opcodes["LDL"] == 0
    assert not listing.has_odd_descriptor
    assert listing.registers * spec.threads * spec.blocks_per_sm <= 2**16
    if listing.opcodes["USETMAXREG"]:  # it would wait for ever for registers that the block lacks
        assert listing.registers == 168
    assert listing.opcodes["ACQBULK"] > 0  # it waits for the launch before it
    return listing.opcodes


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize("name", PORTABLE)
def test_portable_kernels(listings, name, arch):
    spec, expected = PORTABLE[name]
    opcodes = {opcode.replace("CREDUX", "REDUX") for opcode in checked_opcodes(spec, listings[arch][spec])}
    assert expected <= opcodes


@pytest.mark.parametrize(
    "spec", GEMMS, ids=lambda s: f"{s.tile} {s.quant or s.dtype} {s.activation and s.activation.name}"
)
def test_hopper_gemms(listings, spec):
    opcodes = checked_opcodes(spec, listings["sm_90a"][spec])
    widths = 1 if spec.tokenwise else spec.tile.tokens // 16
    jobs = widths * spec.mmas * spec.slices * (2 if spec.promotes else 1)  # the last stage is peeled
    assert opcodes["QGMMA" if spec.promotes else "IGMMA" if spec.quant else "HGMMA"] == 4 * jobs
    # More would mean that the assembler serialised them.
    assert opcodes["WARPGROUP"] == (2 * jobs if spec.promotes else 3 * widths)
    assert opcodes["UTMALDG"] == spec.slices * (1 if spec.gather else 2)
    assert (opcodes["LDGSTS"] > 0) == (spec.gather or spec.block_scaled)
    assert opcodes["STSM"] > 0 or (spec.tokenwise and spec.coding)
    assert (opcodes["REDG"] > 0) == spec.adds
    assert opcodes["UTMASTG"] == 4 * spec.stores_boxes
    assert opcodes["USETMAXREG"] == 2 * (spec.consumers - 1)
