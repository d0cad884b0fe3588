"""Trained weights and real inputs, whose outputs span five orders of magnitude."""

import pytest
import torch
from huggingface_hub import try_to_load_from_cache
from safetensors.torch import load_file
from transformers import GraniteMoeConfig
from transformers.models.granitemoe.modeling_granitemoe import GraniteMoeExperts

import launch.integrations.transformers  # noqa: F401
from launch import Experts, fused_experts, load_layer, quantize_experts, reference
from tests.gpu.support import HALVES, TOLERANCE
from tests.integration.granite import INPUTS, LAYER, MODEL, SAMPLE
from tests.integration.models import token_errors

pytestmark = pytest.mark.skipif(not INPUTS.exists(), reason="run `python -m tests.integration.granite` first")
TOKENS = pytest.mark.parametrize("tokens", [1, 16, 512])


def load(device, dtype, tokens):
    """The weights, and that many tokens, with the one whose output is largest first."""
    sample = {name: tensor.clone().to(device) for name, tensor in load_file(INPUTS).items()}
    layer = load_layer(SAMPLE, LAYER, device=device).to(dtype)
    weights = {"gate_up_proj": layer.w13.data, "down_proj": layer.w2.data}
    served = (sample["ids"] < 8).sum(1)
    rows = served.argsort(descending=True, stable=True)[: min(tokens, int(served.count_nonzero()))]
    return weights, (sample["x"][rows].to(dtype), sample["ids"][rows], sample["weights"][rows])


@TOKENS
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_token_agrees_with_the_eager_experts(device, dtype, tokens, record_property):
    weights, (x, ids, scores) = load(device, dtype, tokens)
    config = GraniteMoeConfig(hidden_size=1024, intermediate_size=512, num_local_experts=8)
    module = GraniteMoeExperts(config).requires_grad_(False)
    module.load_state_dict(weights, assign=True)
    config._experts_implementation = "cute_moe"
    actual = module(x, ids, scores)

    config._experts_implementation, held = "eager", ids < 8
    exact = module.double()(x.double(), ids * held, scores.double() * held)
    record_property(
        "peak and worst error", [float(exact.abs().max()), float(token_errors(actual, exact).max())]
    )
    assert exact.abs().max() > 1e4
    assert token_errors(actual, exact).max() < 2 * TOLERANCE[dtype]
    assert token_errors(actual, exact).mean() < TOLERANCE[dtype]


@TOKENS
def test_block_fp8_agrees_with_the_reference(device, tokens, record_property):
    weights, inputs = load(device, torch.bfloat16, tokens)
    experts = quantize_experts(Experts(*weights.values()), "fp8_block")
    errors = token_errors(fused_experts(*inputs, experts), reference.fused_experts(*inputs, experts))
    record_property("mean and worst error", [float(errors.mean()), float(errors.max())])
    assert errors.mean() < 1e-2


def test_the_loaded_block_agrees_with_the_reference(device):
    layer, x = load_layer(SAMPLE, LAYER, device=device), load_file(INPUTS)["x"].clone().to(device)
    errors = token_errors(layer(x), reference.fused_moe(x.float(), None, layer.experts, layer.router))
    assert errors.mean() < TOLERANCE[x.dtype]


def test_a_layer_of_the_download_and_its_ranks_give_what_transformers_did(device):
    if not isinstance(try_to_load_from_cache(MODEL, "model.safetensors"), str):
        pytest.skip("the sample was made on another host")
    sample = load_file(INPUTS)
    x, expected = sample["x"].clone().to(device), sample["y"].clone().to(device)
    ranks = [load_layer(MODEL, LAYER, 2, 2, rank, device) for rank in range(4)]
    for actual in [load_layer(MODEL, LAYER, device=device)(x), sum(rank(x).float() for rank in ranks)]:
        # transformers worked in bf16, where some tokens' last choice is a tie that it breaks in another way.
        assert token_errors(actual, expected).quantile(0.9) < 2 * TOLERANCE[x.dtype]
