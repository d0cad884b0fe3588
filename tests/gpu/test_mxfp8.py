"""MXFP8 weights, with 16-bit activations."""

import dataclasses

import pytest
import torch

import launch
from launch import Experts, Tactic
from launch.reference.formats import matrix_of
from launch.tuning.space import WEIGHT_ONLY_TILES
from tests.gpu.formats import quantized_experts, uneven_inputs
from tests.gpu.support import DECODE, HALVES, SMALL, assert_same, both, check_layer
from tests.gpu.test_layer import ids_with_loads
from tests.gpu.test_weight_only import PORTABLE_TILES, WIDE

PORTABLE = both(tokens=16, channels=64, mainloop="mma")


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize(("hidden", "inter"), [(32, 32), (2880, 736), (1280, 512)])
def test_every_path_with_rows_of_scales_at_every_alignment(hidden, inter, dtype):
    experts = quantized_experts("mxfp8", 5, hidden, inter, dtype=dtype)
    for tokens, tactic in [
        (150, SMALL),
        (150, WIDE),
        (150, PORTABLE),
        (1, DECODE),
        (2, DECODE),
        (40, DECODE),
    ]:
        x, ids, weights = uneven_inputs(tokens, experts, 3, dtype)
        ids[1::9] = -1
        check_layer(x, ids, weights, experts, tactic)


@pytest.mark.parametrize("tile", [*WEIGHT_ONLY_TILES, *PORTABLE_TILES], ids=str)
def test_every_tile_at_every_width(tile):
    loads = [0, 1, *range(15, 200, 15), 16, 128, 256, 0, 1110]
    experts = quantized_experts("mxfp8", len(loads), 1120, 608, layout="interleaved", activation="swiglu_oai")
    ids = ids_with_loads(loads).view(-1, 2)
    x = uneven_inputs(len(ids), experts)[0]
    check_layer(x, ids, torch.rand(ids.shape), experts, Tactic(gemm1=tile, gemm2=tile))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_code_is_converted_exactly_in_every_place(dtype):
    rows, columns = torch.arange(256)[:, None], torch.arange(256)
    codes = ((rows + columns) % 256).to(torch.uint8)
    codes = codes.where(codes & 0x7F != 0x7F, 0).view(torch.float8_e4m3fn)[None]  # without the NaNs
    low, high = (112, 134) if dtype == torch.float16 else (70, 190)
    scales = ((8 * rows + columns[:8]) % (high - low) + low).byte()[None]
    experts = Experts(codes, codes, quant="mxfp8", w13_scale=scales, w2_scale=scales, gated=False)
    typed = dataclasses.replace(experts, w2_scale=scales.view(torch.float8_e8m0fnu))
    offsets = torch.tensor([0, 256], dtype=torch.int32)
    for tactic in [SMALL, PORTABLE]:
        actual = launch.grouped_gemm2(torch.eye(256, dtype=dtype), offsets, typed, tactic=tactic)
        assert_same(actual, matrix_of(experts, "w2", 0, torch.float32).T.to(dtype))
