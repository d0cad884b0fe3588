"""No stage is refilled while it is still being read, however slow another stream makes the reads."""

import functools

import pytest
import torch

import launch
from launch import Norm, Router
from tests.gpu import support
from tests.gpu.formats import quantized_experts, uneven_inputs
from tests.gpu.neighbour import wrong_beside_noise
from tests.gpu.support import DECODE, both, make_experts
from tests.gpu.test_four_bit import CROWDED

TILES = [
    {"tokens": 16, "channels": 64, "depth": 128},
    {"tokens": 16, "channels": 128, "schedule": "pingpong"},
    {"tokens": 48, "channels": 128, "blocks_per_sm": 2},
    {"tokens": 48, "channels": 256, "schedule": "cooperative"},
    {"tokens": 128, "channels": 256, "schedule": "tokenwise"},
]
FORMATS = pytest.mark.parametrize("variant", [None, "fp8_block", "int8_channel"])


def experts_in(variant):
    return quantized_experts(variant, 16, 2048, 512) if variant else make_experts(16, 2048, 512)


@FORMATS
@pytest.mark.parametrize("tile", TILES, ids=lambda tile: str(launch.Tile(**tile)))
@pytest.mark.parametrize("mainloop", ["wgmma", "mma"])
def test_the_grouped_gemms(mainloop, tile, variant):
    if mainloop == "wgmma" and not support.DRY and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    experts, tactic = experts_in(variant), both(**tile, mainloop=mainloop)
    x, ids, weights = uneven_inputs(138, experts)
    order = launch.sort_by_expert(ids, weights, experts)
    first = functools.partial(launch.grouped_gemm1, x, order, experts, tactic=tactic)
    second = functools.partial(launch.grouped_gemm2, first(), order.offsets, experts, tactic=tactic)
    assert (wrong_beside_noise(second, 2000), wrong_beside_noise(first, 1000)) == (0, 0)


@FORMATS
@pytest.mark.parametrize("tokens", [1, 2, 16])
def test_the_decode_kernels_and_the_norm(variant, tokens):
    experts, x, logits = experts_in(variant), torch.randn(tokens, 2048).bfloat16(), torch.randn(tokens, 16)
    layer = functools.partial(launch.fused_moe, x, logits, experts, Router(4), tactic=DECODE)
    layer(norm=Norm(pre_norm=True))
    assert wrong_beside_noise(layer, 2000) == 0
    assert wrong_beside_noise(lambda: layer(norm=Norm(pre_norm=True)).out, 1000) == 0


@pytest.mark.parametrize("variant", ["fp8_block weight_only", "mxfp4", "mxfp4 fp8", "int4 g32 zero_points"])
@pytest.mark.parametrize(
    ("tokens", "tactic"),
    [
        (1, DECODE),
        (16, DECODE),
        *((138, both(**tile)) for tile in TILES[:2]),
        (138, both(**TILES[0], mainloop="mma")),
    ],
    ids=str,
)
def test_weights_that_are_converted_in_registers(tokens, tactic, variant):
    experts = experts_in(variant)
    layer = functools.partial(launch.fused_experts, *uneven_inputs(tokens, experts), experts, tactic=tactic)
    assert wrong_beside_noise(layer, 2000) == 0


@pytest.mark.parametrize("variant", ["mxfp4", "int4 g32"])
def test_two_cooperative_blocks_on_an_sm(variant):
    test_weights_that_are_converted_in_registers(138, CROWDED, variant)
