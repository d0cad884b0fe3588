"""A `MoeLayer` with its router's weight and a shared expert, beside transformers' own blocks."""

import copy
import dataclasses

import pytest
import torch

from launch import Experts, MoeLayer, Router, reference
from tests.gpu.support import assert_accurate
from tests.integration.models import make_model
from tests.integration.support import COUNT, HIDDEN

ONE_LAYER = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
ROUTED = {"moe_intermediate_size": 128, "routed_scaling_factor": 2.5}
MODELS = {
    "deepseek_v3": ROUTED | {"n_group": 4, "topk_group": 2},
    # Its shared expert is twice as wide as the others, so it has launches of its own.
    "glm4_moe": ROUTED | {"n_routed_experts": COUNT, "first_k_dense_replace": 0, "n_shared_experts": 2},
    "qwen3_5_moe_text": {
        "num_experts": COUNT,
        "moe_intermediate_size": 128,
        "shared_expert_intermediate_size": 128,
    },
    "llama4_text": {"num_local_experts": COUNT, "num_experts_per_tok": 1, "head_dim": 64},
}
NEAR_TIE = 1e-3  # between two logits
FP32_ERROR = 1e-5  # of a routing weight, for the kernels' exponential and division


def on_grid(tensor, step):
    """Products of such numbers have an exact sum in fp32, so the order of the additions plays no part."""
    return (tensor / step).round() * step


def make_block(kind):
    layer = make_model(kind, "cpu", **MODELS[kind] | ONE_LAYER).model.layers[0]
    block = (layer.feed_forward if kind == "llama4_text" else layer.mlp).requires_grad_(False)
    for tensor in block.parameters():
        tensor.copy_(torch.randn(tensor.shape) / HIDDEN**0.5)
    weight = gate_of(block).weight
    weight.data = on_grid(2 * weight, 2**-8).to(torch.float32 if kind == "glm4_moe" else torch.bfloat16)
    for bias in block.buffers():
        bias.normal_(std=0.2)
    return block


def gate_of(block):
    return block.router if hasattr(block, "router") else block.gate


def one_expert(mlp):
    return Experts(torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight])[None], mlp.down_proj.weight[None])


def layer_of(kind, block):
    gate, w13, w2 = gate_of(block), block.experts.gate_up_proj, block.experts.down_proj
    if kind == "llama4_text":
        return MoeLayer(
            Experts(w13.mT.contiguous(), w2.mT.contiguous(), weight_on_input=True),
            Router(gate.top_k, scoring="sigmoid", renormalize=False, weight=gate.weight),
            shared_expert=one_expert(block.shared_expert),
        )
    if kind == "qwen3_5_moe_text":
        return MoeLayer(
            Experts(w13, w2),
            Router(gate.top_k, weight=gate.weight),
            shared_expert=one_expert(block.shared_expert),
            shared_gate=block.shared_expert_gate.weight,
        )
    router = Router(
        gate.top_k,
        scoring="sigmoid",
        bias=gate.e_score_correction_bias,
        groups=gate.num_group,
        top_groups=gate.topk_group,
        scale=gate.routed_scaling_factor,
        weight=gate.weight,
        round_logits=False,
    )
    return MoeLayer(Experts(w13, w2), router, shared_expert=one_expert(block.shared_experts))


def their_routing(block, x):
    """Returns the logits, and each token's weight for every expert, which is 0 unless it is chosen."""
    routed = gate_of(block)(x)
    if hasattr(block, "router"):
        return routed[::-1]
    logits, weights, ids = routed
    return logits, spread(ids, weights)


def spread(ids, weights):
    return weights.new_zeros(len(ids), COUNT).scatter(1, ids.long(), weights)


def draw_tokens(block, router, count):
    """Leaves out those with a near tie, which torch's `topk` may break either way."""
    x = on_grid(torch.randn(2 * count + 8, HIDDEN), 2**-4).bfloat16()
    logits, tilt = their_routing(block, x)[0].float(), NEAR_TIE * torch.arange(COUNT)
    one, other = (reference.route(logits + sign * tilt, router)[0].sort().values for sign in (1, -1))
    return x[(one == other).all(1)][:count]


def their_output(block, x):
    """Routes as the model does, in its own types, and computes the experts in float64."""
    exact, routed = copy.deepcopy(block).double(), gate_of(block)(x)
    gate_of(exact).register_forward_hook(lambda *_: routed)
    result = exact(x.double()[None])
    return (result[0] if isinstance(result, tuple) else result).view(x.shape)


def are_their_weights(ours, theirs):
    """Theirs may be rounded to the model's type. An expert that they did not choose must have exactly 0."""
    return torch.allclose(ours, theirs.float(), torch.finfo(theirs.dtype).eps / 2 + FP32_ERROR, 0)


@pytest.mark.parametrize("kind", MODELS)
def test_it_is_the_models_own_block(device, kind):
    block = make_block(kind)
    layer = layer_of(kind, block)
    moved, top_k = copy.deepcopy(layer).to(device), layer.router.top_k
    for tokens in [1, 5, 300]:
        x = draw_tokens(block, layer.router, tokens)
        ids = torch.empty(tokens, top_k, dtype=torch.int32, device=device)
        weights = torch.empty(tokens, top_k, device=device)
        y = moved(x.to(device), out_ids=ids, out_weights=weights)
        assert are_their_weights(spread(ids, weights).cpu(), their_routing(block, x)[1])
        assert_accurate(y.cpu(), their_output(block, x))


@pytest.mark.parametrize("kind", ["deepseek_v3", "qwen3_5_moe_text"])
def test_that_comparison_would_see_the_wrong_rounding_of_logits(kind):
    block = make_block(kind)
    layer = layer_of(kind, block)
    x, ids, weights = draw_tokens(block, layer.router, 300), torch.empty(300, 2).int(), torch.empty(300, 2)
    wrong = dataclasses.replace(layer.router, round_logits=not layer.router.round_logits)
    reference.fused_moe(x, None, layer.experts, wrong, out_ids=ids, out_weights=weights)
    assert not are_their_weights(spread(ids, weights), their_routing(block, x)[1])
