"""Every option and every tile, against float64."""

import itertools

import pytest
import torch

import launch
from launch import Experts, Tactic, Tile, fused_experts, reference, shard_experts
from launch.tuning.space import TILES
from tests.gpu.support import (
    CANDIDATES,
    FAMILIES,
    HALVES,
    SMALL,
    assert_accurate,
    assert_same,
    check_layer,
    make_experts,
    make_inputs,
    poison,
    run_poisoned,
)

ACTIVATIONS = [
    {"activation": "swiglu_step", "limit": 0.75},
    {"activation": "swiglu_step", "layout": "up_gate"},
    {"activation": "situ"},
    *(
        {"activation": name, "gated": gated}
        for name in ["silu", "gelu", "gelu_tanh", "relu2"]
        for gated in [True, False]
    ),
    {"limit": 0.75},
    {"limit": 0.75, "layout": "up_gate"},
    {"activation": "swiglu_oai", "layout": "interleaved"},
]
# Legal, so a user may ask for them, though never the fastest.
EXTREME_TILES = [
    Tile(tokens=256, channels=128, depth=64, schedule="cooperative"),
    Tile(tokens=256, channels=64, depth=128, schedule="pingpong"),
    Tile(tokens=16, channels=256, depth=128, schedule="cooperative"),
    Tile(tokens=128, channels=64, blocks_per_sm=2),
    Tile(tokens=160, channels=128),
    Tile(tokens=16, channels=64, depth=128, schedule="pingpong"),
    Tile(tokens=128, channels=256, schedule="tokenwise"),
]


def ids_with_loads(loads):
    ids = torch.repeat_interleave(torch.tensor(loads)).int()
    return ids[torch.randperm(len(ids))]


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("tile", [*CANDIDATES, *EXTREME_TILES], ids=str)
def test_every_tile_at_every_width(tile, dtype):
    """More tiles than blocks, a ragged K and N, and experts that fill each width and overflow it."""
    loads = [0, 1, *range(15, 290, 15), 16, 128, 256, 0, 1111]
    experts = make_experts(len(loads), 1096, 616, dtype)
    ids = ids_with_loads(loads).view(-1, 2)
    x = torch.randn(len(ids), 1096).to(dtype)
    check_layer(x, ids, torch.rand(ids.shape), experts, Tactic(gemm1=tile, gemm2=tile))


@pytest.mark.parametrize("tile", CANDIDATES, ids=str)
def test_every_tile_at_top_1(tile):
    experts = make_experts(5, 264, 72)
    ids = ids_with_loads([3, 0, 700, 129, 33, 40])[:, None]  # the last 40 go to no expert
    x = torch.randn(len(ids), 264).bfloat16()
    check_layer(x, ids, torch.rand(ids.shape), experts, Tactic(gemm1=tile, gemm2=tile))


@pytest.mark.parametrize("loads", [[0, 65, 0, 1], [0, 0, 0, 129]], ids=str)
def test_lopsided_experts_with_all_pairs_of_tiles(loads):
    experts, ids = make_experts(), ids_with_loads(loads)[:, None]
    x, weights = torch.randn(len(ids), 128).bfloat16(), torch.rand(ids.shape)
    expected = check_layer(x, ids, weights, experts)
    for first, second in itertools.product(TILES, TILES):
        assert_same(
            run_poisoned(x, ids, weights, experts, tactic=Tactic(gemm1=first, gemm2=second)), expected
        )


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("options", ACTIVATIONS, ids=str)
def test_activations(options, dtype):
    experts = make_experts(4, 136, 88, dtype, **options)
    x, ids, weights = make_inputs(70, experts)
    check_layer(4 * x, ids, weights, experts)  # large enough to reach gpt-oss's limit


@pytest.mark.parametrize("tactic", FAMILIES, ids=str)
@pytest.mark.parametrize("weight_on_input", [False, True])
@pytest.mark.parametrize("layout", ["gate_up", "up_gate", "interleaved", None])
def test_layouts_with_biases_and_either_weighting(layout, weight_on_input, tactic):
    options = {"layout": layout} if layout else {"gated": False}
    experts = make_experts(5, 264, 200, bias=torch.bfloat16, weight_on_input=weight_on_input, **options)
    for top_k in [1, 3]:
        x, ids, weights = make_inputs(150, experts, top_k)
        check_layer(x, ids, weights * torch.rand(ids.shape), experts, tactic)


@pytest.mark.parametrize("bias", [torch.float16, torch.float32])
def test_fp16_with_biases(bias):
    experts = make_experts(dtype=torch.float16, bias=bias)
    check_layer(*make_inputs(40, experts), experts)


@pytest.mark.parametrize("tactic", FAMILIES, ids=str)
@pytest.mark.parametrize(
    ("count", "top_k", "hidden", "inter"),
    [
        (1, 1, 136, 8),
        (5, 5, 136, 88),
        (5, 1, 2880, 360),
        (384, 8, 136, 192),
        (1024, 32, 8, 8),
        (32, 32, 64, 24),
    ],
)
def test_odd_sizes(count, top_k, hidden, inter, tactic):
    experts = make_experts(count, hidden, inter)
    for tokens in [3, 130]:
        check_layer(*make_inputs(tokens, experts, top_k), experts, tactic)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("top_k", [1, 2])
def test_shared_expert_and_outputs_in_place(top_k, dtype):
    experts = make_experts(dtype=dtype)
    x, ids, weights = make_inputs(300, experts, top_k)
    shared = torch.randn_like(x)
    plain, added = check_layer(x, ids, weights, experts), check_layer(x, ids, weights, experts, shared=shared)
    assert fused_experts(x, ids, weights, experts, shared=shared, out=shared, tactic=SMALL) is shared
    assert fused_experts(x, ids, weights, experts, out=x, tactic=SMALL) is x
    assert_same(shared, added)
    assert_same(x, plain)


@pytest.mark.parametrize("top_k", [1, 2])
def test_token_count_on_the_device(top_k):
    experts = make_experts()
    x, ids, weights = make_inputs(1500, experts, top_k)
    whole = check_layer(x, ids, weights, experts)
    for live in [0, 1, 777, 1500, 9999, -3]:
        padded, padding = x.clone(), slice(max(live, 0), None)
        padded[padding], expected = torch.nan, whole.clone()
        expected[padding] = 0
        count = torch.tensor([live], dtype=torch.int32)
        assert_same(run_poisoned(padded, ids, weights, experts, num_tokens=count, tactic=SMALL), expected)


@pytest.mark.parametrize("kind", ["expert_map", "expert_mask"])
def test_expert_parallel_ranks_sum_to_the_layer(kind):
    whole = make_experts(9)
    x, ids, weights = make_inputs(200, whole, 3)
    total = 0
    for rank in range(3):
        held = torch.arange(9) % 3 == rank
        placement = held if kind == "expert_mask" else torch.where(held, torch.arange(9) // 3, -1).int()
        total += check_layer(
            x, ids, weights, Experts(whole.w13[rank::3], whole.w2[rank::3], **{kind: placement})
        ).float()
    assert_accurate(total.bfloat16(), reference.fused_experts(x.double(), ids, weights, whole))


@pytest.mark.parametrize("layout", ["gate_up", "interleaved"])
def test_tensor_parallel_ranks_sum_to_the_layer(layout):
    whole = make_experts(4, 128, 352, bias=torch.bfloat16, layout=layout)
    inputs = make_inputs(90, whole, 3)
    total = sum(check_layer(*inputs, shard_experts(whole, rank, 4)).float() for rank in range(4))
    assert_accurate(total.bfloat16(), reference.fused_experts(inputs[0].double(), *inputs[1:], whole))


def test_weights_and_biases_as_slices_of_larger_tensors():
    big = make_experts(6, 160, 96, bias=torch.bfloat16)
    experts = Experts(
        big.w13[1:5, 8:184, 8:144], big.w2[2:, 3:139, 8:], b13=big.b13[:4, 1:177], b2=big.b2[2:, 5:141]
    )
    check_layer(*make_inputs(90, experts, 3), experts)


@pytest.mark.parametrize("weight_on_input", [False, True])
@pytest.mark.parametrize("top_k", [1, 3])
def test_the_steps_give_the_layer(top_k, weight_on_input):
    experts = make_experts(5, 264, 200, bias=torch.bfloat16, weight_on_input=weight_on_input)
    x, ids, weights = make_inputs(150, experts, top_k, count=6)
    order = launch.sort_by_expert(ids, weights, experts)
    h = launch.grouped_gemm1(x, order, experts, tactic=SMALL)
    assert_same(launch.grouped_gemm2(h, order, experts, tactic=SMALL), check_layer(x, ids, weights, experts))


@pytest.mark.parametrize("tactic", [*FAMILIES, None], ids=str)
def test_gemms_on_rows_that_arrive_sorted(tactic):
    experts = make_experts(4, 136, 88, bias=torch.bfloat16)
    offsets = torch.tensor([0, 70, 70, 71, 200], dtype=torch.int32)
    x, h, y = (
        torch.randn(210, 200).bfloat16()[:, 8:144],
        torch.zeros(210, 88).bfloat16(),
        poison(210, 136, dtype=torch.bfloat16),
    )
    launch.grouped_gemm1(x, offsets, experts, out=h, tactic=tactic)
    launch.grouped_gemm2(h, offsets, experts, out=y, tactic=tactic)
    assert_accurate(h, reference.grouped_gemm1(x.double(), offsets, experts))
    assert_accurate(y[:200], reference.grouped_gemm2(h.double(), offsets, experts)[:200])
    assert_same(y[200:].view(torch.uint8), poison(10, 272))

    transposed_h, transposed_y = torch.zeros(88, 210).bfloat16().T, poison(136, 210, dtype=y.dtype).T
    launch.grouped_gemm1(x, offsets, experts, out=transposed_h, tactic=tactic)
    launch.grouped_gemm2(transposed_h, offsets, experts, out=transposed_y, tactic=tactic)
    assert_same(transposed_h, h)
    assert_same(transposed_y.view(torch.int16), y.view(torch.int16))


@pytest.mark.parametrize("tactic", FAMILIES, ids=str)
def test_blocks_that_claim_their_tiles_give_the_bits_of_fixed_turns(tactic):
    """A layer's GEMMs claim, if there are several rounds of tiles. The separate steps never do."""
    experts = make_experts(64, 1032, 520)
    x, ids, weights = make_inputs(4000, experts, 4)
    order = launch.sort_by_expert(ids, weights, experts)
    h = launch.grouped_gemm1(x, order, experts, tactic=tactic)
    expected = launch.grouped_gemm2(h, order, experts, tactic=tactic)
    workspace = poison(launch.workspace_size(4000, experts, 4))
    for _ in range(2):
        out = poison(*x.shape, dtype=x.dtype)
        assert_same(
            fused_experts(x, ids, weights, experts, out=out, workspace=workspace, tactic=tactic), expected
        )


def test_the_default_tactic_at_sizes_between_buckets(profiles):
    experts = make_experts(16, 512, 256)
    for tokens in [1, 3, 50, 700, 5000]:
        check_layer(*make_inputs(tokens, experts, 4), experts, tactic=None)
