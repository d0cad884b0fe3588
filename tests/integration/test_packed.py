"""gpt-oss's MXFP4 and transformers' own FP8 and FP4, through `from_pretrained`."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, Mxfp4Config
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from launch import Experts, quantize_experts
from launch.formats import FORMATS
from launch.formats.base import Recipe, Stored
from launch.integrations.transformers import warm_up
from launch.ops.flow import dry_run
from tests.gpu.support import TOLERANCE
from tests.integration.checkpoints import (
    TOKENS,
    assert_same_experts,
    bytes_of_experts,
    edit,
    load_whole,
    logits_error,
    save_quantized,
)
from tests.integration.models import experts_in, make_model, prompt
from tests.integration.support import COUNT, HIDDEN, assert_same_bits, choices_on, randn
from tests.integration.test_transformers import FP8_ROUNDING, ROUNDING

GPT_OSS = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.mlp.router", "lm_head"]}


@pytest.fixture
def gpt_oss(tmp_path):
    def pack(tensors):
        for name in [name.removesuffix(".down_proj") for name in tensors if name.endswith(".down_proj")]:
            matrices = (
                tensors.pop(f"{name}.{matrix}").mT.contiguous() for matrix in ["gate_up_proj", "down_proj"]
            )
            experts = quantize_experts(Experts(*matrices), "mxfp4")
            for matrix, codes, scales in [
                ("gate_up_proj", experts.w13, experts.w13_scale),
                ("down_proj", experts.w2, experts.w2_scale),
            ]:
                tensors[f"{name}.{matrix}_blocks"] = codes.unflatten(2, (-1, 16))
                tensors[f"{name}.{matrix}_scales"] = scales

    make_model("gpt_oss", "cpu").save_pretrained(tmp_path / "gpt-oss")
    edit(tmp_path / "gpt-oss", pack, quantization_config=GPT_OSS)
    return tmp_path / "gpt-oss"


def widened(folder, implementation):
    return AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=Mxfp4Config(dequantize=True), experts_implementation=implementation
    )


def test_gpt_oss_runs_packed_and_is_saved_as_it_was(device, gpt_oss, tmp_path):
    model, plain = load_whole(gpt_oss, device), widened(gpt_oss, "eager")
    assert_same_experts(model, plain, TOLERANCE[torch.bfloat16])
    assert logits_error(model, plain) < ROUNDING
    assert bytes_of_experts(model) < 0.3 * bytes_of_experts(plain)
    model.save_pretrained(tmp_path / "again")
    before, after = (load_file(folder / "model.safetensors") for folder in [gpt_oss, tmp_path / "again"])
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_packed_experts_compile_and_warm_up(device, gpt_oss):
    model, inputs = load_whole(gpt_oss, device), (randn(device, TOKENS, HIDDEN), *choices_on(device, TOKENS))
    for module in [experts_in(model)[0], copy.deepcopy(experts_in(model)[1])]:
        assert_same_bits(torch.compile(module, backend="aot_eager", fullgraph=True)(*inputs), module(*inputs))
    with dry_run() as warmed:
        warm_up(model, TOKENS)
    with dry_run() as needed:
        model(prompt(device, TOKENS // 2))
    assert set() < set(needed) <= set(warmed)


def test_packed_experts_cannot_be_given_to_another_implementation(device, gpt_oss):
    model = load_whole(gpt_oss, device)
    with pytest.raises(ValueError, match="load it again with experts_implementation='eager'"):
        model.set_experts_implementation("eager")
    assert model.config._experts_implementation == "cute_moe"


def test_dequantize_is_obeyed(device, gpt_oss):
    assert experts_in(widened(gpt_oss, "cute_moe"))[0].down_proj.dtype == torch.bfloat16


def test_missing_scales_are_named(gpt_oss):
    edit(gpt_oss, lambda tensors: tensors.pop("model.layers.1.mlp.experts.down_proj_scales"))
    with pytest.raises(
        ValueError, match=r"layers\.1\.mlp\.experts packed: .* nothing for its down_proj_scale"
    ):
        load_whole(gpt_oss, "cpu")


@pytest.fixture
def fp8_device(device, monkeypatch):
    if device == "cpu":  # where transformers would dequantise
        monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    return device


def quantizer(quant, scale_name="weight_scale_inv", codes_as=None, scales_as=lambda scales: scales):
    def quantize(weight, _):
        form = FORMATS[quant]
        stored = form.quantize(weight[None].float(), None, Recipe(), torch.bfloat16)
        codes, scales = stored.data[0], scales_as(stored.scales[0])
        parts = {"weight": codes.view(codes_as or codes.dtype), scale_name: scales}
        return parts, form.dequantize(Stored(codes, scales), None, torch.float32)

    return quantize


def fp8_scheme(model, **fields):
    """transformers would fetch its kernels for FP8 linear layers from the network."""
    plain = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    return {"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": plain} | fields


@pytest.mark.parametrize(
    ("quantize", "fields", "tolerance"),
    [
        (quantizer("fp8_block", scales_as=torch.Tensor.bfloat16), {}, FP8_ROUNDING),
        (
            quantizer("mxfp8"),
            {"quant_method": "mxfp8", "weight_block_size": [1, 32], "scale_fmt": "ue8m0"},
            TOLERANCE[torch.bfloat16],
        ),
    ],
    ids=["bf16 scales", "mxfp8"],
)
def test_8_bit_checkpoints(fp8_device, tmp_path, quantize, fields, tolerance):
    source = make_model("qwen3_moe", "cpu", num_hidden_layers=1)
    plain = save_quantized(source, tmp_path, quantize, quantization_config=fp8_scheme(source, **fields))
    model = load_whole(tmp_path, fp8_device)
    assert experts_in(model)[0].down_proj.dtype == torch.float8_e4m3fn
    assert_same_experts(model, plain, tolerance)


def test_deepseek_v4s_fp4_runs_packed(fp8_device, tmp_path):
    sizes = {"head_dim": 64, "q_lora_rank": 64, "o_lora_rank": 64, "o_groups": 2, "num_key_value_heads": 1}
    layers = {"num_hidden_layers": 1, "layer_types": ["sliding_attention"], "mlp_layer_types": ["moe"]}
    source = make_model(
        "deepseek_v4", "cpu", **sizes, **layers, n_routed_experts=COUNT, moe_intermediate_size=128
    )
    quantize = quantizer("mxfp4", "scale", torch.int8, lambda scales: scales.view(torch.float8_e8m0fnu))
    scheme = fp8_scheme(source, scale_fmt="ue8m0")
    plain = save_quantized(source, tmp_path, quantize, quantization_config=scheme, expert_dtype="fp4")
    model = load_whole(tmp_path, fp8_device)
    assert_same_experts(model, plain, TOLERANCE[torch.bfloat16])
    assert bytes_of_experts(model) < 0.3 * bytes_of_experts(plain)
