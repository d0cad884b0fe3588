"""The grouped GEMM compiles with each mainloop, to the intended instructions and without spills."""

import re
from dataclasses import replace

import pytest

from cute_kernels.specs import tcgen05
from cute_kernels.specs.gemm import GemmSpec
from cute_kernels.specs.product import ACTIVATIONS, Activation, Quant
from cute_kernels.specs.quantize import Coding
from cute_kernels.specs.tile import Tile
from launch.tuning.space import FP8_TILES, PORTABLE_FP8_TILES, PORTABLE_TILES, TCGEN05_TILES, TILES
from tests.compile.listings import checked_opcodes, listings_of

BY_BLOCK, BLOCK_FP8 = Coding("e4m3", "block"), Quant("e4m3", "float32")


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


def in_every_format(tile):
    return [
        gemm1(tile, dtype="float16", bias_dtype="float16", weighting="before_bias"),
        gemm2(tile, "float16", 1024, scatter=True, adds=True, bias_dtype="float32"),
        gemm1(tile, quant=Quant("e4m3", "ue8m0"), coding=BY_BLOCK),
        gemm1(tile, quant=Quant("e4m3"), coding=Coding("e4m3", "static")),
        gemm2(tile, quant=Quant("e4m3"), scatter=True),
        gemm1(tile, quant=Quant("int8", smooth=True)),
    ]


def by_blocks(tile):
    return [
        gemm1(tile, quant=BLOCK_FP8, coding=BY_BLOCK if tile.channels == 256 else None),
        gemm2(tile, quant=BLOCK_FP8),
    ]


def using(mainloop, specs):
    return [replace(spec, tile=replace(spec.tile, mainloop=mainloop)) for spec in specs]


WGMMA = using("wgmma", FOR_WGMMA)
MMA = using(
    "mma",
    [
        *(make(tile) for tile in PORTABLE_TILES for make in (gemm1, gemm2)),
        *(gemm2(tile, scatter=True) for tile in TIGHTEST),
        *(gemm2(tile, scatter=True, adds=True, bias_dtype="bfloat16") for tile in TIGHTEST),
        *(spec for tile in [*PORTABLE_FP8_TILES, TOKENWISE] for spec in by_blocks(tile)),
        gemm2(PORTABLE_FP8_TILES[-1], quant=BLOCK_FP8, scatter=True),
        *in_every_format(PORTABLE_FP8_TILES[-1]),
    ],
)
TCGEN05 = [
    *(make(tile) for tile in TCGEN05_TILES for make in (gemm1, gemm2)),
    *(spec for tile in TCGEN05_TILES[::2] for spec in by_blocks(tile)),
    *in_every_format(TCGEN05_TILES[-1]),
]


def name_of(spec):
    return f"{spec.tile} {spec.quant or spec.dtype} {spec.activation and spec.activation.name}"


@pytest.fixture(scope="module")
def hopper():
    return listings_of([*WGMMA, MMA[0], MMA[-1]], "sm_90a")


@pytest.fixture(scope="module")
def blackwell():
    return listings_of([*MMA, *TCGEN05], "sm_100a")


def gemm_opcodes(spec, listing):
    opcodes = checked_opcodes(spec, listing)
    assert opcodes["UTMALDG"] == spec.slices * (1 if spec.gather else 2)
    assert (opcodes["LDGSTS"] > 0) == (spec.gather or spec.block_scaled)
    assert opcodes["STSM"] > 0 or (spec.tokenwise and spec.coding)
    assert (opcodes["REDG"] > 0) == spec.adds
    assert opcodes["UTMASTG"] == 4 * spec.stores_boxes
    assert opcodes["USETMAXREG"] == (3 if spec.in_tensor_memory else 2 * (spec.consumers - 1))
    return opcodes


@pytest.mark.parametrize("spec", WGMMA, ids=name_of)
def test_wgmma(hopper, spec):
    opcodes = gemm_opcodes(spec, hopper[spec])
    widths = 1 if spec.tokenwise else spec.tile.tokens // 16
    jobs = widths * spec.mmas * spec.slices * (2 if spec.promotes else 1)  # the last stage is peeled
    assert opcodes["QGMMA" if spec.promotes else "IGMMA" if spec.quant else "HGMMA"] == 4 * jobs
    # More would mean that the assembler serialised them.
    assert opcodes["WARPGROUP"] == (2 * jobs if spec.promotes else 3 * widths)


@pytest.mark.parametrize("spec", MMA, ids=name_of)
def test_mma(hopper, blackwell, spec):
    products = spec.slices * spec.mmas * spec.mma_width // 8 * (8 if spec.operand_dtype == "e4m3" else 4)
    if spec.tile.tokens == 16:  # it has a second loop, of half the width
        products += products // 2
    for listing in filter(None, [hopper.get(spec), blackwell[spec]]):
        assert gemm_opcodes(spec, listing)["IMMA" if spec.operand_dtype == "int8" else "HMMA"] == products
        assert re.search(
            r"LDSM(?:(?!SYNCS).)*FENCE\.VIEW\.ASYNC", listing.text, re.DOTALL
        )  # before the release


@pytest.mark.parametrize(
    "spec", [spec for spec in MMA if not spec.quant and spec.tile.tokens > 16], ids=name_of
)
def test_mma_adds_to_its_sums_where_they_are(blackwell, spec):
    text = blackwell[spec].text
    assert not re.findall(r"MOV\S* R\d+, (?:RZ, RZ, )?R\d+", text[text.index("HMMA") : text.rindex("HMMA")])


@pytest.mark.parametrize("spec", TCGEN05, ids=name_of)
def test_tcgen05(blackwell, spec):
    opcodes = gemm_opcodes(spec, blackwell[spec])
    opcode = {"e4m3": "UTCQMMA", "int8": "UTCIMMA"}.get(spec.operand_dtype, "UTCHMMA")
    assert opcodes[opcode] == 4 * spec.slices * spec.sharers
    assert opcodes["UTCBAR"] == (spec.slices if spec.block_scaled else 2)
    assert opcodes["LDTM"] >= 2 * spec.tile.tokens // 32
    assert opcodes["UTCATOMSWS"] >= 2  # tensor memory is allocated and freed
    assert spec.buffers * spec.buffer_columns <= spec.allocated_columns <= tcgen05.COLUMNS


def test_both_mainloops_compile_for_sm103():
    portable, fast = (
        using("mma", [gemm1(PORTABLE_TILES[0], quant=Quant("int8"))])[0],
        by_blocks(TCGEN05_TILES[0])[1],
    )
    listings = listings_of([portable, fast], "sm_103a")
    assert gemm_opcodes(portable, listings[portable])["IMMA"]
    assert gemm_opcodes(fast, listings[fast])["UTCQMMA"]
