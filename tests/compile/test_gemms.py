"""The grouped GEMM compiles with each mainloop, to the intended instructions and without spills."""

import re
from dataclasses import replace

import pytest

from cute_kernels.specs import tcgen05
from cute_kernels.specs.gemm.spec import GemmSpec
from cute_kernels.specs.matmul import ACTIVATIONS, Activation
from cute_kernels.specs.tile import Tile
from launch.tuning.space import (
    FOUR_BIT_TILES,
    FP8_TILES,
    PORTABLE_FOUR_BIT_TILES,
    PORTABLE_FP8_TILES,
    PORTABLE_TILES,
    TCGEN05_TILES,
    TILES,
    WEIGHT_ONLY_BLOCK_TILES,
    WEIGHT_ONLY_TILES,
)
from tests.compile.listings import checked_opcodes, listings_of
from tests.compile.specs import (
    BLOCK_FP8,
    BLOCK_INT8,
    BY_BLOCK,
    FP8,
    INT4,
    INT8,
    INTERLEAVED,
    MXFP4,
    MXFP8,
    NVFP4,
    SILU,
    STATIC,
    SYMMETRIC_INT4,
    UE8M0_FP8,
    operands,
)


def gemm1(tile, activation=SILU, dtype="bfloat16", weights=None, weight_only=False, gather=True, **options):
    types = operands(dtype, weights, weight_only)
    return GemmSpec(tile=tile, expert_capacity=256, gather=gather, activation=activation, **types, **options)


def gemm2(tile, dtype="bfloat16", capacity=256, weights=None, weight_only=False, **options):
    options |= operands(dtype, weights, weight_only)
    return GemmSpec(
        tile=tile, expert_capacity=capacity, weighting="after_bias", early_weights=True, **options
    )


# The tiles with the most accumulators leave the fewest registers to an epilogue.
TIGHTEST = [
    Tile(tokens=160, channels=256, schedule="cooperative"),
    Tile(tokens=64, channels=128, blocks_per_sm=2),
]
TOKENWISE = Tile(tokens=128, channels=256, schedule="tokenwise")
FOR_WGMMA = [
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
    *(
        gemm1(tile, weights=BLOCK_FP8, converted_output=BY_BLOCK if tile.channels == 256 else None)
        for tile in FP8_TILES
    ),
    *(gemm2(tile, weights=BLOCK_FP8) for tile in FP8_TILES),
    *(
        spec
        for tile in FP8_TILES[-2:]
        for spec in [
            gemm1(tile, weights=UE8M0_FP8, converted_output=BY_BLOCK),
            gemm1(tile, weights=FP8, converted_output=STATIC),
            gemm1(tile, weights=INT8, smoothing=True),
            gemm2(tile, weights=FP8, scatter=True),
        ]
    ),
    gemm1(TOKENWISE, weights=BLOCK_FP8, converted_output=BY_BLOCK, scale_span=32, bias_dtype="float32"),
    gemm1(TOKENWISE, weights=BLOCK_FP8, converted_output=BY_BLOCK, gather=False),
    gemm2(TOKENWISE, weights=BLOCK_FP8, tma_store=True),
    gemm2(TOKENWISE, weights=BLOCK_FP8, scatter=True, atomic=True),
    gemm2(TIGHTEST[0], "float16", scatter=True, atomic=True),
    gemm1(TOKENWISE, weights=BLOCK_FP8, converted_output=BY_BLOCK, has_shared_expert=True),
    gemm2(TOKENWISE, weights=BLOCK_INT8),
    gemm1(Tile(tokens=128, channels=256, schedule="cooperative"), None, gather=False, logits="bfloat16"),
    gemm2(TOKENWISE, "float16", 1024, tma_store=True, bias_dtype="float32"),
]


def in_every_format(tile):
    return [
        gemm1(tile, dtype="float16", bias_dtype="float16", weighting="before_bias"),
        gemm2(tile, "float16", 1024, scatter=True, atomic=True, bias_dtype="float32"),
        gemm1(tile, weights=UE8M0_FP8, converted_output=BY_BLOCK),
        gemm1(tile, weights=FP8, converted_output=STATIC),
        gemm2(tile, weights=FP8, scatter=True),
        gemm1(tile, weights=INT8, smoothing=True),
    ]


def by_blocks(tile):
    return [
        gemm1(tile, weights=BLOCK_FP8, converted_output=BY_BLOCK if tile.channels == 256 else None),
        gemm2(tile, weights=BLOCK_FP8),
    ]


def using(mainloop, specs):
    return [replace(spec, tile=replace(spec.tile, mainloop=mainloop)) for spec in specs]


WGMMA = using("wgmma", FOR_WGMMA)
CONVERTING = using(
    "wgmma",
    [
        gemm1(FOUR_BIT_TILES[-1], weights=MXFP4, weight_only=True, converted_output=INTERLEAVED),
        gemm2(FOUR_BIT_TILES[-1], weights=MXFP4),
        gemm1(FOUR_BIT_TILES[1], weights=NVFP4, weight_only=True, dtype="float16"),
        gemm2(FOUR_BIT_TILES[0], weights=INT4, weight_only=True, scatter=True),
        gemm1(FOUR_BIT_TILES[3], weights=SYMMETRIC_INT4, weight_only=True, converted_output=INTERLEAVED),
        gemm1(WEIGHT_ONLY_BLOCK_TILES[-1], weights=BLOCK_FP8, weight_only=True),
        gemm1(WEIGHT_ONLY_TILES[-1], weights=MXFP8, weight_only=True),
    ],
)
MMA = using(
    "mma",
    [
        gemm1(PORTABLE_FOUR_BIT_TILES[-1], weights=NVFP4, weight_only=True, converted_output=INTERLEAVED),
        gemm2(PORTABLE_FOUR_BIT_TILES[0], weights=MXFP4),
        *(make(tile) for tile in PORTABLE_TILES for make in (gemm1, gemm2)),
        *(gemm2(tile, scatter=True) for tile in TIGHTEST),
        *(gemm2(tile, scatter=True, atomic=True, bias_dtype="bfloat16") for tile in TIGHTEST),
        *(spec for tile in [*PORTABLE_FP8_TILES, TOKENWISE] for spec in by_blocks(tile)),
        gemm2(PORTABLE_FP8_TILES[-1], weights=BLOCK_FP8, scatter=True),
        *in_every_format(PORTABLE_FP8_TILES[-1]),
        gemm1(PORTABLE_FP8_TILES[0], weights=INT8, weight_only=True, dtype="float16"),
        gemm1(PORTABLE_FP8_TILES[-1], weights=BLOCK_FP8, weight_only=True),
        gemm2(PORTABLE_FP8_TILES[-1], weights=INT8, weight_only=True, scatter=True),
    ],
)
TCGEN05 = [
    *(make(tile) for tile in TCGEN05_TILES for make in (gemm1, gemm2)),
    *(spec for tile in TCGEN05_TILES[::2] for spec in by_blocks(tile)),
    *in_every_format(TCGEN05_TILES[-1]),
]


def name_of(spec):
    return f"{spec.tile} {spec.weights} {spec.input.element} {spec.activation and spec.activation.name}"


@pytest.fixture(scope="module")
def hopper():
    return listings_of([*WGMMA, *CONVERTING, MMA[2], MMA[-4], MMA[-2]], "sm_90a")


@pytest.fixture(scope="module")
def blackwell():
    return listings_of([*MMA, *TCGEN05], "sm_100a")


def gemm_opcodes(spec, listing):
    opcodes = checked_opcodes(spec, listing)
    assert opcodes["UTMALDG"] == spec.slices + (0 if spec.gather else spec.input_slices)
    assert (opcodes["LDGSTS"] > 0) == (spec.gather or spec.weights.by_block or spec.weights.by_group)
    assert opcodes["STSM"] > 0 or spec.logits or (spec.orientation.tokens_are_m and spec.converted_output)
    reports = listing.text.count("REDG.E.ADD.STRONG.GPU")  # to GEMM2: before any tile, and after each
    assert reports == (0 if spec.early_weights else 2)
    assert (opcodes["REDG"] > reports) == spec.atomic
    assert ("FENCE.VIEW.ASYNC.G" in listing.text) == spec.early_weights  # before TMA reads the early h
    assert opcodes["UTMASTG"] == 4 * spec.tma_store
    assert opcodes["USETMAXREG"] == (3 if spec.mainloop.in_tensor_memory else 2 * (spec.warps.consumers - 1))
    return opcodes


@pytest.mark.parametrize("spec", WGMMA, ids=name_of)
def test_wgmma(hopper, spec):
    opcodes = gemm_opcodes(spec, hopper[spec])
    widths = 1 if spec.orientation.tokens_are_m else spec.tile.tokens // 16
    jobs = widths * spec.mmas * spec.slices * (2 if spec.promotes else 1)  # the last stage is peeled
    assert opcodes[{"e4m3": "QGMMA", "int8": "IGMMA"}.get(spec.input.element, "HGMMA")] == 4 * jobs
    # More would mean that the assembler serialised them.
    assert opcodes["WARPGROUP"] == (2 * jobs if spec.promotes else 3 * widths)


@pytest.mark.parametrize("spec", CONVERTING, ids=name_of)
def test_wgmma_from_registers(hopper, spec):
    opcodes = gemm_opcodes(spec, hopper[spec])
    products = len(spec.mma_widths) * spec.mmas * spec.input_slices * 4
    assert opcodes["QGMMA" if spec.input.is_quantized else "HGMMA"] == products
    assert opcodes["WARPGROUP"] == products // 2  # a fence and a wait for every four, or they are serialised


@pytest.mark.parametrize("spec", MMA, ids=name_of)
def test_mma(hopper, blackwell, spec):
    products = (
        spec.tile.depth
        * spec.mmas
        * spec.mma_widths[-1]
        // 8
        // (16 if spec.input.element == "int8" else spec.weights.bits)
    )
    if spec.tile.tokens == 16:  # it has a second loop, of half the width
        products += products // 2
    for listing in filter(None, [hopper.get(spec), blackwell[spec]]):
        assert gemm_opcodes(spec, listing)["IMMA" if spec.input.element == "int8" else "HMMA"] == products
        assert re.search(
            r"LDSM(?:(?!SYNCS).)*FENCE\.VIEW\.ASYNC", listing.text, re.DOTALL
        )  # before the release


@pytest.mark.parametrize(
    "spec", [spec for spec in MMA if not spec.weights.scales and spec.tile.tokens > 16], ids=name_of
)
def test_mma_adds_to_its_accumulators_where_they_are(blackwell, spec):
    text = blackwell[spec].text
    assert not re.findall(r"MOV\S* R\d+, (?:RZ, RZ, )?R\d+", text[text.index("HMMA") : text.rindex("HMMA")])


@pytest.mark.parametrize("spec", TCGEN05, ids=name_of)
def test_tcgen05(blackwell, spec):
    opcodes = gemm_opcodes(spec, blackwell[spec])
    opcode = {"e4m3": "UTCQMMA", "int8": "UTCIMMA"}.get(spec.input.element, "UTCHMMA")
    assert opcodes[opcode] == 4 * spec.slices * spec.tile.warpgroups_per_tile
    assert opcodes["UTCBAR"] == (spec.slices if spec.weights.by_block else 2)
    assert opcodes["LDTM"] >= 2 * spec.tile.tokens // 32
    assert opcodes["UTCATOMSWS"] >= 2  # tensor memory is allocated and freed
    assert spec.tmem.buffers * spec.tmem.buffer_columns <= spec.tmem.allocated_columns <= tcgen05.COLUMNS


def test_both_mainloops_compile_for_sm103():
    portable, fast = (
        using("mma", [gemm1(PORTABLE_TILES[0], weights=INT8)])[0],
        by_blocks(TCGEN05_TILES[0])[1],
    )
    listings = listings_of([portable, fast], "sm_103a")
    assert gemm_opcodes(portable, listings[portable])["IMMA"]
    assert gemm_opcodes(fast, listings[fast])["UTCQMMA"]
