"""`input_quant="none"`: 8-bit weights times 16-bit activations, in the tiled and the decode kernels."""

import dataclasses

import pytest
import torch

import launch
from launch import Experts, Tactic
from launch.tuning.space import PORTABLE_FP8_TILES, WEIGHT_ONLY_BLOCK_TILES, WEIGHT_ONLY_TILES
from tests.gpu.formats import WEIGHT_ONLY, quantized_experts, uneven_inputs
from tests.gpu.support import DECODE, HALVES, SMALL, assert_same, both, check_layer, roomy_device
from tests.gpu.test_layer import ids_with_loads
from tests.gpu.test_quantized import check_steps

WIDE = both(tokens=48, channels=256, schedule="cooperative")
PORTABLE_TILES = [
    dataclasses.replace(tile, mainloop="mma")
    for tile in [*PORTABLE_FP8_TILES, launch.Tile(tokens=32, channels=128, blocks_per_sm=2)]
]
DECODED_TOKENS = [1, 3, 5, 64]  # one team, several, one warp's slots, and several warps'


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("variant", WEIGHT_ONLY)
def test_every_format_is_as_accurate_as_16_bit_weights(variant, dtype):
    experts = quantized_experts(variant, 8, 1296, 592, dtype=dtype)
    inputs = uneven_inputs(700, experts, dtype=dtype)
    assert_same(check_layer(*inputs, experts, SMALL), check_steps(*inputs, experts, WIDE))
    for tokens in DECODED_TOKENS:
        check_layer(*(tensor[:tokens] for tensor in inputs), experts, DECODE)


@pytest.mark.parametrize(
    ("tile", "variant"),
    [
        *((tile, "fp8_block weight_only") for tile in [*WEIGHT_ONLY_BLOCK_TILES, *PORTABLE_TILES]),
        *((tile, "int8_channel weight_only") for tile in [*WEIGHT_ONLY_TILES, *PORTABLE_TILES]),
    ],
    ids=str,
)
def test_every_tile_at_every_width(tile, variant):
    loads = [0, 1, *range(15, 200, 15), 16, 128, 256, 0, 1110]
    experts, ids = quantized_experts(variant, len(loads), 1104, 624), ids_with_loads(loads).view(-1, 2)
    x = uneven_inputs(len(ids), experts)[0]
    check_layer(x, ids, torch.rand(ids.shape), experts, Tactic(gemm1=tile, gemm2=tile))


@pytest.mark.parametrize("variant", ["fp8_block ue8m0 weight_only", "int8_channel smooth weight_only"])
@pytest.mark.parametrize(
    "options",
    [
        {"layout": "interleaved", "activation": "swiglu_oai", "bias": torch.bfloat16},
        {"gated": False, "activation": "relu2", "weight_on_input": True},
    ],
    ids=str,
)
def test_layouts_with_skipped_tokens(options, variant):
    experts = quantized_experts(variant, 5, **options)
    for tokens, top_k, tactic in [(150, 1, SMALL), (150, 3, WIDE), (1, 3, DECODE), (40, 3, DECODE)]:
        x, ids, weights = uneven_inputs(tokens, experts, top_k)
        ids[1::9] = -1
        check_layer(x, ids, weights, experts, tactic)


@pytest.mark.parametrize(("hidden", "inter"), [(16, 16), (144, 96), (7168, 7184), (15360, 48)])
def test_odd_sizes_and_the_longest_rows(hidden, inter):
    with torch.device(roomy_device()):
        experts = quantized_experts("fp8_block weight_only", 3, hidden, inter)
        for tokens, tactic in [(1, DECODE), (3, DECODE), (20, DECODE), (3, SMALL), (130, WIDE)]:
            check_layer(*uneven_inputs(tokens, experts), experts, tactic)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("quant", ["fp8_channel", "int8_channel"])
def test_every_code_is_converted_exactly_in_every_place(quant, dtype):
    codes = ((torch.arange(256)[:, None] + torch.arange(256)) % 256).to(torch.uint8)
    if quant == "fp8_channel":
        codes = codes.where(codes & 0x7F != 0x7F, 0).view(torch.float8_e4m3fn)  # without the NaNs
    matrix, ones = (
        codes.view(torch.int8 if quant == "int8_channel" else codes.dtype)[None],
        torch.ones(1, 256),
    )
    experts = Experts(
        matrix, matrix, quant=quant, w13_scale=ones, w2_scale=ones, gated=False, input_quant="none"
    )
    offsets = torch.tensor([0, 256], dtype=torch.int32)
    for tactic in [SMALL, both(tokens=16, channels=64, mainloop="mma")]:
        columns = launch.grouped_gemm2(torch.eye(256, dtype=dtype), offsets, experts, tactic=tactic)
        assert_same(columns, matrix[0].T.to(dtype))


def test_the_default_tactic_and_atomic_sums(profiles):
    experts = quantized_experts("fp8_block weight_only", 16, 512, 256)
    for tokens in [1, 50, 5000]:
        x, ids, weights = uneven_inputs(tokens, experts)
        expected = check_layer(x, ids, weights, experts, None)
        assert_same(launch.fused_experts(x, ids, weights, experts, deterministic=False), expected)
