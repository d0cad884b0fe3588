"""Checkpoints whose experts compressed-tensors itself has quantised, through `from_pretrained`."""

import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    CompressedTensorsConfig,
)

from launch import Experts, fused_experts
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
from tests.integration.models import COMMON, SIZES, experts_in, make_model
from tests.integration.support import COUNT, HIDDEN, assert_same_bits, choices_on, randn
from tests.integration.test_switching import LLAMA4
from tests.integration.test_transformers import FP8_ROUNDING, ROUNDING

pytest.importorskip("compressed_tensors")

from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

ONLY_EXPERTS = ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*"]
LARGEST_INPUTS = {"gate_proj": 6.0, "up_proj": 6.0, "down_proj": 200.0}


def scheme_of(preset, **changes):
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=changes)
    scheme.format = infer_module_format(torch.nn.Linear, scheme).value
    return scheme


def compress(weight, name, scheme):
    arguments, (rows, depth) = scheme.weights, weight.shape
    whole = (rows if arguments.strategy == "tensor" else 1, arguments.group_size or depth)
    height, width = arguments.block_structure or whole
    groups = weight.view(rows // height, height, -1, width)
    low, high, tensors = groups.amin((1, 3)), groups.amax((1, 3)), {"weight": weight}
    if arguments.strategy == "tensor":
        low, high = low[0], high[0]
    if arguments.strategy == "tensor_group":
        tensors |= {
            "weight_global_scale": generate_gparam(low.min(), high.max()),
            "input_global_scale": torch.ones(1),
        }
    if scheme.input_activations and not scheme.input_activations.dynamic:
        expert, matrix = name.split(".")[-2:]
        tensors["input_scale"] = torch.tensor([LARGEST_INPUTS[matrix] * (1 + int(expert)) / 448]).bfloat16()
    parameters = calculate_qparams(low, high, arguments, tensors.get("weight_global_scale"))
    tensors["weight_scale"], tensors["weight_zero_point"] = parameters
    compressor = BaseCompressor.get_value_from_registry(scheme.format)
    tensors = compressor.compress(tensors, scheme)
    return tensors, compressor.decompress(tensors, scheme)["weight"]


def config_of(scheme, ignore=ONLY_EXPERTS):
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": scheme.format,
        "config_groups": {"group_0": scheme.model_dump(mode="json")},
        "ignore": ignore,
    }


def save(folder, scheme, kind="qwen3_moe"):
    model = make_model(kind, "cpu", num_hidden_layers=1)
    experts_in(model)[0].gate_up_proj.data[:, 128:] /= 4  # so that up's scales would not do for gate
    return save_quantized(
        model, folder, lambda *matrix: compress(*matrix, scheme), quantization_config=config_of(scheme)
    )


@pytest.mark.parametrize(
    ("preset", "changes", "kind", "quant"),
    [
        ("W4A16", {"group_size": 32}, "deepseek_v3", "int4"),  # as Kimi K2.5
        ("W4A16_ASYM", {}, "mixtral", "int4"),
        ("NVFP4", {}, "qwen3_moe", "nvfp4"),
        ("MXFP4A16", {}, "qwen3_moe", "mxfp4"),
    ],
)
def test_4_bit_experts_run_packed(device, tmp_path, preset, changes, kind, quant):
    plain = save(tmp_path, scheme_of(preset, **changes), kind)
    model = load_whole(tmp_path, device)
    assert_same_experts(model, plain, TOLERANCE[torch.bfloat16])
    assert logits_error(model, plain) < ROUNDING
    assert experts_in(model)[0]._cute_moe.quant == quant
    assert bytes_of_experts(model) < 0.3 * bytes_of_experts(plain)


@pytest.mark.parametrize(
    ("preset", "quant"),
    [("FP8_DYNAMIC", "fp8_channel"), ("FP8_BLOCK", "fp8_block"), ("W8A8", "int8_channel")],
)
def test_8_bit_experts_run_packed(device, tmp_path, preset, quant):
    plain, model = save(tmp_path, scheme_of(preset)), load_whole(tmp_path, device)
    assert_same_experts(model, plain, FP8_ROUNDING)
    assert experts_in(model)[0]._cute_moe.quant == quant
    assert bytes_of_experts(model) < 0.52 * bytes_of_experts(plain)


def test_the_largest_static_scale_serves_every_expert(device, tmp_path):
    plain, model = save(tmp_path, scheme_of("FP8")), load_whole(tmp_path, device)
    assert_same_experts(model, plain, FP8_ROUNDING)
    (module,), inputs = experts_in(model), (randn(device, TOKENS, HIDDEN), *choices_on(device, TOKENS))
    largest = torch.tensor([LARGEST_INPUTS["up_proj"], LARGEST_INPUTS["down_proj"]]) * COUNT / 448
    x_scale, h_scale = largest.bfloat16().to(device, torch.float32)
    scales = {"w13_scale": module.gate_up_proj_scale_inv, "w2_scale": module.down_proj_scale_inv}
    experts = Experts(
        module.gate_up_proj, module.down_proj, quant="fp8_tensor", **scales, x_scale=x_scale, h_scale=h_scale
    )
    assert_same_bits(module(*inputs), fused_experts(*inputs, experts))


def test_other_layers_are_left_to_compressed_tensors_and_ignored_experts_keep_16_bits(device, tmp_path):
    scheme, source = scheme_of("W4A16", group_size=32), make_model("qwen3_moe", "cpu")
    ignore = ["lm_head", r"re:.*[qkv]_proj", r"re:model\.layers\.0\..*"]

    def quantize(weight, name):
        return ({"weight": weight}, weight) if ".layers.0." in name else compress(weight, name, scheme)

    def quantize_attention(tensors):
        name = "model.layers.1.self_attn.o_proj"
        parts, plain.get_submodule(name).weight.data = compress(tensors.pop(f"{name}.weight"), name, scheme)
        tensors.update({f"{name}.{last}": part for last, part in parts.items()})

    plain = save_quantized(source, tmp_path, quantize, quantization_config=config_of(scheme, ignore))
    edit(tmp_path, quantize_attention)
    model = load_whole(tmp_path, device)
    assert logits_error(model, plain) < ROUNDING
    assert [module.down_proj.dtype for module in experts_in(model)] == [torch.bfloat16, torch.int32]
    assert_same_experts(model, plain, TOLERANCE[torch.bfloat16])
    with pytest.raises(ValueError, match="is not serializable"):
        model.save_pretrained(tmp_path / "again")


@pytest.mark.parametrize(
    ("preset", "changes", "reason"),
    [
        ("W3A16", {}, "its weights are 3-bit int"),
        (
            "W8A16",
            {"strategy": "channel", "group_size": None},
            "its 8-bit weights are packed four to an int32",
        ),
    ],
)
def test_other_formats_are_widened_with_a_warning(device, tmp_path, preset, changes, reason):
    plain = save(tmp_path, scheme_of(preset, **changes))
    with pytest.warns(
        UserWarning, match=rf"cannot keep model\.layers\.0\.mlp\.experts packed: {reason}.*widens"
    ):
        model = AutoModelForCausalLM.from_pretrained(
            tmp_path, experts_implementation="cute_moe", device_map=device
        )
    assert_same_experts(model.requires_grad_(False), plain, TOLERANCE[torch.bfloat16])


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
def test_experts_run_in_16_bits_if_that_is_asked_for(device, tmp_path):
    plain, asked = save(tmp_path, scheme_of("W4A16")), CompressedTensorsConfig(dequantize=True)
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=asked, experts_implementation="cute_moe", device_map=device
    )
    assert experts_in(model)[0].down_proj.dtype == torch.bfloat16
    assert_same_experts(model.requires_grad_(False), plain, TOLERANCE[torch.bfloat16])


def test_a_text_model_under_a_vision_one_as_kimi_k2_5(device, tmp_path):
    text = COMMON | SIZES["deepseek_v3"] | {"model_type": "deepseek_v3", "num_hidden_layers": 1}
    vision = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4}
    config = AutoConfig.for_model("kimi_k25", text_config=text, vision_config=vision)
    source = AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    scheme = scheme_of("W4A16", group_size=32)
    linear = [name for name, module in source.named_modules() if isinstance(module, torch.nn.Linear)]
    text["quantization_config"] = config_of(scheme, linear)
    plain = save_quantized(source, tmp_path, lambda *matrix: compress(*matrix, scheme), text_config=text)
    model = load_whole(tmp_path, device, AutoModelForImageTextToText)
    assert_same_experts(model, plain, TOLERANCE[torch.bfloat16])
    assert bytes_of_experts(model) < 0.3 * bytes_of_experts(plain)


def test_a_missing_expert_is_refused_and_a_config_that_disagrees_is_named(tmp_path):
    save(tmp_path, scheme := scheme_of("W4A16"))
    edit(tmp_path, lambda tensors: tensors.pop("model.layers.0.mlp.experts.3.up_proj.weight_scale"))
    with pytest.raises(ValueError, match=r"must have 8 tensors .*up_proj\.weight_scale .* and has 7"):
        load_whole(tmp_path, "cpu")
    edit(tmp_path, quantization_config=config_of(scheme, [*ONLY_EXPERTS, "re:.*down_proj"]))
    with pytest.warns(UserWarning, match=r"its two matrices need one format.* and no format"):
        load_whole(tmp_path, "cpu")


def test_a_format_that_transformers_lacks_too_is_named_before_it_fails(tmp_path):
    save(tmp_path, scheme_of("W4AFP8"))
    with pytest.warns(UserWarning, match="its 4-bit weights take a byte each"), pytest.raises(RuntimeError):
        load_whole(tmp_path, "cpu")


def test_llama_4_is_refused_as_it_is_loaded(tmp_path):
    make_model("llama4_text", "cpu", **LLAMA4).save_pretrained(tmp_path)
    edit(tmp_path, quantization_config=config_of(scheme_of("FP8_DYNAMIC")))
    with pytest.raises(ValueError, match="SequentialLlama4TextExperts does not call the experts"):
        load_whole(tmp_path, "cpu")
