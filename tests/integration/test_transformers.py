"""Models with `experts_implementation="cute_moe"`, beside their eager experts."""

import copy
import json
import runpy
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from launch import Experts, quantize_experts, reference
from launch.reference.formats import matrix_of
from tests.gpu.formats import error_of
from tests.integration.models import SIZES, experts_in, make_model, prompt, token_errors
from tests.integration.support import assert_same_bits, choices_on, needs_gpu, randn

ROUNDING = 2**-6  # of a token's logits, in relative L2: four times bf16's worst rounding of one value
FP8_ROUNDING = 2**-4  # where activations have 3 bits of mantissa, at two to four places on the way


def logits_of(model, ids, implementation):
    model.set_experts_implementation(implementation)
    with torch.no_grad():
        return model(ids).logits


def load(folder, device):
    return AutoModelForCausalLM.from_pretrained(folder, experts_implementation="cute_moe", device_map=device)


def pin_routing(model):
    """Later calls repeat the next one's choices, which a rounding could otherwise flip."""
    first = {}
    for module in experts_in(model):
        module.register_forward_pre_hook(lambda m, given: (given[0], *first.setdefault(m, given[1:])))


@pytest.mark.parametrize("kind", SIZES)
def test_logits_are_the_eager_experts(device, kind, record_property):
    model, ids = make_model(kind, device), prompt(device)
    free = logits_of(model, ids, "cute_moe")
    pin_routing(model)
    eager, pinned = logits_of(model, ids, "eager"), logits_of(model, ids, "cute_moe")
    record_property(
        "errors", [float(token_errors(free, eager).median()), float(token_errors(pinned, eager).max())]
    )
    assert token_errors(free, eager).median() < ROUNDING
    assert token_errors(pinned, eager).max() < ROUNDING
    experts_in(model)[0].down_proj.data.mul_(0.8)
    assert token_errors(logits_of(model, ids, "cute_moe"), eager).median() > 2 * ROUNDING


@pytest.mark.parametrize("kind", SIZES)
def test_generate_follows_the_eager_experts(device, kind):
    model, ids = make_model(kind, device), prompt(device, 20)
    model.set_experts_implementation("cute_moe")
    made = model.generate(
        ids, max_new_tokens=12, do_sample=False, return_dict_in_generate=True, output_logits=True
    )
    assert made.sequences.shape == (2, 32)
    eager = logits_of(model, made.sequences[:, :-1], "eager")[:, 19:]
    assert token_errors(torch.stack(made.logits, 1), eager).median() < ROUNDING


def test_transposed_weights_are_held_once_and_saved_as_they_were(device, tmp_path):
    model, ids = make_model("gpt_oss", device), prompt(device)
    before, parameters = copy.deepcopy(model.state_dict()), list(model.parameters())
    held = torch.cuda.memory_allocated() if device == "cuda" else 0
    model.set_experts_implementation("cute_moe")
    with torch.inference_mode():
        experts_in(model)[0](randn(device, 3, 256), *choices_on(device, 3))
    assert device == "cpu" or torch.cuda.memory_allocated() - held < experts_in(model)[0].down_proj.nbytes / 2
    expected = logits_of(model, ids, "cute_moe")
    assert all(old is new for old, new in zip(parameters, model.parameters(), strict=True))
    assert not any(torch.is_tensor(value) for m in experts_in(model) for value in vars(m).values())
    assert_same_bits(dict(model.state_dict()), dict(before))

    model.save_pretrained(tmp_path)
    loaded = load(tmp_path, device)
    assert token_errors(loaded(ids).logits, expected).median() < ROUNDING
    torch.testing.assert_close(dict(loaded.state_dict()), dict(before), rtol=0, atol=0)
    for assign in [False, True]:
        model.load_state_dict(before, assign=assign)
        assert_same_bits(logits_of(model, ids, "cute_moe"), expected)


def test_a_model_compiles_whole_before_its_first_call(device):
    model, ids = make_model("gpt_oss", device, num_hidden_layers=1), prompt(device)
    model.set_experts_implementation("cute_moe")
    with torch.no_grad():
        logits = torch.compile(model, backend="aot_eager", fullgraph=True)(ids, use_cache=False).logits
    assert token_errors(logits, logits_of(model, ids, "eager")).median() < ROUNDING


def test_modules_that_share_compiled_code_keep_their_own_limits(device):
    model, inputs = make_model("gpt_oss", device), (randn(device, 9, 256), *choices_on(device, 9))
    model.set_experts_implementation("cute_moe")
    experts_in(model)[1].limit = 2.0
    with torch.no_grad():
        for module in 2 * experts_in(model):
            assert_same_bits(
                torch.compile(module, backend="aot_eager", fullgraph=True)(*inputs), module(*inputs)
            )


def test_training_is_refused(device):
    model, ids = make_model("mixtral", device), prompt(device)
    model.set_experts_implementation("cute_moe")
    with pytest.raises(RuntimeError, match="cute-moe is for inference only"):
        model(ids, labels=ids).loss.backward()


def test_a_first_call_inside_a_capture_is_refused(device):
    model, inputs = make_model("gpt_oss", device), (randn(device, 9, 256), *choices_on(device, 9))
    model.set_experts_implementation("cute_moe")
    first, second = experts_in(model)
    expected = first(*inputs)
    needs_gpu(device)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()), torch.no_grad():
        result = first(*inputs)
        with pytest.raises(RuntimeError, match="before a CUDA graph is captured"):
            second(*inputs)
    graph.replay()
    assert_same_bits(result, expected)


def save_as_fp8(model, folder):
    """As Qwen's FP8 checkpoints hold their experts. The model is left with the values of the codes."""
    model.save_pretrained(folder)
    tensors, layers = load_file(folder / "model.safetensors"), []
    for number, module in enumerate(experts_in(model)):
        layers.append(
            experts := quantize_experts(Experts(module.gate_up_proj, module.down_proj), "fp8_block")
        )
        for e in range(len(experts.w2)):
            codes = *experts.w13[e].chunk(2), experts.w2[e]
            scales = *experts.w13_scale[e].chunk(2), experts.w2_scale[e]
            for part, code, scale in zip(["gate", "up", "down"], codes, scales, strict=True):
                name = f"model.layers.{number}.mlp.experts.{e}.{part}_proj.weight"
                tensors |= {name: code.clone(), f"{name}_scale_inv": scale.clone()}
            module.gate_up_proj.data[e] = matrix_of(experts, "w13", e, torch.float32)
            module.down_proj.data[e] = matrix_of(experts, "w2", e, torch.float32)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    # transformers would fetch its kernels for FP8 linear layers from the network.
    plain = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    scheme = {"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": plain}
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": scheme}
    (folder / "config.json").write_text(json.dumps(config))
    return layers


def test_an_fp8_checkpoint(device, tmp_path, monkeypatch):
    if device == "cpu":  # where it would be dequantised
        monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    plain, ids = make_model("qwen3_moe", "cpu"), prompt(device)
    layers = save_as_fp8(plain, tmp_path)
    model = load(tmp_path, device)
    for module, experts in zip(experts_in(model), layers, strict=True):
        assert module.down_proj.dtype == torch.float8_e4m3fn
        inputs = randn("cpu", 40, 256), *choices_on("cpu", 40)
        actual = module(*(tensor.to(device) for tensor in inputs))
        assert error_of(actual.detach().cpu(), reference.fused_experts(*inputs, experts)) < 1e-2
    errors = token_errors(logits_of(model, ids, "cute_moe"), logits_of(plain.to(device), ids, "eager"))
    assert errors.median() < FP8_ROUNDING
    assert model.generate(ids, max_new_tokens=3).shape == (2, 51)


def test_the_example_prints_what_the_model_generates(device, tmp_path, monkeypatch, capsys):
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(128)}, unk_token="w1"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, chat_template="{{ messages[0].content }}")
    tokenizer.save_pretrained(tmp_path)
    make_model("mixtral", "cpu").save_pretrained(tmp_path)
    model = load(tmp_path, "auto")
    (expected,) = model.generate(torch.tensor([[5, 6, 7]], device=device), max_new_tokens=8, do_sample=False)

    monkeypatch.setattr(sys, "argv", ["generate.py", "w5 w6 w7", f"--model={tmp_path}", "--tokens=8"])
    capsys.readouterr()
    runpy.run_path(str(Path(__file__).parents[2] / "examples/generate.py"))
    assert capsys.readouterr().out.split() == [f"w{i}" for i in expected[3:].tolist()]
