"""`batch_invariant=True`: a token has the same bits in any batch, with the tactics that calls choose."""

import pytest
import torch

from launch import MoeLayer, Norm, Router, fused_experts, fused_moe, shard_experts
from launch.profiling.models import resolve
from tests.gpu import support
from tests.gpu.formats import FOUR_BIT, VARIANTS, WEIGHT_ONLY, quantized_experts, uneven_inputs
from tests.gpu.ranks import Ranks
from tests.gpu.support import assert_same, make_experts

TOKENS = 16384
SIZES = [1, 2, 3, 4, 7, 16, 33, 64, 100, 256, 500, 1024, 2000, 4096, 8000]


def check_invariant(call, *per_token):
    """Smaller batches, of tokens drawn in any order, have the rows that the whole batch gives them."""
    whole = call(*per_token)
    for size in (size for size in SIZES if size < len(whole)):
        drawn = torch.randperm(len(whole), device=whole.device)[:size]
        assert_same(call(*(tensor[drawn] for tensor in per_token)), whole[drawn])
    assert support.DRY or (whole.isfinite().all() and whole.any(1).all())


@pytest.mark.parametrize("variant", ["bfloat16", "float16", *VARIANTS, *WEIGHT_ONLY, *FOUR_BIT[:4]])
def test_every_format_with_the_cost_models_tactics(variant):
    dtype = torch.float16 if variant == "float16" else torch.bfloat16
    is_plain = "float16" in variant
    sizes = (16, 1312, 608) if variant in FOUR_BIT else (16, 1296, 592)
    experts = make_experts(*sizes, dtype) if is_plain else quantized_experts(variant, *sizes)
    x, layer = uneven_inputs(TOKENS, experts, dtype=dtype)[0], MoeLayer(experts, Router(4))
    check_invariant(lambda *inputs: layer(*inputs, batch_invariant=True), x, torch.randn(TOKENS, 16))


@pytest.mark.parametrize("quant", [None, "fp8_block"])
@pytest.mark.parametrize(("name", "tp"), [("qwen3-30b-a3b", 1), ("mixtral-8x7b", 2), ("deepseek-v3", 8)])
def test_models_with_the_shipped_tactics(name, tp, quant):
    model, device = resolve(name, tp=tp, quant=quant), support.roomy_device()
    experts, router = model.make_experts(device), model.make_router(device)
    x = torch.randn(TOKENS, model.hidden, dtype=torch.bfloat16, device=device)
    logits = torch.randn(TOKENS, model.experts, device=device)
    check_invariant(lambda *inputs: fused_moe(*inputs, experts, router, batch_invariant=True), x, logits)


@pytest.mark.parametrize("top_k", [1, 3])
def test_with_given_choices_a_shared_term_and_a_norm(top_k):
    experts = make_experts(16, 1296, 592, bias=torch.bfloat16)
    x, ids, weights = uneven_inputs(TOKENS, experts, top_k)

    def layer(x, ids, weights):
        return fused_experts(
            x, ids, weights, experts, shared=x, norm=Norm(residual=x), batch_invariant=True
        ).out

    check_invariant(layer, x, ids, weights)


def test_over_ranks_whose_strategy_changes_with_the_batch():
    with torch.device(support.roomy_device()):
        whole = make_experts(8, 2048, 256)
        inputs = uneven_inputs(1500, whole)
    shards, ranks = [shard_experts(whole, rank, 4) for rank in range(4)], Ranks(4, 1500, 2048)
    assert [ranks.comms[0].strategy(tokens) for tokens in (1, 1500)] == ["one_shot", "two_shot"]

    def layer(*inputs):
        return ranks.run(
            lambda rank, comm: fused_experts(*inputs, shards[rank], comm=comm, batch_invariant=True)
        )[0]

    check_invariant(layer, *inputs)
