"""The router's linear layer, and the reports of its choices."""

import dataclasses
import functools

import pytest
import torch

from launch import Router, fused_experts, fused_moe, reference, workspace_size
from tests.gpu import support
from tests.gpu.support import DECODE, SMALL, assert_near, assert_same, make_experts, make_inputs, poison
from tests.gpu.test_streams import check_waits_for

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def choices_of(x, experts, router, **options):
    shape = len(x), router.top_k
    ids, weights = poison(*shape, dtype=torch.int32), poison(*shape, dtype=FP32)
    workspace = poison(workspace_size(len(x), experts, router.top_k, router=router))
    fused_moe(x, None, experts, router, out_ids=ids, out_weights=weights, workspace=workspace, **options)
    return ids, weights


def linear_router(count, hidden, dtype, top_k=4, bias=None, **options):
    weight = (torch.randn(count, hidden) / hidden**0.5).to(dtype)
    return Router(
        min(top_k, count),
        scoring="sigmoid",
        renormalize=False,
        weight=weight,
        weight_bias=bias and torch.randn(count).to(bias),
        **options,
    )


def exact_logits(x, router):
    bias = 0 if router.weight_bias is None else router.weight_bias.double()
    return x.double() @ router.weight.double().T + bias


@pytest.mark.parametrize(
    ("count", "hidden", "dtype", "weight_dtype", "bias"),
    [
        (256, 7168, BF16, BF16, None),
        (257, 1096, BF16, FP32, FP32),
        (60, 136, FP16, FP16, FP16),
        (1, 8, FP16, BF16, None),
    ],
)
def test_logits_are_summed_in_fp32_at_every_token_count(count, hidden, dtype, weight_dtype, bias):
    experts = make_experts(count, hidden, 8, dtype)
    router = linear_router(count, hidden, weight_dtype, bias=bias, round_logits=False)
    for tokens in [1, 3, 8, 31, 100, 500, 700, 2500, 9000]:
        x = torch.randn(tokens, hidden).to(dtype)
        (ids, weights), exact = choices_of(x, experts, router, tactic=SMALL), exact_logits(x, router)
        if not support.DRY:
            assert_near(weights, exact.gather(1, ids.long()).sigmoid(), rtol=2e-5)
            assert_near(weights, exact.topk(router.top_k).values.sigmoid(), rtol=2e-5)


@pytest.mark.parametrize("tactic", [DECODE, SMALL], ids=str)
@pytest.mark.parametrize("rounds", [True, False])
def test_rounding_makes_a_tie_that_the_lowest_id_wins(rounds, tactic):
    """Expert 5's logit is 1 + 2**-10, which is 1 in bf16, as is expert 2's."""
    weight, experts = torch.zeros(8, 128, dtype=BF16), make_experts(8)
    weight[2, 0], weight[5, 0], weight[5, 77] = 1, 1, 2**-10
    for tokens in [1, 20, 5000]:
        router = Router(1, weight=weight, round_logits=rounds)
        ids, _ = choices_of(torch.ones(tokens, 128, dtype=BF16), experts, router, tactic=tactic)
        assert_same(ids, torch.full_like(ids, 2 if rounds else 5))


@pytest.mark.parametrize("tactic", [DECODE, SMALL], ids=str)
def test_a_weight_gives_what_its_logits_give(tactic):
    """Small integers make every sum exact. The weight and x are views, and a NaN stays in its row."""
    experts, weight = make_experts(64, 136, 88), torch.randint(-2, 3, (66, 152)).to(BF16)[1:65, 8:144] / 8
    weight = torch.cat([weight, weight], 1)[:, :136]
    rule = Router(4, scoring="sigmoid", bias=torch.randn(64), groups=8, top_groups=3)
    router = dataclasses.replace(rule, weight=weight, round_logits=False)
    for tokens in [1, 2, 5, 64, 3000]:
        x = torch.randint(-2, 3, (tokens + 1, 139)).to(BF16)[:, 1:137]
        x[-1, 7] = torch.nan
        expected = fused_moe(x, x.float() @ weight.float().T, experts, rule, tactic=tactic)
        assert_same(fused_moe(x, None, experts, router, tactic=tactic)[:-1], expected[:-1])


@pytest.mark.parametrize("weight_dtype", [BF16, FP32])
def test_batch_invariant_logits_have_the_same_bits_at_every_token_count(weight_dtype):
    experts, x = make_experts(256, 2056, 8), torch.randn(9000, 2056).to(BF16)
    router = linear_router(256, 2056, weight_dtype, round_logits=False)
    ids, weights = choices_of(x, experts, router, batch_invariant=True)
    for rows in [slice(5, 6), slice(3, 43), slice(1, 300), slice(9, 3000)]:
        assert_same(choices_of(x[rows], experts, router, batch_invariant=True), (ids[rows], weights[rows]))


@pytest.mark.parametrize("tactic", [DECODE, SMALL], ids=str)
@pytest.mark.parametrize("held", [None, [2, -1, 0, -1, -1, 1]], ids=["all", "some"])
def test_every_choice_of_a_live_token_is_counted_once_and_reported(held, tactic):
    experts = make_experts(3, expert_map=torch.tensor(held, dtype=torch.int32)) if held else make_experts(6)
    for tokens in [1, 3, 10, 64, 3000]:
        x, ids, weights = make_inputs(tokens, experts, 3, count=6)
        ids[-1, 1], logits = 6, torch.randn(tokens, 6)
        live = {"num_tokens": torch.tensor(tokens - tokens // 3, dtype=torch.int32)} if held else {}
        actual, expected = ([torch.arange(6).int(), poison(tokens, 3, dtype=FP32)] for _ in range(2))
        for (load, report), moe, given in [
            (
                actual,
                functools.partial(fused_moe, tactic=tactic),
                functools.partial(fused_experts, tactic=tactic),
            ),
            (expected, reference.fused_moe, reference.fused_experts),
        ]:
            moe(x, logits, experts, Router(3), expert_load=load, out_weights=report, **live)
            given(x, ids, weights, experts, expert_load=load, **live)
        assert_same(actual[0], expected[0])
        assert_near(actual[1], expected[1], rtol=1e-5)


@pytest.mark.parametrize(("tokens", "tactic"), [(1, DECODE), (20, SMALL), (5000, SMALL)], ids=str)
def test_no_input_is_read_before_its_producer_has_finished(tokens, tactic):
    experts, shared, router = make_experts(8), make_experts(1), linear_router(8, 128, BF16, bias=BF16)
    x, gate = torch.randn(tokens, 128).to(BF16), torch.randn(128).to(BF16) / 8
    call = functools.partial(fused_moe, x, None, experts, router, shared_expert=shared, shared_gate=gate)
    check_waits_for(
        lambda: call(tactic=tactic), [x, router.weight, router.weight_bias, gate, shared.w13, shared.w2]
    )
