import dataclasses
import json
import re

import pytest

from launch.profiling.models import PRESETS, Model, resolve
from launch.weights.config import read_config

CONFIGS = {
    "mixtral-8x7b": {
        "num_local_experts": 8, "num_experts_per_tok": 2, "hidden_size": 4096, "intermediate_size": 14336,
        "model_type": "mixtral", "hidden_act": "silu", "torch_dtype": "bfloat16",
    },
    "qwen3-30b-a3b": {
        "num_experts": 128, "num_experts_per_tok": 8, "hidden_size": 2048, "intermediate_size": 6144,
        "moe_intermediate_size": 768, "norm_topk_prob": True, "model_type": "qwen3_moe",
    },
    "deepseek-v3": {
        "model_type": "deepseek_v3", "n_routed_experts": 256, "num_experts_per_tok": 8, "hidden_size": 7168,
        "moe_intermediate_size": 2048, "n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5,
        "norm_topk_prob": True, "n_shared_experts": 1,
    },
    "llama4-maverick": {
        "model_type": "llama4",
        "text_config": {
            "model_type": "llama4_text", "num_local_experts": 128, "num_experts_per_tok": 1,
            "hidden_size": 5120, "intermediate_size": 8192,
        },
    },
    "gpt-oss-120b": {
        "model_type": "gpt_oss", "num_local_experts": 128, "experts_per_token": 4, "hidden_size": 2880,
        "intermediate_size": 2880, "hidden_act": "silu",
    },
    "nemotron-3-nano": {
        "model_type": "nemotron_h", "n_routed_experts": 128, "num_experts_per_tok": 6, "hidden_size": 2688,
        "moe_intermediate_size": 1856, "moe_latent_size": None, "mlp_hidden_act": "relu2",
        "routed_scaling_factor": 2.5, "norm_topk_prob": True, "n_group": 1, "topk_group": 1,
        "moe_shared_expert_intermediate_size": 3712, "n_shared_experts": 1,
    },
    "gemma-4-26b": {
        "text_config": {
            "num_experts": 128, "top_k_experts": 8, "hidden_size": 2816, "moe_intermediate_size": 704,
            "hidden_activation": "gelu_pytorch_tanh", "model_type": "gemma4_text",
        },
    },
}  # fmt: skip


@pytest.mark.filterwarnings("error", "ignore:.*a scale of that expert's")
@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_gives_its_preset(tmp_path, name, encoding):
    text = json.dumps(CONFIGS[name], indent=2).replace("\n", "\r\n")
    (tmp_path / "config.json").write_bytes(text.encode(encoding))
    assert resolve(tmp_path / "config.json") == resolve(str(tmp_path)) == resolve(name)
    assert resolve(tmp_path, block=True) == dataclasses.replace(PRESETS[name], block=True)


def test_groups_with_no_selection_bias_score_their_best_expert(tmp_path):
    changes = {"model_type": "deepseek_v2", "topk_method": "group_limited_greedy", "norm_topk_prob": False}
    assert resolve(written(tmp_path, "deepseek-v3", **changes)).make_router("meta").group_scoring == "max"


def written(folder, name="qwen3-30b-a3b", **changes):
    (folder / "config.json").write_text(json.dumps(CONFIGS[name] | changes))
    return folder


@pytest.mark.parametrize(
    ("changes", "caution"),
    [
        ({"model_type": "novel"}, "model_type 'novel' is unknown, so its router is too"),
        ({"model_type": "hy_v3"}, "it has no routed_scaling_factor or"),
        ({"model_type": "longcat_flash", "zero_expert_num": 9, "route_scale": 1}, "zero_expert_num is 9"),
        ({"num_experts_per_tok": [4, 8, 8]}, "differ in num_experts_per_tok: 8 is used, and not 4"),
        ({"swiglu_limits": [0, 0, 7.0]}, "differ in swiglu_limits: 0 is used, and not 7.0"),
        ({"scoring_func": "sigmoid"}, "scoring_func is 'sigmoid', but its model_type scores by softmax"),
        ({"num_hash_layers": 3}, "first 3 layers take their ids from a table"),
    ],
)
def test_what_a_config_leaves_open_is_said(tmp_path, changes, caution):
    with pytest.warns(UserWarning, match=caution):
        assert resolve(written(tmp_path, **changes)).shape == resolve().shape


def test_an_unknown_model_has_the_router_that_its_config_states(tmp_path):
    changes = {"model_type": "novel", "scoring_func": "sigmoid", "topk_method": "noaux_tc"}
    with pytest.warns(UserWarning, match="unknown"):
        model = resolve(written(tmp_path, "deepseek-v3", **changes))
    assert model == resolve("deepseek-v3", round_logits=True)  # which no config states


@pytest.mark.parametrize("changes", [{"hidden_act": "mish"}, {"swiglu_alpha": 1.5}], ids=str)
def test_an_option_replaces_an_activation_that_is_refused(tmp_path, changes):
    with pytest.raises(ValueError, match=r"'mish'|swiglu_alpha is 1\.5"):
        resolve(written(tmp_path, **changes))
    assert resolve(tmp_path, activation="silu") == resolve()


def test_situ_is_read_only_with_the_bounds_that_the_kernels_have(tmp_path):
    situ = {"hidden_act": "situ", "activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0}
    assert resolve(written(tmp_path, **situ)) == resolve(activation="situ")
    for key, value in [("activation_situ_beta", 2.0), ("activation_situ_linear_beta", None)]:
        with pytest.raises(ValueError, match=f"{key} is {value}"):
            resolve(written(tmp_path, **situ | {key: value}))


def test_limits_by_layer_clamp_after_the_silu(tmp_path):
    limits = {"swiglu_limits": [0, 5, 5], "swiglu_limits_shared": [0, 0, 16], "share_expert_dim": 64}
    readings = [read_config(written(tmp_path, **limits) / "config.json", layer) for layer in range(3)]
    plain, step = {"activation": "silu", "limit": None}, {"activation": "swiglu_step", "limit": 5}
    assert [{name: each.fields[name] for name in plain} for each in readings] == [plain, step, step]
    assert [each.shared_fields for each in readings] == [{}, plain, step | {"limit": 16}]
    assert not any(each.cautions for each in readings)
    assert "differ in swiglu_limits" in read_config(tmp_path / "config.json", 3).cautions[0]
    with pytest.warns(UserWarning, match="layers differ|its shared expert has") as said:
        assert resolve(tmp_path, block=True).activation == "swiglu_step"
    assert "its shared expert has" in str(said[-1].message)


def test_null_turns_renormalising_off_as_it_does_in_a_model(tmp_path):
    assert resolve(written(tmp_path, norm_topk_prob=None)) == resolve(renormalize=False)


def test_experts_on_a_latent_have_its_width_and_their_block_is_said_to_differ(tmp_path):
    assert resolve(written(tmp_path, routed_expert_hidden_size=512, n_shared_experts=1)).hidden == 512
    with pytest.warns(UserWarning, match="routed_expert_hidden_size of 512"):
        assert resolve(tmp_path, block=True).shared_model is None


def test_the_default_parallelism_and_explicit_sizes():
    assert resolve() == resolve("Qwen3-30B-A3B") == Model(128, 8, 2048, 768)
    shape = resolve("deepseek-v3", tp=4, ep=2, dtype="fp16").shape
    assert (shape.experts, shape.local_experts, shape.intermediate, shape.dtype) == (256, 128, 512, "float16")
    assert resolve(experts=4, top_k=2, hidden=64, intermediate=32, gated=False) == Model(
        4, 2, 64, 32, gated=False
    )
    assert resolve("kimi-k2", top_k=4) == dataclasses.replace(resolve("kimi-k2"), top_k=4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "qwen"}, "neither a file nor one of the presets: mixtral-8x7b"),
        ({"tp": 5}, "5 ranks must split I=768"),
        ({"ep": 3}, "ep=3 must divide the 128 experts"),
        ({"tp": 0}, "tp=0"),
        ({"dtype": "fp32"}, "dtype='fp32'"),
        ({"hidden": 64}, "missing: experts, top_k, intermediate"),
        ({"name": "mixtral-8x7b", "top_k": 9}, "top_k=9"),
        ({"name": "mixtral-8x7b", "hidden": 100}, "H=100 must be a positive multiple of 8"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        resolve(**options)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "Expecting value"),
        ("[1]", "JSON object"),
        pytest.param("[" * 100_000, "recursion", id="nested without end"),
        ('{"hidden_size": 768}', "none of n_routed_experts"),
        (json.dumps(CONFIGS["mixtral-8x7b"] | {"hidden_size": "4096"}), "hidden='4096'"),
        (json.dumps(CONFIGS["mixtral-8x7b"] | {"hidden_act": "mish"}), "activation='mish'"),
    ],
)
def test_a_bad_config_is_named_with_its_cause(tmp_path, text, cause):
    (path := tmp_path / "config.json").write_text(text)
    with pytest.raises(ValueError, match=f"{re.escape(str(path))}.*{cause}"):
        resolve(path)
