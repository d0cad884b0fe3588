"""GEMM2 starts on the first experts while GEMM1 is still running."""

import pytest

from launch import fused_experts, grouped_gemm1, grouped_gemm2, sort_by_expert
from tests.gpu import test_quantized
from tests.gpu.formats import quantized_experts, uneven_inputs
from tests.gpu.support import FAMILIES, assert_same, check_layer, make_experts, make_inputs, run_poisoned

# GEMM1's tiles are long and leave most SMs free, so GEMM2's blocks are there well before any h is.
EXPERTS, HIDDEN, INTERMEDIATE, TOKENS = 6, 8192, 128, 300
CHOSEN = {"all": range(EXPERTS), "early": range(EXPERTS // 2), "late": range(EXPERTS // 2, EXPERTS)}


def by_separate_calls(x, ids, weights, experts, tactic):
    order = sort_by_expert(ids, weights, experts)
    return grouped_gemm2(grouped_gemm1(x, order, experts, tactic=tactic), order, experts, tactic=tactic)


@pytest.mark.parametrize("tactic", FAMILIES, ids=str)
@pytest.mark.parametrize("chosen", CHOSEN)
def test_it_gives_the_bits_of_gemms_that_run_one_after_the_other(tactic, chosen):
    experts = make_experts(EXPERTS, HIDDEN, INTERMEDIATE)
    for _ in range(3):
        x, ids, weights = make_inputs(TOKENS, experts, count=len(CHOSEN[chosen]))
        ids += CHOSEN[chosen].start
        actual = run_poisoned(x, ids, weights, experts, tactic=tactic)
        assert_same(actual, by_separate_calls(x, ids, weights, experts, tactic))


@pytest.mark.parametrize("tactic", FAMILIES[1::2], ids=str)
def test_scales_of_h_are_not_read_before_they_are_written(tactic):
    """With few rows, one line of L1 holds the scales of both early and late experts."""
    experts = quantized_experts("fp8_block", EXPERTS, HIDDEN, INTERMEDIATE)
    for tokens in (9, TOKENS):
        test_quantized.check_layer(*uneven_inputs(tokens, experts), experts, tactic)


def test_the_output_may_overwrite_x_while_gemm1_reads_other_tokens():
    experts = make_experts(EXPERTS, HIDDEN, INTERMEDIATE)
    x, ids, weights = make_inputs(3000, experts, top_k=1)
    ids[::7] = -1
    expected = check_layer(x, ids, weights, experts, FAMILIES[0])
    assert_same(fused_experts(x, ids, weights, experts, out=x, tactic=FAMILIES[0]), expected)
