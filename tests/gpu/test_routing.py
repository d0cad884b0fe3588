import math

import pytest
import torch

from launch import Router, fused_experts, fused_moe, reference, route, sort_by_expert
from tests.gpu.support import (
    DECODE,
    SMALL,
    assert_accurate,
    assert_near,
    assert_same,
    make_experts,
    toy_experts,
)

ROUTERS = {
    "softmax": (128, False, {"top_k": 8}),
    "softmax, not renormalised": (60, False, {"top_k": 4, "renormalize": False}),
    "softmax with a bias": (64, True, {"top_k": 6, "scale": 3.0}),
    "one expert": (1, False, {"top_k": 1}),
    "every expert": (5, False, {"top_k": 5, "scoring": "sigmoid"}),
    "the most of both": (1024, False, {"top_k": 32}),
    "deepseek-v3": (
        256,
        True,
        {"top_k": 8, "scoring": "sigmoid", "groups": 8, "top_groups": 4, "scale": 2.5},
    ),
    "groups across lanes": (60, True, {"top_k": 7, "scoring": "sigmoid", "groups": 3, "top_groups": 2}),
    "32 pairs": (64, False, {"top_k": 6, "scoring": "sqrt_softplus", "groups": 32, "top_groups": 3}),
    "deepseek-v2": (160, False, {"top_k": 6, "groups": 8, "top_groups": 3, "group_scoring": "max"}),
    "biased groups of one": (24, True, {"top_k": 3, "groups": 24, "top_groups": 5, "group_scoring": "max"}),
    "kimi": (384, True, {"top_k": 8, "scoring": "sigmoid", "scale": 2.827}),
    "deepseek-v4": (256, True, {"top_k": 6, "scoring": "sqrt_softplus", "scale": 1.5}),
    "llama4": (128, False, {"top_k": 1, "scoring": "sigmoid", "renormalize": False}),
}


def make_router(name):
    experts, biased, options = ROUTERS[name]
    return experts, Router(bias=0.1 * torch.randn(experts) if biased else None, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ROUTERS)
def test_route_matches_float64(name, dtype):
    experts, router = make_router(name)
    logits = torch.randn(131, experts).to(dtype)  # in 16 bits, many are tied
    ids, weights = route(logits, router)
    exact_ids, exact_weights = reference.route(logits.double(), router)
    assert_same(ids, exact_ids)
    assert_near(weights, exact_weights, rtol=1e-5)


@pytest.mark.parametrize("name", ROUTERS)
def test_rows_of_nan_and_inf_get_valid_experts_and_finite_weights_and_disturb_no_other(name):
    experts, router = make_router(name)
    logits = torch.randn(9, experts)
    clean = route(logits, router)
    logits[0:6:2] = torch.tensor([math.nan, -math.inf, math.inf])[:, None]
    logits[6, ::3], logits[8, ::2], logits[8, -1] = math.nan, -math.inf, math.inf
    ids, weights = route(logits, router)
    assert_near(weights, reference.route(logits, router)[1], rtol=1e-5)
    assert_near(weights.isfinite(), 1, rtol=0)
    ascending = ids.sort().values
    assert_same(ascending.clamp(0, experts - 1), ascending)
    assert_same(ascending.diff().clamp(min=1), ascending.diff())
    assert_same(ids[1::2], clean[0][1::2])
    assert_same(weights[1::2], clean[1][1::2])


@pytest.mark.parametrize(("options", "expected"), [({}, 2), ({"group_scoring": "max"}, 0)])
def test_a_group_can_score_its_best_alone(options, expected):
    x, logits = torch.ones(1, 128).bfloat16(), torch.tensor([[3, -9, 2.5, 2.5]])
    router, wanted = (
        Router(1, groups=2, top_groups=1, **options),
        torch.tensor([[expected]], dtype=torch.int32),
    )
    assert_same(route(logits, router)[0], wanted)
    for tactic in [SMALL, DECODE]:
        assert_near(fused_moe(x, logits, toy_experts(), router, tactic=tactic), 0.7311 * (expected + 1), 8e-3)


def test_negative_logits():
    ids, weights = route(torch.tensor([[-9.0, -1, -5, -3]]), Router(2))
    assert_same(ids, torch.tensor([[1, 3]], dtype=torch.int32))
    assert_near(weights, [0.8808, 0.1192], rtol=1e-3)


def test_ties_go_to_the_lowest_id_and_the_zeros_are_equal():
    ids, _ = route(torch.tensor([[-0.0, 0.0, -0.0, 0.0], [1, 2, 2, 2]]), Router(2))
    assert_same(ids, torch.tensor([[0, 1], [1, 2]], dtype=torch.int32))


def test_sigmoid_underflow():
    router = Router(2, scoring="sigmoid", bias=torch.tensor([12.0, 12, 0, 0], dtype=torch.bfloat16))
    ids, weights = route(torch.tensor([[-20.0] * 4, [-200.0] * 4]), router)
    assert_same(ids, torch.tensor([[0, 1], [0, 1]], dtype=torch.int32))
    assert_near(weights, [[0.5], [0.0]], rtol=1e-6)


def test_strided_logits():
    logits = torch.randn(9, 50).T[:, 1::2]
    for actual, expected in zip(route(logits, Router(2)), route(logits.contiguous(), Router(2)), strict=True):
        assert_same(actual, expected)


def test_no_tokens():
    ids, weights = route(torch.empty(0, 4), Router(2))
    assert ids.shape == weights.shape == (0, 2)


@pytest.mark.parametrize("tokens", [0, 1, 33, 256, 257, 1000, 4096, 70001])
@pytest.mark.parametrize(("count", "top_k"), [(1, 1), (5, 3), (256, 8), (511, 2), (512, 10), (1024, 32)])
def test_sort_is_stable(tokens, count, top_k):
    experts = make_experts(count, 8, 8)
    ids = torch.randint(-1, count + 1, (tokens, top_k), dtype=torch.int32)
    weights = torch.rand(tokens, top_k)
    expected = reference.sort_by_expert(ids, weights, experts)
    for actual, wanted in zip(sort_by_expert(ids, weights, experts), expected, strict=True):
        assert_same(actual, wanted)


@pytest.mark.parametrize("tokens", [50, 2000, 5000])
def test_sort_of_wide_strided_ids_with_a_map_and_a_count(tokens):
    experts = make_experts(3, 8, 8, expert_map=torch.tensor([2, -1, 0, 7, 1, -5, 2**32]))
    ids = torch.randint(-1, 9, (3, tokens)).T
    ids[::7] += 2**32  # which would be valid if cut to 32 bits
    weights, count = torch.rand(tokens, 6).half()[:, ::2], torch.tensor(tokens - 9)
    expected = reference.sort_by_expert(ids, weights, experts, num_tokens=count)
    for actual, wanted in zip(sort_by_expert(ids, weights, experts, num_tokens=count), expected, strict=True):
        assert_same(actual, wanted)


@pytest.mark.parametrize("name", ["softmax", "deepseek-v3", "llama4", "the most of both"])
def test_fused_moe_is_route_then_fused_experts(name):
    count, router = make_router(name)
    experts = make_experts(count, 64, 32)
    for tokens in [1, 16, 17, 300, 2500]:
        x, logits = torch.randn(tokens, 64).bfloat16(), torch.randn(tokens, count).bfloat16()
        ids, weights = route(logits, router)
        actual = fused_moe(x, logits, experts, router, tactic=SMALL)
        assert_same(actual, fused_experts(x, ids, weights, experts, tactic=SMALL))
        if tokens == 17:
            assert_accurate(actual, reference.fused_moe(x.double(), logits.double(), experts, router))
