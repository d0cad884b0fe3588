"""The decode kernels. The tests of faults and of streams run them too."""

import functools
import math

import pytest
import torch

import launch
from launch import Experts, Norm, Quantized, Router, allreduce, fused_experts, fused_moe, reference
from launch.ops.flow import dry_run
from launch.reference.formats import quantize_rows
from tests.gpu import support
from tests.gpu.formats import VARIANTS, error_of, quantized_experts, uneven_inputs
from tests.gpu.support import (
    DECODE,
    SMALL,
    assert_same,
    check_layer,
    make_experts,
    make_inputs,
    poison,
    run_poisoned,
)
from tests.gpu.test_streams import capture, check_waits_for

TOKENS = [1, 3, 5, 64]  # at top-2 or more: a lone token, teams, one warp's slots, and several warps'
LLAMA4 = Router(1, scoring="sigmoid", renormalize=False)


def check_quantized(x, ids, weights, experts):
    """Among few values of h, one that is near a tie can outweigh all else. So many calls make up the rows."""
    parts = [
        slice(start, start + size)
        for start, size in [*((i, 1) for i in range(30)), (30, 4), (34, 6), (40, 5), (45, 64)]
    ]
    actual = torch.cat([run_poisoned(x[p], ids[p], weights[p], experts, tactic=DECODE) for p in parts])
    assert support.DRY or error_of(actual, reference.fused_experts(x, ids, weights, experts)) <= 1e-2


@pytest.mark.parametrize(
    ("count", "top_k", "hidden", "inter"),
    [
        (1, 1, 136, 8),
        (5, 1, 2880, 360),
        (5, 5, 136, 88),
        (384, 8, 1096, 192),
        (1024, 32, 8, 8),
        (6, 2, 7168, 7176),  # several windows, of one or two rows
        (2, 2, 15360, 24),  # the longest row
        (2, 2, 15872, 24),  # a longer one, which takes the tiles
        (960, 8, 8, 8),  # the most masks
    ],
)
def test_odd_sizes(count, top_k, hidden, inter):
    with torch.device(support.roomy_device()):
        experts = make_experts(count, hidden, inter)
        for tokens in [1, 2, 6, 32 // top_k + 1, 256 // top_k]:
            check_layer(*make_inputs(tokens, experts, top_k), experts, DECODE)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float16, {"layout": "up_gate", "limit": 0.75, "bias": torch.float32, "weight_on_input": True}),
        (torch.bfloat16, {"layout": "interleaved", "activation": "swiglu_oai", "bias": torch.bfloat16}),
        (torch.bfloat16, {"gated": False, "activation": "relu2", "bias": torch.bfloat16}),
    ],
    ids=str,
)
def test_layouts_activations_biases_and_a_shared_term(dtype, options):
    experts = make_experts(5, 264, 200, dtype, **options)
    for tokens in TOKENS:
        x, ids, weights = make_inputs(tokens, experts, 3)
        check_layer(x, ids, weights * torch.rand(ids.shape), experts, DECODE, shared=torch.randn_like(x))


def test_weights_as_slices_and_outputs_in_place():
    big = make_experts(6, 160, 96)
    experts = Experts(big.w13[1:5, 8:184, 8:144], big.w2[2:, 3:139, 8:])
    for tokens in TOKENS:
        x, ids, weights = make_inputs(tokens, experts)
        expected = check_layer(x, ids, weights, experts, DECODE)
        assert_same(fused_experts(x, ids, weights, experts, out=x, tactic=DECODE), expected)


@pytest.mark.parametrize("top_k", [1, 3])
def test_other_ranks_experts_and_a_count_on_the_device(top_k):
    experts = make_experts(3, expert_map=torch.tensor([2, -1, 0, -1, -1, 1], dtype=torch.int32))
    for tokens in [1, 1, 1, *TOKENS]:
        x, ids, weights = make_inputs(tokens, experts, top_k, count=6)
        for live in [0, tokens // 2, tokens]:
            check_layer(x, ids, weights, experts, DECODE, num_tokens=torch.tensor(live, dtype=torch.int32))


@pytest.mark.parametrize("top_k", [1, 3])
def test_a_token_gets_the_same_bits_in_every_team(top_k):
    experts = make_experts(96, 4104, 88)
    x, ids, weights = make_inputs(6, experts, top_k)
    ids[1], ids[3, 0], ids[4] = -1, 96, ids[2]
    for part in [slice(4, 6), slice(0, 3), slice(2, 6), slice(1, 6), slice(0, 6)]:
        inputs = x[part], ids[part], weights[part]
        call = functools.partial(run_poisoned, *(t.roll(1, 0) for t in inputs), experts, tactic=DECODE)
        with dry_run() as specs:
            call()
        assert [spec.single_token for spec in specs] == [True, True]
        assert_same(call(), check_layer(*inputs, experts, DECODE).roll(1, 0))


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_format_with_outliers(variant):
    experts = quantized_experts(variant, 8, 1296, 592)
    x, ids, weights = uneven_inputs(109, experts)
    x[::3, 7], x[::7, 700] = 100 * x.std(), -100 * x.std()
    check_quantized(x, ids, weights, experts)


@pytest.mark.parametrize(
    ("variant", "options"),
    [
        ("fp8_block", {"hidden": 7168, "inter": 7184}),
        ("fp8_block", {"layout": "interleaved", "activation": "swiglu_oai", "bias": torch.bfloat16}),
        ("fp8_channel", {"gated": False, "activation": "relu2", "dtype": torch.float16}),
    ],
    ids=str,
)
def test_formats_with_other_options(variant, options):
    with torch.device(support.roomy_device()):
        experts = quantized_experts(variant, 3, **options)
        check_quantized(*uneven_inputs(109, experts, dtype=options.get("dtype", torch.bfloat16)), experts)


@pytest.mark.parametrize("variant", ["fp8_block", "int8_channel"])
def test_quantised_input_gives_the_same_bits_and_bad_rows_stay_alone(variant):
    experts = quantized_experts(variant)
    x, ids, weights = uneven_inputs(50, experts)
    for tokens in [1, 4, 50]:
        clean = fused_experts(x[:tokens], ids[:tokens], weights[:tokens], experts, tactic=DECODE)
        given = Quantized(*quantize_rows(x[:tokens], experts._weights().w13.input_format))
        assert_same(fused_experts(given, ids[:tokens], weights[:tokens], experts, tactic=DECODE), clean)
    x[0::5], x[1::5, 200], x[2::5] = 0, math.nan, 3e38
    actual, others = run_poisoned(x, ids, weights, experts, tactic=DECODE), torch.arange(50) % 5 > 2
    assert_same(actual[others], clean[others])
    assert_same(actual[0::5], torch.zeros_like(x[0::5]))


@pytest.mark.parametrize("tactic", [DECODE, SMALL], ids=str)
@pytest.mark.parametrize("grouped", [False, True])
def test_routing_inside_equals_routing_first(grouped, tactic):
    experts = make_experts(64, 136, 88)
    router = (
        Router(4, scoring="sigmoid", bias=torch.randn(64), groups=8, top_groups=3) if grouped else Router(4)
    )
    for tokens in TOKENS:
        x, logits = torch.randn(tokens, 136).bfloat16(), torch.randn(tokens, 64)
        (ids, weights), chosen = launch.route(logits, router), poison(tokens, 4, dtype=torch.int32)
        actual = fused_moe(x, logits, experts, router, out_ids=chosen, tactic=tactic)
        assert_same(chosen, ids)
        assert_same(actual, check_layer(x, ids, weights, experts, tactic))


def test_llama_4_from_fp8_input_and_bf16_logits():
    experts = quantized_experts("fp8_tensor static", 16, 5120, 1024, layout="up_gate", weight_on_input=True)
    for tokens in [1, 2, 16]:
        x = Quantized((4 * torch.randn(tokens, 5120)).to(torch.float8_e4m3fn))
        logits, ids = (torch.randn(tokens, 16) - 3).bfloat16(), poison(tokens, 1, dtype=torch.int32)
        actual = fused_moe(x, logits, experts, LLAMA4, out_ids=ids, tactic=DECODE)
        assert_same(ids, reference.route(logits, LLAMA4)[0])
        assert support.DRY or error_of(actual, reference.fused_moe(x, logits, experts, LLAMA4)) <= 1e-2


def test_a_norm_can_follow():
    experts = make_experts(8, 264, 88)
    for tokens in TOKENS:
        x, ids, weights = make_inputs(tokens, experts, count=9)
        call = functools.partial(fused_experts, x, ids, weights, experts, shared=x, tactic=DECODE)
        assert_same(call(norm=Norm()).out, allreduce(call(), None, Norm()).out)


@pytest.mark.parametrize("tokens", [1, 8])
def test_no_input_is_read_before_its_producer_has_finished(tokens):
    experts = quantized_experts("fp8_tensor static", expert_map=torch.tensor([3, 2, 1, 0], dtype=torch.int32))
    (x, ids, weights), logits, held = (
        uneven_inputs(tokens, experts),
        torch.randn(tokens, 4),
        experts._tensors.values(),
    )
    check_waits_for(lambda: fused_experts(x, ids, weights, experts, tactic=DECODE), [x, ids, weights, *held])
    check_waits_for(lambda: fused_moe(x, logits, experts, Router(2), tactic=DECODE), [x, logits, *held])


@pytest.mark.parametrize("tokens", [1, 2, 16])
@pytest.mark.parametrize("variant", [None, "fp8_block"])
def test_10000_replays_give_the_same_bits(variant, tokens):
    experts = quantized_experts(variant, 16, 2048, 768) if variant else make_experts(16, 2048, 768)
    x, logits = torch.randn(tokens, 2048).bfloat16(), torch.randn(2, tokens, 16)

    def two_layers():
        return functools.reduce(lambda y, z: fused_moe(y, z, experts, Router(4), tactic=DECODE), logits, x)

    expected, differences = two_layers(), torch.zeros((), dtype=torch.int64)
    graph, _ = capture(lambda: differences.add_((two_layers() != expected).sum()))
    for _ in range(10_000):
        graph.replay()
    assert int(differences) == 0


def test_it_ends_while_other_streams_hold_sms():
    experts = make_experts(8, 512, 256)
    inputs = [make_inputs(tokens, experts) for tokens in [1, 8, 1, 8]]
    expected = [check_layer(*batch, experts, DECODE) for batch in inputs]
    support.stop_if_dry()
    torch.cuda.synchronize()
    sleeper, streams, results = torch.cuda.Stream(), [torch.cuda.Stream() for _ in inputs], []
    with torch.cuda.stream(sleeper):
        torch.cuda._sleep(4 * 10**9)
    for _ in range(50):
        for batch, stream in zip(inputs, streams, strict=True):
            with torch.cuda.stream(stream):
                results.append(fused_experts(*batch, experts, tactic=DECODE))
    for stream in streams:
        stream.synchronize()
    assert not sleeper.query()
    assert_same(results, expected * 50)
    sleeper.synchronize()
