"""Inputs on which MoE libraries have gone wrong."""

import dataclasses
import math

import pytest
import torch
from cuda.bindings import driver as cu

from launch import Experts, Router, fused_experts, fused_moe, reference
from launch.runtime.driver import checked
from tests.gpu.support import (
    DECODE,
    FAMILIES,
    SMALL,
    assert_accurate,
    assert_near,
    assert_same,
    both,
    check_layer,
    make_experts,
    make_inputs,
    poison,
    roomy_device,
    run_poisoned,
    stop_if_dry,
    toy_experts,
)


@pytest.fixture(params=[SMALL, DECODE], ids=["tiled", "decode"])
def tactic(request):
    return request.param


def run_toy(tactic, ids, weights, experts, tokens=1):
    ids, weights = (
        torch.tensor(ids, dtype=torch.int32).repeat(tokens, 1),
        torch.tensor(weights).repeat(tokens, 1),
    )
    return run_poisoned(torch.ones(len(ids), 128).bfloat16(), ids, weights, experts, tactic=tactic)


@pytest.mark.parametrize("tokens", [1, 16, 17, 128, 129, 1024, 1025])
def test_a_repeated_id_counts_twice(tactic, tokens):
    assert_near(run_toy(tactic, [[1, 1]], [[0.25, 0.75]], toy_experts(), tokens), 1.4621, rtol=8e-3)


def test_ids_out_of_range_are_skipped_whatever_their_weight(tactic):
    nan = math.nan
    actual = run_toy(tactic, [[0, -1], [-1, -1], [4, 2]], [[0.5, nan], [nan, nan], [nan, 0.5]], toy_experts())
    assert_near(actual, [[0.3655], [0.0], [1.0966]], rtol=8e-3)
    assert_near(
        run_toy(tactic, [[-1], [0], [4]], [[nan], [0.5], [nan]], toy_experts()),
        [[0.0], [0.3655], [0.0]],
        rtol=8e-3,
    )


@pytest.mark.parametrize("ids", [[2, 3], [3]])
def test_tokens_of_other_ranks_give_zero(tactic, ids):
    experts = toy_experts(count=2, expert_map=torch.tensor([0, 1, -1, -1], dtype=torch.int32))
    assert_near(run_toy(tactic, [ids], [[0.5] * len(ids)], experts, tokens=70), 0.0, rtol=0)


@pytest.mark.parametrize(("ids", "expected"), [([0, -1], 0.3655), ([4, -1], 0.0), ([-1], 0.0), ([4], 0.0)])
def test_a_lone_tokens_ids_out_of_range_are_skipped(tactic, ids, expected):
    weights = [0.5 if expert == 0 else math.nan for expert in ids]
    assert_near(run_toy(tactic, [ids], [weights], toy_experts()), expected, rtol=8e-3)


def test_gate_and_up_are_not_swapped(tactic):
    experts = toy_experts(up=2.0)
    assert_near(run_toy(tactic, [[0]], [[1.0]], experts), 1.4621, rtol=8e-3)
    assert_near(
        run_toy(tactic, [[0]], [[1.0]], dataclasses.replace(experts, layout="up_gate")), 1.7616, rtol=8e-3
    )


@pytest.mark.parametrize(("weight_on_input", "expected"), [(True, 0.1556), (False, 0.3655)])
def test_the_weight_goes_on_the_side_asked_for(tactic, weight_on_input, expected):
    x, logits = torch.ones(1, 128).bfloat16(), torch.tensor([[0.0, -1, -1, -1]])
    router = Router(1, scoring="sigmoid", renormalize=False)
    assert_near(
        fused_moe(x, logits, toy_experts(weight_on_input=weight_on_input), router, tactic=tactic),
        expected,
        8e-3,
    )


def test_no_tokens_then_some(tactic):
    experts = make_experts()
    assert fused_experts(*make_inputs(0, experts), experts, tactic=tactic).shape == (0, 128)
    assert fused_moe(
        torch.empty(0, 128).bfloat16(), torch.empty(0, 4), experts, Router(2), tactic=tactic
    ).shape == (0, 128)
    check_layer(*make_inputs(5, experts), experts, tactic)


@pytest.mark.parametrize("tactic", [*FAMILIES, DECODE], ids=str)
def test_nan_padding_stays_in_its_rows(tactic):
    experts = make_experts(4, 136, 88)
    x, logits = torch.randn(90, 136).bfloat16(), torch.randn(90, 4)
    clean = fused_moe(x, logits, experts, Router(2), tactic=tactic)
    x[::2], logits[::6], logits[2::6], logits[4::6] = math.nan, math.nan, -math.inf, math.inf
    assert_same(fused_moe(x, logits, experts, Router(2), tactic=tactic)[1::2], clean[1::2])


def test_padding_with_any_logits_gives_zeros(tactic):
    logits = torch.tensor([math.nan, -math.inf, math.inf])[:, None].repeat(1, 4)
    assert_near(
        fused_moe(torch.zeros(3, 128).bfloat16(), logits, make_experts(), Router(2), tactic=tactic), 0, 0
    )


def test_a_server_may_zero_its_pool_and_restore_only_the_tensors_that_it_gave(tactic):
    whole, mask = make_experts(), torch.tensor([0, 1, 0, 1, 1, 0, 1], dtype=torch.bool)
    inputs = make_inputs(40, whole, count=7)
    expert_map = torch.tensor([-1, 0, -1, 1, 2, -1, 3], dtype=torch.int32)
    expected = check_layer(*inputs, Experts(whole.w13, whole.w2, expert_map=expert_map), tactic)
    stop_if_dry()
    originals, pool = [whole.w13, whole.w2, mask], torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        given = [tensor.clone() for tensor in originals]
        experts = Experts(*given[:2], expert_mask=given[2])
    torch.cuda.synchronize()
    for segment in pool.snapshot():
        checked(cu.cuMemsetD8(segment["address"], 0, segment["total_size"]))
    torch.cuda.synchronize()
    assert not given[0].any()
    for tensor, original in zip(given, originals, strict=True):
        tensor.copy_(original)
    assert_same(fused_experts(*inputs, experts, tactic=tactic), expected)


def test_nan_in_an_unchosen_expert_reaches_nothing(tactic):
    experts = make_experts(4, 136, 88)
    x, ids, weights = make_inputs(90, experts, count=2)
    clean = check_layer(x, 2 * ids, weights, experts, tactic)
    experts.w13[1::2], experts.w2[1::2] = math.nan, math.nan
    assert_same(run_poisoned(x, 2 * ids, weights, experts, tactic=tactic), clean)


def test_side_dtypes_change_nothing(tactic):
    experts = make_experts()
    x, ids, _ = make_inputs(40, experts)
    logits, weights = (
        torch.randint(-32, 32, (40, 4)) / 8,
        torch.randint(1, 32, (40, 2)) / 32,
    )  # exact in all types
    routed, given = (
        fused_moe(x, logits, experts, Router(2), tactic=tactic),
        check_layer(x, ids, weights, experts, tactic),
    )
    for dtype in [torch.bfloat16, torch.float16]:
        assert_same(fused_moe(x, logits.to(dtype), experts, Router(2), tactic=tactic), routed)
        assert_same(fused_experts(x, ids.long(), weights.to(dtype), experts, tactic=tactic), given)


VIEWS = {
    "column slice": lambda buffer: buffer[:40, 8:136],
    "misaligned": lambda buffer: buffer[:40, 3:131],
    "odd pitch": lambda buffer: buffer.flatten().as_strided((40, 128), (131, 1)),
    "transposed": lambda buffer: buffer[:128, :40].T,
    "every other column": lambda buffer: buffer[:40, ::2],
}


@pytest.mark.parametrize("top_k", [1, 2])
@pytest.mark.parametrize("view", VIEWS)
def test_views_give_the_same_result_and_their_gaps_are_untouched(tactic, view, top_k):
    experts, router, cut = make_experts(), Router(top_k), VIEWS[view]
    x, logits = cut(torch.randn(128, 256).bfloat16()), torch.randn(40, 9)[:, 3:7]
    for shared in [None, cut(torch.randn(128, 256).bfloat16())]:
        actual, expected = poison(128, 256, dtype=x.dtype), poison(128, 256, dtype=x.dtype)
        packed = None if shared is None else shared.contiguous()
        cut(expected).copy_(
            fused_moe(x.contiguous(), logits.contiguous(), experts, router, shared=packed, tactic=tactic)
        )
        fused_moe(x, logits, experts, router, shared=shared, out=cut(actual), tactic=tactic)
        assert_same(actual.view(torch.int16), expected.view(torch.int16))


def test_expanded_input(tactic):
    experts = make_experts()
    x, ids, weights = make_inputs(40, experts)
    check_layer(x[:1].expand(40, -1), ids, weights[:1].expand(40, -1), experts, tactic)


@pytest.mark.parametrize("tokens", [3, 5])  # to decode: in teams, and as a group
def test_weights_past_32_bit_offsets(tactic, tokens):
    device, small = roomy_device(), make_experts(1, 4096, 2304)
    w13 = torch.empty(256, 4608, 4096, dtype=torch.bfloat16, device=device)
    w2 = torch.empty(256, 4096, 2304, dtype=torch.bfloat16, device=device)
    w13[0], w2[0], w13[-1], w2[-1] = 2 * (small.w13[0], small.w2[0])
    assert w2.numel() > 2**31
    x, ids, weights = make_inputs(tokens, small, 1)

    def run(ids):
        return fused_experts(*(t.to(device) for t in (x, ids, weights)), Experts(w13, w2), tactic=tactic)

    expected = run(ids)
    assert_accurate(expected, reference.fused_experts(x.double(), ids, weights, small))
    w13[0], w2[0] = 0, 0  # so that only the last expert gives these bits
    assert_same(run(ids + 255), expected)


@pytest.mark.parametrize(
    ("tokens", "top_k", "hidden", "inter"),
    [(70_000, 8, 4096, 64), (540_000, 1, 4096, 64), (70_000, 8, 64, 4096)],
)
def test_activations_past_32_bit_offsets(tokens, top_k, hidden, inter):
    device, tactic, router = (
        roomy_device(),
        both(tokens=48, channels=256, schedule="cooperative"),
        Router(top_k),
    )
    small = make_experts(8, hidden, inter)
    experts = Experts(small.w13.to(device), small.w2.to(device))
    x, logits = (
        torch.randn(tokens, hidden, dtype=torch.bfloat16, device=device),
        torch.randn(tokens, 8, device=device),
    )
    assert tokens * top_k * max(hidden, inter) > 2**31
    expected = fused_moe(x[-9:], logits[-9:], experts, router, tactic=tactic)
    assert_same(fused_moe(x, logits, experts, router, tactic=tactic)[-9:], expected)
    assert_accurate(expected, reference.fused_moe(x[-9:].double(), logits[-9:].double(), experts, router))


def test_outliers_do_not_overflow_fp16_before_the_weight_shrinks_them(tactic):
    eye = torch.eye(128, dtype=torch.float16)
    experts = Experts(torch.cat([eye, eye]).repeat(2, 1, 1), (8 * eye).repeat(2, 1, 1))
    x, ids = torch.full((1, 128), 100.0).half(), torch.tensor([[0, 1]], dtype=torch.int32)
    assert_near(run_poisoned(x, ids, torch.full((1, 2), 0.125), experts, tactic=tactic), 20000.0, rtol=1e-3)
