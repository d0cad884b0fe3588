"""Every 8-bit format, against a reference that quantises at the same points."""

import dataclasses
import itertools
import math

import pytest
import torch

import launch
from launch import Experts, Norm, Quantized, Router, allreduce, fused_experts, fused_moe, reference
from launch.reference.formats import quantize_rows
from launch.tuning.space import FP8_TILES
from tests.gpu import support
from tests.gpu.formats import VARIANTS, error_of, quantized_experts, uneven_inputs
from tests.gpu.support import (
    CANDIDATES,
    DECODE,
    FAMILIES,
    HALVES,
    SMALL,
    TOKENWISE,
    assert_same,
    both,
    run_poisoned,
)
from tests.gpu.test_layer import ids_with_loads
from tests.gpu.test_streams import check_waits_for

WIDE = both(tokens=48, channels=256, schedule="cooperative")  # it quantises h in its epilogue
# A GEMM alone differs from float64 by its output's rounding and the tensor cores' 14-bit sums.
STEP_TOLERANCE = {torch.bfloat16: 4e-3, torch.float16: 2e-3}
LAYER_TOLERANCE = 1e-2  # in a layer, values of h that are near a tie may also take the next code


def assert_within(tolerance, actual, expected):
    assert actual.shape == expected.shape
    assert support.DRY or error_of(actual, expected) <= tolerance


def check_steps(x, ids, weights, experts, tactic=SMALL):
    """Each GEMM is right for its own input, and the layer has the bits of the steps."""
    order = launch.sort_by_expert(ids, weights, experts)
    h = launch.grouped_gemm1(x, order, experts, tactic=tactic)
    y = launch.grouped_gemm2(h, order, experts, tactic=tactic)
    actual = run_poisoned(x, ids, weights, experts, tactic=tactic)
    if not support.DRY:
        served, tolerance = int(order.offsets[-1]), STEP_TOLERANCE[x.dtype]
        assert_within(tolerance, h[:served], reference.grouped_gemm1(x.double(), order, experts)[:served])
        assert_within(tolerance, y, reference.grouped_gemm2(h.double(), order, experts))
        assert_same(actual, y)
    return actual


def check_layer(x, ids, weights, experts, tactic=SMALL):
    actual = check_steps(x, ids, weights, experts, tactic)
    assert_within(LAYER_TOLERANCE, actual, reference.fused_experts(x, ids, weights, experts))
    return actual


@pytest.mark.parametrize("outliers", [False, True])
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_format(variant, dtype, outliers):
    experts = quantized_experts(variant, 8, 1296, 592, dtype=dtype)
    x, ids, weights = uneven_inputs(1500, experts, dtype=dtype)
    if outliers:
        x[::3, 7], x[::7, 700] = 100 * x.std(), -100 * x.std()
    results = [check_layer(x, ids, weights, experts, tactic) for tactic in FAMILIES]
    assert_same(results[1:], results[:-1])


@pytest.mark.parametrize(
    ("tile", "variant"),
    [
        *itertools.product(FP8_TILES, ["fp8_block", "fp8_tensor static"]),
        *itertools.product(CANDIDATES, ["int8_channel"]),
        *itertools.product(
            [*FP8_TILES, launch.Tile(tokens=16, channels=128, mainloop="mma")], ["int8_block"]
        ),
    ],
    ids=str,
)
def test_every_tile_at_every_width(tile, variant):
    loads = [0, 1, *range(15, 200, 15), 16, 128, 256, 0, 1110]
    experts, ids = quantized_experts(variant, len(loads), 1104, 624), ids_with_loads(loads).view(-1, 2)
    x = uneven_inputs(len(ids), experts)[0]
    check_layer(x, ids, torch.rand(ids.shape), experts, launch.Tactic(gemm1=tile, gemm2=tile))


@pytest.mark.parametrize("variant", ["fp8_block ue8m0", "fp8_tensor static", "int8_channel smooth"])
@pytest.mark.parametrize(
    "options",
    [
        {"layout": "up_gate", "weight_on_input": True},
        {"layout": "interleaved", "activation": "swiglu_oai"},
        {"gated": False, "activation": "relu2"},
    ],
    ids=str,
)
def test_layouts_with_biases_and_skipped_tokens(options, variant):
    experts = quantized_experts(variant, 5, bias=torch.bfloat16, **options)
    joint = both(tokens=32, channels=128, schedule="cooperative")
    for top_k, tactic in [(1, SMALL), (3, WIDE), (3, joint), (1, TOKENWISE)]:
        x, ids, weights = uneven_inputs(150, experts, top_k)
        ids[::9] = -1
        check_steps(x, ids, weights * torch.rand(ids.shape), experts, tactic)


@pytest.mark.parametrize(
    ("variant", "top_k"), [("fp8_block", 2), ("fp8_tensor static", 1), ("int8_channel", 2)]
)
def test_wide_experts_take_their_input_sorted_and_give_the_same_bits(variant, top_k):
    experts = quantized_experts(variant, 5, 1296, 4096, weight_on_input=True)
    x, ids, weights = uneven_inputs(333, experts, top_k)
    ids[::9, 0] = -1
    check_steps(x, ids, weights, experts, TOKENWISE)  # the steps gather


@pytest.mark.parametrize("variant", ["fp8_block", "fp8_channel"])
@pytest.mark.parametrize(("hidden", "inter"), [(16, 16), (144, 96), (2880, 192), (7168, 1040)])
def test_odd_sizes_and_few_tokens(hidden, inter, variant):
    experts = quantized_experts(variant, 3, hidden, inter)
    for tokens, tactic in [(1, SMALL), (3, WIDE), (130, FAMILIES[2]), (90, TOKENWISE)]:
        check_steps(*uneven_inputs(tokens, experts), experts, tactic)
    assert run_poisoned(*(t[:0] for t in uneven_inputs(1, experts)), experts).shape == (0, hidden)


@pytest.mark.parametrize("variant", ["fp8_block", "fp8_tensor", "int8_channel"])
def test_a_long_k_of_positive_terms_loses_nothing(variant):
    """Left in the tensor cores, such sums would fall further behind with every term."""

    def error_at(depth):
        plain = Experts(4 * torch.rand(1, 128, depth).half() / depth, torch.rand(1, depth, 64).half())
        experts, x = launch.quantize_experts(plain, variant), torch.rand(40, depth).half()
        offsets = torch.tensor([0, 40], dtype=torch.int32)
        h = launch.grouped_gemm1(x, offsets, experts, tactic=SMALL)
        return error_of(h, reference.grouped_gemm1(x.double(), offsets, experts))

    short, long = error_at(128), error_at(16384)
    assert support.DRY or long <= min(1.25 * short, LAYER_TOLERANCE)


@pytest.mark.parametrize("inter", [192, 176])
def test_scales_as_views_bytes_and_for_the_whole_of_w13(inter):
    experts = quantized_experts("fp8_block ue8m0", 4, 400, inter)
    w13_scale, w2_scale = experts.w13_scale.view(torch.uint8)[:, 1:], experts.w2_scale.view(torch.uint8)
    experts = dataclasses.replace(experts, w13_scale=w13_scale, w2_scale=w2_scale.mT.contiguous().mT)
    for tactic in FAMILIES:
        check_steps(*uneven_inputs(70, experts), experts, tactic)


PATHS = [(1, DECODE), (20, DECODE), (70, SMALL), (300, TOKENWISE)]  # with their tokens


@pytest.mark.parametrize(
    ("variant", "dtype"),
    [
        ("fp8_block", torch.bfloat16),
        ("fp8_block", torch.float16),
        ("fp8_tensor", torch.bfloat16),
        ("fp8_channel", torch.bfloat16),
        ("int8_channel", torch.float16),
    ],
    ids=str,
)
def test_scales_in_16_bits_give_the_bits_of_their_values_in_fp32(variant, dtype):
    experts = quantized_experts(variant)
    narrow = dataclasses.replace(
        experts, w13_scale=experts.w13_scale.to(dtype), w2_scale=experts.w2_scale.to(dtype)
    )
    wide = dataclasses.replace(experts, w13_scale=narrow.w13_scale.float(), w2_scale=narrow.w2_scale.float())
    for tokens, tactic in PATHS:
        inputs = uneven_inputs(tokens, experts)
        assert_same(run_poisoned(*inputs, narrow, tactic=tactic), run_poisoned(*inputs, wide, tactic=tactic))


def test_the_largest_of_the_experts_static_scales_serves_them_all():
    one = quantized_experts("fp8_tensor static", 40)
    x_scales, h_scales = torch.rand(40) * one.x_scale, torch.rand(40) * one.h_scale
    x_scales[37], h_scales[2] = one.x_scale[0], one.h_scale
    each = dataclasses.replace(one, x_scale=x_scales, h_scale=h_scales)
    for tokens, tactic in PATHS:
        inputs = uneven_inputs(tokens, one)
        assert_same(run_poisoned(*inputs, each, tactic=tactic), run_poisoned(*inputs, one, tactic=tactic))
    check_layer(*inputs, each)
    check_waits_for(lambda: launch.fused_experts(*inputs, each, tactic=SMALL), [x_scales, h_scales])


@pytest.mark.parametrize("tactic", [SMALL, WIDE, TOKENWISE], ids=str)
@pytest.mark.parametrize("variant", VARIANTS)
def test_zero_nan_and_huge_rows_affect_only_themselves(variant, tactic):
    experts = quantized_experts(variant)
    x, ids, weights = uneven_inputs(100, experts)
    clean = run_poisoned(x, ids, weights, experts, tactic=tactic)
    x[0::10], x[1::10, 200], x[2::10, 3], x[3::10], x[4::10] = 0, math.nan, math.inf, 3e38, 1e-38
    actual = run_poisoned(x, ids, weights, experts, tactic=tactic)
    others = torch.arange(100) % 10 > 4
    assert_same(actual[others], clean[others])
    assert_same(actual[0::10], torch.zeros_like(x[0::10]))
    assert support.DRY or (actual[1::10].isnan().all() and actual[4::10].isfinite().all())


@pytest.mark.parametrize("variant", ["fp8_block", "fp8_tensor static", "fp8_channel", "int8_channel"])
@pytest.mark.parametrize("tokens", [5, 700])
def test_input_that_is_quantised_already_gives_the_same_bits(variant, tokens):
    experts, router = quantized_experts(variant), Router(2)
    x, logits = uneven_inputs(tokens, experts)[0], torch.randn(tokens, 4)
    if variant == "int8_channel":
        given = Quantized(*quantize_rows(x, experts._weights().w13.input_format))
    else:
        quant = {"fp8_block": "fp8_block", "fp8_channel": "fp8_token"}.get(variant, "fp8_static")
        x, _, *codes = allreduce(x, None, Norm(quant=quant, quant_scale=experts.x_scale))
        given = Quantized(*codes)
    expected = fused_moe(x, logits, experts, router, shared=x, tactic=WIDE)
    assert_same(fused_moe(given, logits, experts, router, shared=x, tactic=WIDE), expected)
    fused = fused_moe(given, logits, experts, router, shared=x, tactic=WIDE, norm=Norm())
    assert_same(fused.out, allreduce(expected, None, Norm()).out)


@pytest.mark.parametrize("variant", ["fp8_block", "int8_channel smooth"])
def test_shards_of_192_columns(variant):
    whole = quantized_experts(variant, 4, 256, 768)
    inputs = uneven_inputs(300, whole)
    shards = [launch.shard_experts(whole, rank, 4) for rank in range(4)]
    assert {shard.w2.shape[2] for shard in shards} == {192}
    total = sum(check_steps(*inputs, shard, WIDE).float() for shard in shards)
    assert_within(4e-2, total, reference.fused_experts(*inputs, whole))  # each rank has its own scales of h


@pytest.mark.parametrize("tactic", [SMALL, WIDE], ids=str)
@pytest.mark.parametrize("variant", ["fp8_block", "fp8_tensor static", "int8_channel smooth"])
def test_no_scale_is_read_before_its_producer_has_finished(variant, tactic):
    experts = quantized_experts(variant)
    x, ids, weights = uneven_inputs(40, experts)
    check_waits_for(
        lambda: fused_experts(x, ids, weights, experts, tactic=tactic), [x, *experts._tensors.values()]
    )


@pytest.mark.parametrize("variant", ["fp8_block", "int8_channel"])
def test_the_default_tactic(profiles, variant):
    experts = quantized_experts(variant, 16, 512, 256)
    for tokens in [1, 50, 5000]:
        inputs, tactic = uneven_inputs(tokens, experts, 4), launch.explain(tokens, experts, 4).tactic
        check_steps(*inputs, experts, dataclasses.replace(tactic, decode=False))  # the steps never decode
        assert_same(run_poisoned(*inputs, experts), run_poisoned(*inputs, experts, tactic=tactic))
