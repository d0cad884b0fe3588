"""The reference against arithmetic, and against the layer written out token by token."""

import math

import pytest
import torch

from launch import Experts, Router, reference, shard_experts
from tests.gpu.support import assert_near, make_experts, make_inputs, toy_experts

ONES = torch.ones(1, 128, dtype=torch.float64)


def silu(z):
    return z / (1 + math.exp(-z))


@pytest.mark.parametrize(
    ("ids", "weights", "options", "expected"),
    [
        ([1, 1], [0.25, 0.75], {}, 1.4621),
        ([0, -1], [0.5, math.nan], {}, 0.3655),
        ([4, 2], [math.nan, 0.5], {}, 1.0966),
        ([0], [1.0], {"up": 2.0}, 1.4621),
        ([0], [1.0], {"up": 2.0, "layout": "up_gate"}, 1.7616),
        ([0], [0.5], {"weight_on_input": True}, 0.1556),
        ([0], [1.0], {"up": -2.0, "limit": 0.5}, -0.5 * silu(0.5)),
        ([0], [1.0], {"up": 9.0, "activation": "swiglu_oai"}, 8 * silu(1.702) / 1.702),
        ([0], [1.0], {"up": 3.0, "activation": "relu2"}, 3.0),
        ([0], [1.0], {"activation": "gelu"}, 0.84134),
        ([0], [0.5], {"b2": torch.ones(4, 128)}, 0.8655),
        ([2, 3], [0.5, 0.5], {"count": 2, "expert_mask": torch.tensor([1, 0, 0, 1])}, 0.7311),
    ],
)
def test_toy_layers(ids, weights, options, expected):
    actual = reference.fused_experts(
        ONES, torch.tensor([ids]), torch.tensor([weights]), toy_experts(**options)
    )
    assert_near(actual, expected, rtol=2e-4)


def test_the_layer_token_by_token():
    experts = make_experts(5, 16, 8, bias=torch.float32, layout="interleaved")
    x, ids, weights = make_inputs(7, experts, 3)
    expected = torch.zeros(7, 16, dtype=torch.float64)
    for token in range(7):
        for e, weight in zip(ids[token], weights[token], strict=True):
            z = experts.w13[e].double() @ x[token].double() + experts.b13[e]
            expected[token] += weight * (
                experts.w2[e].double() @ (z[::2] * z[::2].sigmoid() * z[1::2]) + experts.b2[e]
            )
    assert_near(reference.fused_experts(x.double(), ids, weights, experts), expected, rtol=1e-9)


def test_a_group_scores_its_two_best_and_the_bias_only_chooses():
    scores = torch.tensor([[0.9, 0.1, 0.1, 0.5, 0.4, 0.3]], dtype=torch.float64)
    router = Router(
        2, scoring="sigmoid", bias=torch.tensor([0, 0, 0, 0, 0, 0.3]), groups=2, top_groups=1, scale=2.0
    )
    ids, weights = reference.route(scores.logit(), router)
    assert ids.tolist() == [[5, 3]]
    assert_near(weights, [0.75, 1.25], rtol=1e-9)


@pytest.mark.parametrize(("options", "expected"), [({}, 2), ({"group_scoring": "max"}, 0)])
def test_a_group_can_score_its_best_alone(options, expected):
    router = Router(1, groups=2, top_groups=1, **options)
    assert reference.route(torch.tensor([[3, -9, 2.5, 2.5]]), router)[0].tolist() == [[expected]]


def test_logits_that_are_not_finite_count_as_the_nearest_that_are():
    nan, inf = math.nan, math.inf
    logits = torch.tensor([[nan] * 3, [-inf] * 3, [inf] * 3, [nan, 0, inf], [nan, 1, 1]])
    ids, weights = reference.route(logits, Router(2))
    assert ids.tolist() == [[0, 1], [0, 1], [0, 1], [2, 1], [1, 2]]
    assert_near(weights, [[0.5, 0.5]] * 3 + [[1, 0], [0.5, 0.5]], rtol=1e-6)


def test_the_sort_by_hand():
    order = reference.sort_by_expert(
        torch.tensor([[3, 0], [9, 3]]), torch.tensor([[1.0, 2], [3, 4]]), toy_experts()
    )
    assert [part.tolist() for part in order] == [
        [0, 1, 1, 1, 3],
        [0, 0, 1, 1],
        [2, 1, 4, 3],
        [[1, 0], [-1, 2]],
    ]


@pytest.mark.parametrize(
    "options", [{}, {"layout": "up_gate"}, {"layout": "interleaved"}, {"gated": False}], ids=str
)
def test_shards_sum_to_the_whole(options):
    whole = make_experts(3, 16, 72, bias=torch.float32, **options)
    x, ids, weights = make_inputs(6, whole)
    parts = [
        reference.fused_experts(x.double(), ids, weights, shard_experts(whole, rank, 3)) for rank in range(3)
    ]
    assert_near(sum(parts), reference.fused_experts(x.double(), ids, weights, whole), rtol=1e-9)


def test_sharding_never_truncates():
    with pytest.raises(ValueError, match="3 ranks must split I=128"):
        shard_experts(toy_experts(), 0, 3)


def test_experts_hold_the_callers_tensors():
    w13, w2 = torch.zeros(2, 16, 8).half(), torch.zeros(2, 8, 8).half()
    experts = Experts(w13, w2)
    assert experts.w13 is w13
    assert experts.w2 is w2
