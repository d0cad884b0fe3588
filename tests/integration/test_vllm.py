"""`fused_experts` with vLLM's arguments."""

import dataclasses
import enum
import inspect
from types import SimpleNamespace

import pytest
import torch

import launch
from launch import Quantized
from launch.integrations.vllm import as_experts, fused_experts, why_unsupported
from launch.problem.gpu import H100, Gpu
from launch.reference.formats import quantize_rows
from launch.runtime import driver
from tests.host.support import empty
from tests.integration.support import COUNT, HIDDEN, assert_same_bits, choices_on, experts_on, randn

FP8 = torch.float8_e4m3fn
Activation = enum.Enum("Activation", {"SWIGLUOAI": "swigluoai"})
OAI = {"gemm1_alpha": 1.702, "gemm1_beta": 1.0}


def config(dtype=None, **fields):
    """The attributes of a `FusedMoEQuantConfig`."""
    absent = "block_shape w1_scale w2_scale a1_scale a2_scale w1_zp w2_zp w1_bias w2_bias"
    absent += " gemm1_alpha gemm1_beta gemm1_clamp_limit"
    flags = {"per_act_token_quant": False, "per_out_ch_quant": False}
    dtypes = {"quant_dtype": dtype, "weight_quant_dtype": dtype}
    return SimpleNamespace(**dict.fromkeys(absent.split()) | flags | dtypes | fields)


def check(device, experts, *arguments, **keywords):
    x, (ids, weights) = randn(device, 40, HIDDEN), choices_on(device, 40)
    ids[-3:] = -1  # padding
    actual = fused_experts(x, experts.w13, experts.w2, weights, ids, *arguments, **keywords)
    assert_same_bits(actual, launch.fused_experts(x, ids, weights, experts))
    assert actual[0].any()
    assert not actual[-3:].any()


def test_the_arguments_are_in_vllms_order():
    names = "hidden_states w1 w2 topk_weights topk_ids activation apply_router_weight_on_input"
    names += " global_num_experts expert_map quant_config"
    assert list(inspect.signature(fused_experts).parameters)[:10] == names.split()


@pytest.mark.parametrize(
    ("name", "fields", "options"),
    [
        ("silu", {"gemm1_clamp_limit": 1.5}, {"limit": 1.5}),
        ("gelu_pytorch_tanh", {}, {"activation": "gelu_tanh"}),
        ("relu2_no_mul", {}, {"activation": "relu2", "gated": False}),
        ("swiglustep", {"gemm1_clamp_limit": 1.5}, {"activation": "swiglu_step", "limit": 1.5}),
        ("situ", {}, {"activation": "situ"}),
        (Activation.SWIGLUOAI, {}, {"activation": "swiglu_oai", "layout": "interleaved"}),
        (
            "swigluoai_uninterleave",
            OAI | {"gemm1_clamp_limit": 1.5},
            {"activation": "swiglu_oai", "limit": 1.5},
        ),
    ],
)
def test_activations_and_biases(device, name, fields, options):
    experts = experts_on(device, bias=torch.bfloat16, **options)
    check(device, experts, name, quant_config=config(w1_bias=experts.b13, w2_bias=experts.b2, **fields))


def test_global_ids_and_the_weight_on_the_input(device):
    expert_map = torch.tensor([3, -1, 0, 7, -1, 1, 2, 5, 4, 6], dtype=torch.int32)
    experts = experts_on(device, weight_on_input=True, expert_map=expert_map)
    check(device, experts, "silu", True, 10, experts.expert_map)


CHANNELS = {"per_act_token_quant": True, "per_out_ch_quant": True}


@pytest.mark.parametrize(
    ("quant", "fields"),
    [("fp8_block", {"block_shape": [128, 128]}), ("fp8_channel", CHANNELS), ("int8_channel", CHANNELS)],
)
def test_8_bit_formats(device, quant, fields):
    experts = experts_on(device, quant)
    scales = {"w1_scale": experts.w13_scale, "w2_scale": experts.w2_scale}
    check(device, experts, quant_config=config(experts.w2.dtype, **scales, **fields))


@pytest.mark.parametrize("quant", ["fp8_tensor", "fp8_channel", "int8_channel"])
def test_w8a16_whose_config_does_not_name_the_scales_granularity(device, quant):
    experts = dataclasses.replace(experts_on(device, quant), input_quant="none")
    scales = {"w1_scale": experts.w13_scale, "w2_scale": experts.w2_scale}
    check(device, experts, quant_config=config(weight_quant_dtype=experts.w2.dtype, **scales))


@pytest.mark.parametrize("quant", ["mxfp4", "nvfp4", "int4"])
def test_4_bit_formats(device, quant):
    experts = experts_on(device, quant)
    scales = {"w1_scale": experts.w13_scale, "w2_scale": experts.w2_scale}
    scales |= {"g1_alphas": experts.w13_global_scale, "g2_alphas": experts.w2_global_scale}
    check(device, experts, quant_config=config(weight_quant_dtype=quant, **scales))


def test_static_scales(device):
    a1, a2 = torch.tensor(0.02, device=device), torch.tensor([0.03], device=device)
    experts = experts_on(device, "fp8_tensor")
    experts = dataclasses.replace(experts, w13_scale=experts.w13_scale[:, 0], x_scale=a1, h_scale=a2)
    scales = {"w1_scale": experts.w13_scale[:, None, None], "w2_scale": experts.w2_scale}
    check(device, experts, quant_config=config(FP8, **scales, a1_scale=a1, a2_scale=a2))


def test_in_place_with_a_workspace_or_quantised_input(device):
    experts, x, (ids, weights) = (
        experts_on(device, "fp8_block"),
        randn(device, 9, HIDDEN),
        choices_on(device, 9),
    )
    scheme = config(FP8, block_shape=[128, 128], w1_scale=experts.w13_scale, w2_scale=experts.w2_scale)
    size = launch.workspace_size(9, as_experts(experts.w13, experts.w2, quant_config=scheme), 2)
    keywords = {"quant_config": scheme, "workspace": torch.empty(size, dtype=torch.uint8, device=device)}
    for given in [Quantized(*quantize_rows(x.float(), experts._weights().w13.input_format)), x]:
        expected, out = launch.fused_experts(given, ids, weights, experts), x if given is x else x.clone()
        assert fused_experts(given, experts.w13, experts.w2, weights, ids, out=out, **keywords) is out
        assert_same_bits(out, expected)


def test_it_compiles_whole(device):
    experts, x, (ids, weights) = experts_on(device), randn(device, 9, HIDDEN), choices_on(device, 9)
    arguments = x, experts.w13, experts.w2, weights, ids, Activation.SWIGLUOAI, False, COUNT, None, config()
    compiled = torch.compile(fused_experts, backend="aot_eager", fullgraph=True)
    assert_same_bits(compiled(*arguments), fused_experts(*arguments))


def ask(inter=128, dtype=torch.bfloat16, **keywords):
    weights = empty(COUNT, 2 * inter, HIDDEN, dtype=dtype), empty(COUNT, HIDDEN, inter, dtype=dtype)
    return why_unsupported(
        empty(4, HIDDEN), *weights, empty(4, 2), empty(4, 2, dtype=torch.int32), **keywords
    )


@pytest.mark.parametrize(
    ("keywords", "reason"),
    [
        ({"inter": 100}, "I=100 must be a positive multiple of 8"),
        ({"dtype": torch.float32}, "w2 is float32"),
        ({"activation": "mish"}, "activation='mish'"),
        ({"activation": "situ", "quant_config": config(gemm1_clamp_limit=7.0)}, "'situ' takes no limit"),
        ({"activation": "swigluoai_uninterleave"}, "gemm1_alpha=None"),
        (
            {"activation": "swigluoai_uninterleave", "quant_config": config(**OAI)},
            "needs quant_config.gemm1_c",
        ),
        ({"activation": "swigluoai", "quant_config": config(gemm1_alpha=1.0)}, "it must be 1.702"),
        ({"activation": "gelu", "quant_config": config(gemm1_clamp_limit=7.0)}, "takes no limit"),
        ({"global_num_experts": 16, "expert_map": empty(12)}, "expert_map has 12"),
        ({"apply_router_weight_on_input": True, "quant_config": config(w1_bias=empty(8, 256))}, "w1_bias"),
        ({"quant_config": config("nvfp4")}, "nvfp4 weights and nvfp4 activations"),
        (
            {"quant_config": config(weight_quant_dtype="mxfp6_e3m2")},
            "e3m2 weights and unquantised activations",
        ),
        ({"quant_config": config(torch.int8)}, "INT8 needs a scale for each"),
        ({"quant_config": config(torch.int8, w1_zp=empty(8), **CHANNELS)}, "zero points"),
        ({"quant_config": config(FP8, block_shape=[1, 32])}, "blocks of [1, 32]"),
        ({"dtype": FP8, "quant_config": config(FP8)}, "w13_scale is None"),
    ],
)
def test_the_query_gives_the_reason(monkeypatch, keywords, reason):
    monkeypatch.setattr(driver, "current_gpu", lambda: H100)
    assert reason in ask(**keywords)


def test_the_query_knows_the_gpu(device, monkeypatch):
    assert ask() is None
    monkeypatch.setattr(driver, "current_gpu", lambda: Gpu("NVIDIA A100", "sm_80a", 108))
    assert "NVIDIA A100 is sm_80" in ask()
