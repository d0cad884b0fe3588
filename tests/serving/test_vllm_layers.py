"""The plug-in inside vLLM's own layer classes, with no engine. Ranks take turns on one GPU."""

import dataclasses
from unittest import mock

import pytest
import torch

from launch import Router, reference
from launch.runtime import driver
from tests.gpu.formats import error_of
from tests.gpu.support import has_gpu
from tests.serving import checkpoints

pytest.importorskip("vllm", reason="needs vLLM")
pytestmark = pytest.mark.skipif(not has_gpu(), reason="needs a Hopper or Blackwell GPU")

from vllm.config import LoRAConfig, set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
from vllm.model_executor.layers.fused_moe.prepare_finalize.batched import BatchedPrepareAndFinalize
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import MoEPrepareAndFinalizeNoDPEPModular
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.models.llama4 import Llama4MoE
from vllm.v1.worker.workspace import init_workspace_manager

from launch.integrations.vllm import plugin
from tests.serving.vllm_layers import (
    EXPERTS,
    HIDDEN,
    MOST_TOKENS,
    PREFIX,
    TOP_K,
    Checkpoint,
    Layer,
    engine_config,
)

FORMATS = [name for name, scheme in checkpoints.SCHEMES.items() if scheme.config is checkpoints.QWEN3]
FORMATS.remove("int8_sglang")
EXPERT_PARALLEL = {"enable_expert_parallel": True}


@pytest.fixture(scope="module", autouse=True)
def one_rank(tmp_path_factory):
    plugin.install()
    with set_current_vllm_config(engine_config()):
        init_distributed_environment(1, 0, f"file://{tmp_path_factory.mktemp('ranks') / 'store'}", 0, "gloo")
        ensure_model_parallel_initialized(1, 1)
    init_workspace_manager(torch.device("cuda", 0))


@pytest.fixture(autouse=True)
def on_the_gpu():
    torch.manual_seed(0)
    with torch.device("cuda"):
        yield


def inputs(tokens=37):
    return torch.randn(tokens, HIDDEN).bfloat16(), torch.randn(tokens, EXPERTS)


def assert_right(actual, checkpoint, x, logits, router=None, **options):
    """Compares with the checkpoint's exact values, so quantised activations count as error."""
    expected = reference.fused_moe(x.float(), logits, checkpoint.experts(**options), router or Router(TOP_K))
    assert error_of(actual, expected) <= (0.08 if checkpoint.scheme.quantizes_input else 0.01)


def experts_class(layer):
    return type(layer.method.moe_kernel.fused_experts).__name__


def by_choices(layer, kernel, x, logits, on_input=False):
    """Runs a modular kernel on the choices of vLLM's router."""
    experts = layer.experts
    with layer.running():
        weights, ids = layer.runner.router.select_experts(x, logits)
        choices = weights, ids, experts.activation, EXPERTS, experts.expert_map, on_input
        return kernel.apply(x.clone(), experts.w13_weight, experts.w2_weight, *choices)


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_is_read_where_vllm_loaded_it(name):
    checkpoint, (x, logits) = Checkpoint(name), inputs()
    layer = Layer(checkpoint)
    assert experts_class(layer) == "CuteMoeExperts"
    assert {layer.experts.w13_weight.data_ptr(), layer.experts.w2_weight.data_ptr()} <= layer.loaded_addresses
    assert_right(layer(x, logits), checkpoint, x, logits)
    assert_right(by_choices(layer, layer.method.moe_kernel, x, logits), checkpoint, x, logits)


def random_gate(kind=GateLinear, **options):
    """Returns a router's linear layer. Its values are small integers, so every order of summing agrees."""
    with set_current_vllm_config(engine_config()):
        gate = kind(HIDDEN, EXPERTS, **{"params_dtype": torch.bfloat16} | options)
    for parameter in gate.parameters():
        parameter.data.copy_(torch.randint_like(parameter, -2, 3) / 16)
    return gate


@pytest.mark.parametrize("has_gate", [False, True])
def test_the_first_call_loads_the_kernels_of_every_token_count(has_gate):
    layer = Layer(Checkpoint("bf16", intermediate=136), gate=random_gate() if has_gate else None)
    layer(*inputs(MOST_TOKENS), is_padding=torch.zeros(MOST_TOKENS, dtype=torch.bool))
    loaded = set(driver.device(0)._functions)
    for tokens in [*range(1, 20), 33, 100]:
        layer(*inputs(tokens), is_padding=torch.zeros(tokens, dtype=torch.bool))
    assert set(driver.device(0)._functions) == loaded


@pytest.mark.parametrize(
    ("name", "intermediate", "world", "gated", "width"),
    [
        ("fp8_block", 640, 2, True, 320),
        ("fp8_block", 640, 4, True, 160),
        ("fp8_block", 768, 4, True, 192),
        ("fp8_block", 768, 8, True, 128),
        ("fp8_block", 448, 2, True, 256),
        ("fp8_block", 224, 1, True, 224),
        ("fp8_block", 640, 4, False, 160),
        ("fp8_tensor", 1856, 8, False, 240),
        ("fp8_modelopt", 1856, 8, False, 240),
        ("fp8_channel", 464, 2, True, 240),
        ("nvfp4_modelopt", 1856, 4, False, 480),
        ("int4_zero_points", 512, 2, True, 256),
        ("bf16", 200, 2, True, 104),
    ],
)
def test_tensor_parallel_shards_sum_to_the_whole(name, intermediate, world, gated, width):
    checkpoint, (x, logits) = Checkpoint(name, intermediate, gated), inputs()
    torch.full((2**22,), torch.nan)  # so that padding which nothing writes is likely to show
    ranks = [Layer(checkpoint, rank=rank, world=world) for rank in range(world)]
    assert {(experts_class(layer), layer.experts.intermediate_size_per_partition) for layer in ranks} == {
        ("CuteMoeExperts", width)
    }
    assert_right(sum(layer(x, logits).float() for layer in ranks), checkpoint, x, logits)


@pytest.mark.parametrize("name", ["bf16", "fp8_block", "nvfp4"])
def test_expert_parallel_ranks_sum_to_the_whole(name):
    checkpoint, (x, logits) = Checkpoint(name), inputs()
    ranks = [Layer(checkpoint, engine_config(EXPERT_PARALLEL), rank, world=4) for rank in range(4)]
    assert len(ranks[0].experts.w2_weight) == EXPERTS // 4
    assert_right(sum(layer(x, logits).float() for layer in ranks), checkpoint, x, logits)
    parts = [by_choices(layer, layer.method.moe_kernel, x, logits).float() for layer in ranks]
    assert_right(sum(parts), checkpoint, x, logits)


GROUPED = {"use_grouped_topk": True, "num_expert_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
RULES = {
    "softmax": {},
    "unnormalised sigmoid": {"scoring_func": "sigmoid", "renormalize": False},
    "biased": {"scoring_func": "sigmoid", "bias": True, "routed_scaling_factor": 1.5},
    "softplus": {"scoring_func": "sqrtsoftplus", "bias": True},
    "groups by their best two": GROUPED | {"scoring_func": "sigmoid", "bias": True},
    "groups by their best": GROUPED | {"renormalize": False},
    "llama 4": {
        "custom_routing_function": Llama4MoE.custom_routing_function,
        "top_k": 1,
        "renormalize": False,
        "apply_router_weight_on_input": True,
    },
}


@pytest.mark.parametrize("rule", RULES)
def test_fused_routing_follows_vllms_router(rule):
    options = dict(RULES[rule])
    if options.pop("bias", False):
        options["e_score_correction_bias"] = torch.randn(EXPERTS) / 4
    layer, (x, logits) = Layer(Checkpoint("bf16"), **options), inputs()
    assert layer.method.is_monolithic
    expected = by_choices(
        layer, layer.method.moe_kernel, x, logits, layer.experts.apply_router_weight_on_input
    )
    assert error_of(layer(x, logits), expected) <= 0.01


def test_a_rule_that_is_not_ours_gives_its_ids():
    def worst_first(hidden_states, gating_output, topk, renormalize):
        weights, ids = (-gating_output).topk(topk)
        return weights.softmax(-1), ids

    checkpoint, (x, logits) = Checkpoint("bf16"), inputs()
    layer = Layer(checkpoint, custom_routing_function=worst_first)
    assert (experts_class(layer), layer.method.is_monolithic) == ("CuteMoeExperts", False)
    assert_right(layer(x, logits), checkpoint, x, -logits)


@pytest.mark.parametrize("tokens", [1, 37, MOST_TOKENS])
@pytest.mark.parametrize(
    "options", [{}, {"bias": True}, {"out_dtype": torch.float32}, {"kind": ReplicatedLinear}]
)
def test_a_plain_gate_is_fused(options, tokens):
    checkpoint, gate = Checkpoint("bf16"), random_gate(**options)
    layer, x = Layer(checkpoint, gate=gate), torch.randint(-255, 256, (tokens, HIDDEN)).bfloat16() / 128
    router = Router(TOP_K, weight=gate.weight, weight_bias=gate.bias, round_logits="out_dtype" not in options)
    assert layer.method._routing.options == router._options
    with mock.patch.object(gate, "forward", side_effect=AssertionError("vLLM ran the gate")):
        assert_right(layer(x, x), checkpoint, x, None, router)
        gate.weight = torch.nn.Parameter(gate.weight.flip(0), requires_grad=False)
        assert_right(layer(x, x), checkpoint, x, None, dataclasses.replace(router, weight=gate.weight))
    assert layer.runner.gate is gate


def test_expert_parallel_ranks_fuse_the_whole_gate():
    checkpoint, gate = Checkpoint("bf16"), random_gate()
    x = torch.randint(-255, 256, (MOST_TOKENS, HIDDEN)).bfloat16() / 128
    ranks = [Layer(checkpoint, engine_config(EXPERT_PARALLEL), rank, world=2, gate=gate) for rank in range(2)]
    assert all(layer.method.fuses_gate for layer in ranks)
    total = sum(layer(x, x).float() for layer in ranks)
    assert_right(total, checkpoint, x, None, Router(TOP_K, weight=gate.weight))


class NegatedGate(ReplicatedLinear):
    def forward(self, x):
        return super().forward(-x)


@pytest.mark.parametrize(
    ("options", "config"),
    [
        ({"kind": NegatedGate}, {}),
        ({"bias": True, "skip_bias_add": True}, {}),
        ({}, {"lora_config": LoRAConfig(target_modules=["gate"])}),
    ],
)
def test_any_other_gate_stays_vllms(options, config):
    checkpoint, gate, (x, _) = Checkpoint("bf16"), random_gate(**options), inputs()
    layer = Layer(checkpoint, engine_config(**config), gate=gate)
    assert (layer.method.is_monolithic, layer.method.fuses_gate) == (True, False)
    assert_right(layer(x, x), checkpoint, x, gate(x)[0])


SITU = {"activation": "situ", "activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0}


@pytest.mark.parametrize(
    ("options", "ours"),
    [
        ({"activation": "swiglustep"}, {"activation": "swiglu_step", "limit": 7.0}),
        ({"activation": "swiglustep", "swiglu_limit": 0.5}, {"activation": "swiglu_step", "limit": 0.5}),
        (SITU, {"activation": "situ"}),
    ],
)
def test_activations_with_bounds_are_translated(options, ours):
    checkpoint, (x, logits) = Checkpoint("bf16"), inputs()
    layer, x = Layer(checkpoint, **options), 8 * x  # so that the bounds matter
    assert experts_class(layer) == "CuteMoeExperts"
    assert_right(layer(x, logits), checkpoint, x, logits, **ours)


@pytest.mark.parametrize("has_gate", [False, True])
def test_padding_goes_to_no_expert(has_gate):
    layer = Layer(Checkpoint("bf16"), gate=random_gate() if has_gate else None)
    (x, logits), is_padding = inputs(16), torch.arange(16) >= 13
    expected = layer(x, logits).masked_fill(is_padding[:, None], 0)
    x[13:] = torch.nan
    assert torch.equal(layer(x, logits, is_padding), expected)


@pytest.mark.parametrize("name", ["fp8_block", "nvfp4"])
def test_the_load_balancer_may_move_experts_in_place(name):
    checkpoint, (x, logits) = Checkpoint(name), inputs()
    layer = Layer(checkpoint, enable_eplb=True)
    assert not layer.method.is_monolithic
    order, load = torch.randperm(EXPERTS), torch.zeros(EXPERTS, dtype=torch.int32)
    for tensor in layer.runner.get_expert_weights():
        tensor.data.view(torch.uint8).copy_(tensor.data.view(torch.uint8)[order])
    layer.runner.set_eplb_state(0, load[None], order.argsort()[None, :, None], torch.ones_like(order)[None])
    state = layer.runner.eplb_state
    state.should_record_tensor = torch.tensor(True)
    state.num_unpadded_tokens_tensors = [torch.tensor(len(x), dtype=torch.int32)]
    assert_right(layer(x, logits), checkpoint, x, logits)
    assert load.sum() == len(x) * TOP_K


def behind_an_all_to_all(layer):
    """Returns the layer's config as it is on one of two ranks that exchange their tokens."""
    moe = layer.experts.moe_config
    parallel = dataclasses.replace(moe.moe_parallel_config, dp_size=2, use_ep=True)
    return dataclasses.replace(moe, moe_parallel_config=parallel)


@pytest.mark.parametrize("name", ["fp8_block", "fp8_tensor", "fp8_channel", "int8", "mxfp4"])
def test_input_may_be_quantised_before_it_is_sent(name):
    checkpoint, (x, logits) = Checkpoint(name), inputs()
    layer = Layer(checkpoint)
    experts = layer.method.experts_cls(behind_an_all_to_all(layer), layer.method.moe_quant_config)
    assert not experts.expects_unquantized_inputs
    kernel = FusedMoEKernel(MoEPrepareAndFinalizeNoDPEPModular(), experts)
    assert_right(by_choices(layer, kernel, x, logits), checkpoint, x, logits)


@pytest.mark.parametrize("on_input", [False, True])
@pytest.mark.parametrize("name", ["bf16", "fp8_block", "fp8_tensor", "fp8_channel", "int4"])
def test_batched_ranks_sum_to_the_whole(name, on_input):
    from launch.integrations.vllm.experts import CuteMoeBatchedExperts

    checkpoint, (x, logits), total = Checkpoint(name), inputs(), 0
    router = Router(1, renormalize=False) if on_input else Router(TOP_K)
    for rank in range(2):
        options = {"top_k": router.top_k, "renormalize": router.renormalize}
        layer = Layer(checkpoint, engine_config(EXPERT_PARALLEL), rank, world=2, **options)
        experts = CuteMoeBatchedExperts(
            layer.experts.moe_config, layer.method.moe_quant_config, MOST_TOKENS, 1
        )
        kernel = FusedMoEKernel(BatchedPrepareAndFinalize(MOST_TOKENS, EXPERTS // 2, 1, rank), experts)
        total += by_choices(layer, kernel, x, logits, on_input).float()
    assert_right(total, checkpoint, x, logits, router, weight_on_input=on_input)


@pytest.mark.parametrize(
    ("config", "options", "reason"),
    [
        ({"lora_config": LoRAConfig()}, {}, "they have LoRA adapters"),
        ({"kernel": {"moe_backend": "triton"}}, {}, "--moe-backend asks for triton"),
        ({}, SITU | {"activation_situ_beta": 1.0}, "their situ has the bounds (1.0, 25.0)"),
    ],
)
def test_a_layer_that_we_cannot_serve_stays_vllms_and_says_why(config, options, reason):
    from launch.integrations.vllm.selection import outcomes

    layer = Layer(Checkpoint("bf16"), engine_config(**config), **options)
    assert not experts_class(layer).startswith("CuteMoe")
    assert reason in outcomes(layer.runner)[PREFIX]
