"""The format that a config gives its routed experts."""

import json

import pytest

from launch.profiling.models import resolve
from tests.host.test_models import written

FP8_BLOCK = {"quant_method": "fp8", "weight_block_size": [128, 128]}
NVFP4 = {"quant_algo": "NVFP4", "group_size": 16}
LAYERS = 4


def group(kind, bits, strategy, dynamic=None, targets=("Linear",), **weights):
    inputs = None if dynamic is None else {"num_bits": bits, "dynamic": dynamic}
    weights |= {"type": kind, "strategy": strategy, "num_bits": bits}
    return {"weights": weights, "input_activations": inputs, "targets": targets}


def compressed(*groups, **others):
    return {"quant_method": "compressed-tensors", "config_groups": dict(enumerate(groups)), **others}


def mixed(algorithms):
    layers = {name: {"quant_algo": algorithm} for name, algorithm in algorithms.items()}
    return {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


def with_scheme(folder, scheme, **changes):
    return written(folder, quantization_config=scheme, num_hidden_layers=LAYERS, **changes)


INT4 = group("int", 4, "group", group_size=32)
ROTATION = {"type": "hadamard", "apply": [{"targets": ["re:.*down_proj$"], "location": "input"}]}
FP8_CHANNEL = group("float", 8, "channel", True)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("scheme", "options"),
    [
        (FP8_BLOCK, {"quant": "fp8_block"}),
        (FP8_BLOCK | {"scale_fmt": "ue8m0"}, {"quant": "fp8_block", "ue8m0": True}),
        ({"quant_method": "fp8", "activation_scheme": "static"}, {"quant": "fp8_tensor", "static": True}),
        ({"quant_method": "fbgemm_fp8"}, {"quant": "fp8_channel"}),
        ({"quant_method": "mxfp4"}, {"quant": "mxfp4"}),
        ({"quant_method": "mxfp8", "weight_block_size": [1, 32]}, {"quant": "mxfp8"}),
        (FP8_BLOCK | {"weight_block_size": [1, 32], "scale_fmt": "ue8m0"}, {"quant": "mxfp8"}),
        ({"quant_algo": "MXFP8"}, {"quant": "mxfp8"}),
        (compressed(group("float", 8, "group", True, group_size=32)), {"quant": "mxfp8"}),
        (FP8_BLOCK | {"quant_method": "blockwise_int8"}, {"quant": "int8_block"}),
        (compressed(group("int", 8, "block", True, block_structure=[128, 128])), {"quant": "int8_block"}),
        ({"quant_method": "w8a8_int8"}, {"quant": "int8_channel"}),
        (compressed(group("float", 8, "tensor", False)), {"quant": "fp8_tensor", "static": True}),
        (
            {"quant_method": "awq", "bits": 4, "group_size": 64},
            {"quant": "int4", "group_size": 64, "zero_points": True},
        ),
        ({"quant_method": "gptq", "bits": 4, "group_size": 32}, {"quant": "int4", "group_size": 32}),
        (compressed(FP8_CHANNEL), {"quant": "fp8_channel"}),
        (compressed(group("int", 8, "channel", True)), {"quant": "int8_channel"}),
        (compressed(group("float", 8, "channel")), {"quant": "fp8_channel", "input_quant": "none"}),
        (compressed(INT4), {"quant": "int4", "group_size": 32}),
        (
            compressed(group("int", 4, "channel", symmetric=False)),
            {"quant": "int4", "group_size": -1, "zero_points": True},
        ),
        (compressed(group("float", 4, "group", group_size=32)), {"quant": "mxfp4"}),
        (compressed(group("float", 4, "tensor_group", "local", group_size=16)), {"quant": "nvfp4"}),
        (NVFP4, {"quant": "nvfp4"}),
        ({"quant_algo": "FP8"}, {"quant": "fp8_tensor", "static": True}),
        ({"quant_algo": None, "kv_cache_quant_algo": "FP8"}, {}),
        # Only the part of a scheme that covers the routed experts counts.
        (
            compressed(FP8_CHANNEL, INT4 | {"targets": [r"re:.*\.experts\..*"]}),
            {"quant": "int4", "group_size": 32},
        ),
        (compressed(INT4 | {"targets": ["re:.*self_attn.*"]}), {}),
        (compressed(INT4, ignore=["re:.*experts.*"]), {}),
        (
            compressed(FP8_CHANNEL, ignore=["re:.*shared_experts.*", r"re:.*mlp\.(gate|down)_proj.*"]),
            {"quant": "fp8_channel"},
        ),
        (FP8_BLOCK | {"modules_to_not_convert": ["gate", "model.layers.0.mlp"]}, {"quant": "fp8_block"}),
        (FP8_BLOCK | {"modules_to_not_convert": ["model.layers.*.mlp.experts"]}, {}),
        (mixed({"model.layers.1.mlp.experts": "NVFP4", "*.self_attn.*": "FP8"}), {"quant": "nvfp4"}),
        (mixed({"*.self_attn.*": "NVFP4"}), {}),
        (FP8_BLOCK | mixed({"*.self_attn.*": "NVFP4"}), {"quant": "fp8_block"}),
    ],
)
def test_a_config_names_its_format(tmp_path, scheme, options):
    assert resolve(with_scheme(tmp_path, scheme), tp=2) == resolve(tp=2, **options)
    assert resolve(tmp_path, quant="none") == resolve()


def test_expert_dtype_goes_before_the_scheme_of_the_other_weights(tmp_path):
    scheme = FP8_BLOCK | {"scale_fmt": "ue8m0"}
    assert resolve(with_scheme(tmp_path, scheme, expert_dtype="fp4")) == resolve(quant="mxfp4")


@pytest.mark.parametrize("older", [None, FP8_BLOCK])
def test_modelopts_own_file_is_read(tmp_path, older):
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": NVFP4}), encoding="utf-8-sig")
    assert (
        resolve(with_scheme(tmp_path, older)) == resolve(tmp_path / "config.json") == resolve(quant="nvfp4")
    )


@pytest.mark.filterwarnings("ignore:.*a scale of that expert's")
def test_gemmas_experts_are_not_under_its_mlp(tmp_path):
    scheme = NVFP4 | {"ignore": [f"model.language_model.layers.{layer}.mlp*" for layer in range(LAYERS)]}
    assert resolve(with_scheme(tmp_path, scheme, name="gemma-4-26b")).quant == "nvfp4"
    assert resolve(with_scheme(tmp_path, scheme)).quant is None


def test_of_mixed_formats_the_commonest_is_used_and_the_others_are_named(tmp_path):
    scheme = mixed({f"layers.{layer}.mlp.experts": "NVFP4" if layer else "FP8" for layer in range(LAYERS)})
    with pytest.warns(UserWarning, match="nvfp4.* is used, and not .*fp8_tensor"):
        assert resolve(with_scheme(tmp_path, scheme)).quant == "nvfp4"


@pytest.mark.parametrize(
    ("scheme", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method is 'bitsandbytes'"),
        ({"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMV"}, "packed for 'gemv'"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "packed for 'marlin'"),
        (compressed(INT4, transform_config={"config_groups": {"R4": ROTATION}}), "rotates"),
        ({"quant_algo": "W4A8_AWQ"}, "quant_algo is 'W4A8_AWQ'"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": True}, "desc_act"),
        ({"quant_method": "gptq", "bits": 8}, "8-bit gptq"),
        ({"quant_method": "awq", "bits": 4, "group_size": 256}, "256"),
        (compressed(group("int", 4, "group", group_size=32, actorder="group")), "actorder"),
        (compressed(group("int", 3, "group", group_size=32)), "3-bit int in groups of 32"),
        (compressed(group("int", 8, "group", group_size=128)), "not for each group"),
        (compressed(group("int", 8, "channel", symmetric=False)), "zero points"),
        (FP8_BLOCK | {"weight_block_size": [64, 64]}, r"blocks of \[64, 64\]"),
    ],
)
def test_another_format_is_refused_by_name_unless_an_option_replaces_it(tmp_path, scheme, cause):
    with pytest.raises(ValueError, match=cause):
        resolve(with_scheme(tmp_path, scheme))
    assert resolve(tmp_path, quant="none") == resolve()


def test_a_broken_pattern_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"pattern '\*mlp' is no regular expression"):
        resolve(with_scheme(tmp_path, compressed(INT4, ignore=["re:*mlp"])))


def test_a_count_of_layers_that_is_no_integer_is_named(tmp_path):
    with pytest.raises(ValueError, match="num_hidden_layers='4'"):
        resolve(written(tmp_path, quantization_config=FP8_BLOCK, num_hidden_layers="4"))
