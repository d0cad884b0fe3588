"""Whole models: those without transformers' hook, autocast, LoRA, compiling by layer, and warming up."""

import copy

import pytest
import torch
import transformers
from torch._dynamo.testing import CompileCounterWithBackend
from transformers import AutoConfig, AutoModelForCausalLM

from launch.integrations.transformers import warm_up
from launch.ops.flow import dry_run
from tests.gpu.support import TOLERANCE
from tests.integration.checkpoints import assert_same_experts, load_whole
from tests.integration.models import COMMON, experts_in, make_model, prompt, token_errors
from tests.integration.support import assert_same_bits, choices_on, needs_gpu, randn
from tests.integration.test_transformers import ROUNDING, load, logits_of

LLAMA4 = {"num_local_experts": 8, "num_experts_per_tok": 1, "intermediate_size_mlp": 128, "head_dim": 64}
ROUTED = {"n_routed_experts": 8, "moe_intermediate_size": 128, "head_dim": 64}
STEP = ROUTED | {"share_expert_dim": 128, "mlp_layer_types": ["sparse"] * 2, "swiglu_limits": [0, 1.5]}
INKLING = ROUTED | {"unpadded_vocab_size": 128, "swa_num_attention_heads": 4, "swa_num_key_value_heads": 4}


def test_llama_4_runs_and_can_be_switched_back(device, tmp_path):
    model, ids = make_model("llama4_text", device, **LLAMA4), prompt(device)
    eager = logits_of(model, ids, "eager")
    model.save_pretrained(tmp_path)
    ours = logits_of(model, ids, "cute_moe")
    assert token_errors(ours, eager).median() < ROUNDING
    for other in [model, load(tmp_path, device), copy.deepcopy(model)]:
        with torch.no_grad(), dry_run() as kernels:
            other(ids)
        assert kernels
    with dry_run() as kernels:
        assert token_errors(logits_of(model, ids, "eager"), eager).median() < ROUNDING
    assert not kernels


def test_llama_4s_experts_are_refused_once_a_quantiser_has_replaced_them():
    model = make_model("llama4_text", "cpu", **LLAMA4)
    model.set_experts_implementation("cute_moe")
    model.model.layers[0].feed_forward.experts = torch.nn.ModuleList()
    with pytest.raises(ValueError, match="cannot run Llama 4's experts as ModuleList"):
        model(prompt("cpu"))


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("jetmoe", {"hidden_size": 64, "intermediate_size": 64, "kv_channels": 8}),
        ("dbrx", {"d_model": 64, "n_heads": 4, "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}}),
    ],
)
def test_a_model_that_would_never_call_us_is_refused(kind, sizes):
    config, message = AutoConfig.for_model(kind, num_hidden_layers=1, **sizes), "Experts does not call the"
    with torch.device("meta"):
        with pytest.raises(ValueError, match=message):
            AutoModelForCausalLM.from_config(config).set_experts_implementation("cute_moe")
        with pytest.raises(ValueError, match=message):
            AutoModelForCausalLM.from_config(config, experts_implementation="cute_moe")


@pytest.mark.parametrize(
    ("name", "sizes", "activations"),
    [
        ("Step3p7TextModel", STEP, ["silu", "swiglu_step"]),
        ("Inkling2TextModel", INKLING, ["situ", "situ"]),
    ],
)
def test_models_with_other_activations(device, tmp_path, name, sizes, activations):
    kind = getattr(transformers, name, None)
    if kind is None or not kind._can_set_experts_implementation():
        pytest.skip("this release of transformers has no such model that calls the implementation")
    plain = kind(kind.config_class(**COMMON | sizes)).bfloat16()
    plain.set_experts_implementation("eager")
    for module in experts_in(plain):
        torch.nn.init.normal_(module.gate_up_proj, std=0.2)
    plain.save_pretrained(tmp_path)
    model = load_whole(tmp_path, device, kind)
    assert_same_experts(model, plain, TOLERANCE[torch.bfloat16])
    assert [module._cute_moe.activation for module in experts_in(model)] == activations


def test_fp32_input_is_cast_as_under_autocast(device):
    model, choices = make_model("mixtral", device), choices_on(device, 9)
    model.set_experts_implementation("cute_moe")
    module, x = experts_in(model)[0], randn(device, 9, 256, dtype=torch.float32)
    with torch.no_grad(), torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
        assert_same_bits(module(x, *choices), module(x.bfloat16(), *choices).float())


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_a_lora_on_the_experts_of_a_model_that_has_not_run(device, kind):
    peft = pytest.importorskip("peft")
    base, ids = make_model(kind, device), prompt(device)
    plain, targets = logits_of(base, ids, "eager"), ["experts.gate_up_proj", "experts.down_proj"]
    lora = peft.LoraConfig(r=4, target_modules=[], target_parameters=targets, init_lora_weights=False)
    model = peft.get_peft_model(base, lora).eval()
    ours, eager = logits_of(model, ids, "cute_moe"), logits_of(model, ids, "eager")
    assert token_errors(ours, eager).median() < ROUNDING < token_errors(plain, eager).median() / 4


@pytest.mark.parametrize(("kind", "sizes"), [("qwen3_moe", {}), ("gpt_oss", {}), ("llama4_text", LLAMA4)])
def test_blocks_that_are_compiled_one_by_one_share_a_graph(device, kind, sizes):
    model, counter = (
        make_model(kind, device, **sizes, num_hidden_layers=10),
        CompileCounterWithBackend("aot_eager"),
    )
    model.set_experts_implementation("cute_moe")
    x = randn(device, 1, 9, 256)
    with torch.no_grad():
        for layer in model.model.layers:
            block = layer.feed_forward if kind == "llama4_text" else layer.mlp
            assert_same_bits(torch.compile(block, backend=counter, fullgraph=True)(x), block(x))
    assert counter.frame_count == 1


def test_a_copy_compiles_before_its_first_call(device):
    model, inputs = make_model("gpt_oss", device), (randn(device, 9, 256), *choices_on(device, 9))
    model.set_experts_implementation("cute_moe")
    module = copy.deepcopy(experts_in(model)[0])
    with torch.no_grad():
        assert_same_bits(torch.compile(module, backend="aot_eager", fullgraph=True)(*inputs), module(*inputs))


@pytest.mark.parametrize("kind", ["deepseek_v3", "gpt_oss"])
def test_one_call_warms_up_a_model(device, kind):
    model = make_model(kind, device)
    with pytest.raises(ValueError, match='has no experts with experts_implementation="cute_moe"'):
        warm_up(model, 600)
    model.set_experts_implementation("cute_moe")
    with dry_run() as warmed:
        warm_up(model, 600)
    with torch.no_grad(), dry_run() as needed:
        for tokens in [1, 2, 5, 17, 70, 129, 600]:
            model(prompt(device, tokens)[:1])
    assert set() < set(needed) <= set(warmed)
    needs_gpu(device)
    warm_up(model, 600)
    ids = prompt(device)
    assert token_errors(logits_of(model, ids, "cute_moe"), logits_of(model, ids, "eager")).median() < ROUNDING
