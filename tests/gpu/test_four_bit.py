"""4-bit experts, in both mainloops and the decode kernels, against their dequantised weights."""

import dataclasses
import itertools

import pytest
import torch

import launch
from launch import Experts, Norm, Router, Tactic, Tile, reference
from launch.formats.base import Stored
from launch.formats.four_bit import pack
from launch.reference.formats import matrix_of
from launch.tuning.space import FOUR_BIT_TILES, PORTABLE_FOUR_BIT_TILES
from tests.gpu import support, test_quantized
from tests.gpu.formats import FOUR_BIT, quantized_experts, uneven_inputs
from tests.gpu.ranks import Ranks
from tests.gpu.support import DECODE, HALVES, SMALL, assert_same, both, run_poisoned
from tests.gpu.test_layer import ids_with_loads

NARROW = both(tokens=32, channels=256, depth=32, schedule="cooperative")  # its slices are half as long
CROWDED = both(tokens=16, channels=128, schedule="cooperative", blocks_per_sm=2)
PORTABLE = Tactic(
    gemm1=Tile(tokens=16, channels=128, depth=32, mainloop="mma"),
    gemm2=Tile(tokens=16, channels=64, mainloop="mma"),
)
PATHS = [(150, SMALL), (150, NARROW), (150, PORTABLE), (1, DECODE), (40, DECODE)]  # with their tokens


def check(x, ids, weights, experts, tactic, **options):
    """With 16-bit activations, they are held to what 16-bit weights are."""
    if experts.input_quant != "fp8":
        return support.check_layer(x, ids, weights, experts, tactic, **options)
    actual = run_poisoned(x, ids, weights, experts, tactic=tactic, **options)
    expected = reference.fused_experts(x, ids, weights, experts, **options)
    test_quantized.assert_within(experts._options.format.tolerance(x.dtype, "fp8") / 2, actual, expected)
    return actual


def check_paths(experts, dtype=torch.bfloat16, top_k=3, paths=PATHS):
    for tokens, tactic in paths:
        x, ids, weights = uneven_inputs(tokens, experts, top_k, dtype)
        ids[1::9] = -1
        check(x, ids, weights, experts, tactic)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("variant", FOUR_BIT)
def test_every_format_on_every_path(variant, dtype):
    check_paths(quantized_experts(variant, 8, 1408, 640, dtype=dtype), dtype)


@pytest.mark.parametrize("variant", ["mxfp4", "mxfp4 fp8", "nvfp4", "int4 g32 zero_points"])
@pytest.mark.parametrize(("hidden", "inter"), [(32, 32), (2880, 736), (2048, 768), (8192, 96)])
def test_rows_of_scales_with_every_alignment(variant, hidden, inter):
    check_paths(quantized_experts(variant, 3, hidden, inter))


@pytest.mark.parametrize("variant", ["mxfp4", "mxfp4 fp8", "int4 g32"])
def test_teams_whose_warps_refill_their_slices_for_several_rounds(variant):
    check_paths(quantized_experts(variant, 64, 2880, 736), top_k=4, paths=[(1, DECODE), (2, DECODE)])


@pytest.mark.parametrize("variant", ["mxfp4", "nvfp4"])
def test_teams_with_biases_and_rows_of_more_items_than_warps(variant):
    options = {"layout": "interleaved", "activation": "swiglu_oai", "bias": torch.bfloat16}
    experts = quantized_experts(variant, 5, 7200, 1056, **options)
    check_paths(experts, top_k=2, paths=[(1, DECODE), (2, DECODE)])


def test_one_token_in_mxfp4_takes_tiny_and_huge_inputs():
    """Its scales are applied after the tensor cores, which must then keep products that are far from 1."""
    experts = quantized_experts("mxfp4", 4, 2048, 1024, gated=False, activation="relu2")
    x, ids, weights = uneven_inputs(1, experts)
    for size in [2.0**-24, 2.0**24]:
        check(size * x, ids, weights, experts, DECODE)


@pytest.mark.parametrize("variant", ["mxfp4", "mxfp4 fp8", "int4 g32 zero_points"])
def test_the_steps_have_the_layers_bits(variant):
    experts = quantized_experts(variant, 8, 1408, 640)
    inputs = uneven_inputs(300, experts)
    order = launch.sort_by_expert(*inputs[1:], experts)
    h = launch.grouped_gemm1(inputs[0], order, experts, tactic=NARROW)
    assert_same(launch.grouped_gemm2(h, order, experts, tactic=NARROW), check(*inputs, experts, SMALL))
    sorted_x = inputs[0][order.token_of_row.long().clamp(0, 299)]
    assert_same(launch.grouped_gemm1(sorted_x, order.offsets, experts, tactic=NARROW), h)


@pytest.mark.parametrize(
    ("tile", "variant"),
    [
        *zip(FOUR_BIT_TILES, itertools.cycle(["mxfp4", "nvfp4", "int4 g32 zero_points", "int4 g32"])),
        *((tile, "mxfp4 fp8") for tile in FOUR_BIT_TILES[::3]),
        *((dataclasses.replace(tile, mainloop="mma"), "mxfp4") for tile in PORTABLE_FOUR_BIT_TILES),
        (Tile(tokens=32, channels=64, depth=128), "mxfp4"),
        (Tile(tokens=48, channels=128, depth=32, schedule="pingpong"), "mxfp4"),
        (dataclasses.replace(CROWDED.gemm1, mainloop="mma"), "mxfp4"),
    ],
    ids=str,
)
def test_every_tile_at_every_width(tile, variant):
    loads = [0, 1, *range(15, 200, 15), 16, 128, 256, 0, 1110]
    experts, ids = quantized_experts(variant, len(loads), 1120, 608), ids_with_loads(loads).view(-1, 2)
    x = uneven_inputs(len(ids), experts)[0]
    check(x, ids, torch.rand(ids.shape), experts, Tactic(gemm1=tile, gemm2=tile))


@pytest.mark.parametrize("variant", ["mxfp4", "nvfp4", "int4 g32 zero_points"])
@pytest.mark.parametrize(
    "options",
    [
        {"layout": "interleaved", "activation": "swiglu_oai", "bias": torch.bfloat16},
        {"layout": "up_gate", "expert_map": [1, -1, 0, 2, 4]},
        {"gated": False, "activation": "relu2", "weight_on_input": True},
    ],
    ids=str,
)
def test_layouts_biases_and_maps(options, variant):
    if "expert_map" in options:
        options = options | {"expert_map": torch.tensor(options["expert_map"], dtype=torch.int32)}
    check_paths(quantized_experts(variant, 5, 352, 160, **options), paths=PATHS[1:])


@pytest.mark.parametrize("variant", ["mxfp4", "nvfp4", "int4 g32 zero_points", "int4 g-1"])
def test_tensors_that_are_slices_of_larger_ones(variant):
    whole, changes = quantized_experts(variant, 4, 352, 160), {}
    for name, tensor in whole._tensors.items():
        if tensor.dim() == 3:
            margin = 16 if name in ["w13", "w2"] else 1
            larger = support.poison(5, tensor.shape[1] + 8, tensor.shape[2] + 3 * margin, dtype=tensor.dtype)
            changes[name] = larger[1:, 3:-5, margin : -2 * margin].copy_(tensor)
    for tokens, tactic in PATHS:
        inputs = uneven_inputs(tokens, whole)
        actual = run_poisoned(*inputs, dataclasses.replace(whole, **changes), tactic=tactic)
        assert_same(actual, run_poisoned(*inputs, whole, tactic=tactic))


def every_code_and_scale(variant, dtype):
    """Returns experts of one 256 x 256 matrix, which has every code in every place of a run."""
    rows, columns = torch.arange(256)[:, None], torch.arange(256)
    quant, input_quant = variant.split()[0], "fp8" if "fp8" in variant else "auto"
    stored = Stored(pack((rows + columns + columns // 16) % 16)[None])
    if quant == "mxfp4":
        low, high = (111, 138) if input_quant == "fp8" or dtype == torch.float16 else (66, 190)
        stored = stored._replace(scales=((8 * rows + columns[:8]) % (high - low) + low).byte()[None])
    elif quant == "nvfp4":
        scales = ((16 * rows + columns[:16]) % 127).byte()[None]
        stored = stored._replace(scales=scales, global_scales=torch.tensor([0.5]))
    elif "zero_points" not in variant:
        octaves = 8 if dtype == torch.float16 else 55
        powers = 2.0 ** torch.randint(-octaves, octaves, (1, 256, 8))
        stored = stored._replace(scales=((1 + torch.rand(1, 256, 8)) * powers * (-1) ** rows).to(dtype))
    else:
        zero_points = torch.randint(-(2**31), 2**31, (1, 32, 8)).int()
        stored = stored._replace(scales=(torch.rand(1, 256, 8) - 0.5).to(dtype), zero_points=zero_points)
    tensors = stored.by_name("w13") | stored.by_name("w2")
    return Experts(**tensors, quant=quant, gated=False, input_quant=input_quant)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("variant", ["mxfp4", "mxfp4 fp8", "nvfp4", "int4", "int4 zero_points"])
def test_every_code_is_decoded_exactly_in_every_place(variant, dtype):
    experts, offsets = every_code_and_scale(variant, dtype), torch.tensor([0, 256], dtype=torch.int32)
    for tactic in [NARROW, PORTABLE]:
        columns = launch.grouped_gemm2(torch.eye(256, dtype=dtype), offsets, experts, tactic=tactic)
        assert_same(columns, matrix_of(experts, "w2", 0, torch.float32).T.to(dtype))


@pytest.mark.parametrize("variant", ["mxfp4", "mxfp4 fp8", "int4 g128 zero_points"])
def test_the_default_tactic_with_routing_a_shared_term_a_norm_and_atomic_sums(profiles, variant):
    experts, router = quantized_experts(variant, 16, 512, 256), Router(2)
    for tokens in [1, 3, 50, 5000]:
        x, logits = uneven_inputs(tokens, experts)[0], torch.randn(tokens, 16)
        ids, weights = launch.route(logits, router)
        plain, total = (check(x, ids, weights, experts, None, shared=shared) for shared in (None, x))
        assert_same(launch.fused_moe(x, logits, experts, router, deterministic=False), plain)
        normed = launch.fused_moe(x, logits, experts, router, shared=x, norm=Norm())
        assert_same(normed.out, launch.allreduce(total, None, Norm()).out)


def test_unequal_shards_sum_to_the_whole():
    with torch.device(support.roomy_device()):
        whole = quantized_experts("mxfp4", 4, 352, 2880, layout="interleaved", bias=torch.bfloat16)
        inputs = uneven_inputs(20, whole)
    shards, ranks = [launch.shard_experts(whole, rank, 4) for rank in range(4)], Ranks(4, 20, 352)
    for shard in shards:  # loading a kernel would wait for the ranks that are waiting
        launch.MoeLayer(shard).warm_up(20, *inputs, comm=ranks.comms[0], tactic=SMALL)
    results = ranks.run(
        lambda rank, comm: launch.fused_experts(*inputs, shards[rank], comm=comm, tactic=SMALL)
    )
    support.assert_accurate(results[0], reference.fused_experts(inputs[0].double(), *inputs[1:], whole))
