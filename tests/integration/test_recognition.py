"""Which of transformers' experts are computed, and that the rest are refused by name."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional
from transformers.activations import ACT2FN
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS, FP8Experts
from transformers.integrations.moe import batched_mm_experts_forward, use_experts_implementation

import launch.integrations.transformers  # noqa: F401
from launch import reference
from tests.gpu.formats import error_of
from tests.gpu.support import TOLERANCE
from tests.integration.support import COUNT, HIDDEN, choices_on, experts_on, randn


def make_module(device, act="silu", gate=None, dtype=torch.bfloat16, inter=128, **flags):
    class Custom(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.act_fn, self.num_experts, self.limit = ACT2FN[act], COUNT, 1.5

        def forward(self):
            raise AssertionError("the eager experts ran")

    if gate:
        Custom._apply_gate = lambda self, rows: gate(*rows.chunk(2, -1))
    module = use_experts_implementation(Custom, **flags)(SimpleNamespace(_experts_implementation="cute_moe"))
    first = ("gate_up_proj", 2 * inter, HIDDEN) if module.has_gate else ("up_proj", inter, HIDDEN)
    for name, rows, depth in [first, ("down_proj", HIDDEN, inter)]:
        weight = torch.randn(COUNT, *((depth, rows) if module.is_transposed else (rows, depth))) / depth**0.5
        setattr(module, name, nn.Parameter(weight, requires_grad=False))
        if module.has_bias:
            setattr(module, f"{name}_bias", nn.Parameter(torch.randn(COUNT, rows), requires_grad=False))
    return module.to(device, dtype)


def clamped(gate, up):
    return functional.silu(gate.clamp(max=1.5)) * up.clamp(-1.5, 1.5)


def step(limit):
    return lambda gate, up: functional.silu(gate).clamp(max=limit) * up.clamp(-limit, limit)


def situ(gate_bound):
    return lambda g, u: gate_bound * (g / gate_bound).tanh() * g.sigmoid() * 25 * (u / 25).tanh()


def oai(alpha):
    return lambda g, u: (g := g.clamp(max=1.5)) * (alpha * g).sigmoid() * (u.clamp(-1.5, 1.5) + 1)


@pytest.mark.parametrize(
    ("form", "activation"),
    [
        ({"act": "gelu", "dtype": torch.float16}, "gelu"),
        ({"act": "gelu_pytorch_tanh", "dtype": torch.float16}, "gelu_tanh"),
        ({"act": "relu2", "has_gate": False}, "relu2"),
        ({"is_transposed": True}, "silu"),
        ({"gate": clamped}, "silu"),
        ({"gate": oai(1.702), "has_bias": True}, "swiglu_oai"),
        ({"act": "relu", "gate": lambda up, gate: functional.silu(gate.float()) * up}, "silu"),
        ({"gate": step(1.5)}, "swiglu_step"),
        ({"gate": situ(4)}, "situ"),
    ],
    ids=["gelu", "gelu_tanh", "ungated", "transposed", "clamped", "oai", "up first", "step", "situ"],
)
def test_the_function_is_found_from_its_values(device, form, activation):
    module, (ids, weights) = make_module(device, **form), choices_on(device, 40, COUNT + 1)
    x = randn(device, 40, HIDDEN, dtype=module.down_proj.dtype)
    actual, held = module(x, ids, weights), ids < COUNT  # a remote expert's id is the local count
    exact = batched_mm_experts_forward(module.double(), x.double(), ids * held, weights.double() * held)
    assert error_of(actual, exact) < TOLERANCE[x.dtype]
    assert module._cute_moe.activation == activation  # some are too near each other for the error to tell


def refusal(module):
    with pytest.raises(ValueError, match=f"cute_moe cannot run {type(module).__name__}: ") as error:
        module(randn("cpu", 4, HIDDEN), *choices_on("cpu", 4))
    return str(error.value)


@pytest.mark.parametrize(
    ("form", "reason"),
    [
        ({"act": "relu"}, "_apply_gate, with act_fn=ReLU(), computes none"),
        ({"act": "mish", "has_gate": False}, "act_fn computes none"),
        ({"gate": oai(1.7)}, "computes none"),
        ({"gate": lambda g, u: functional.silu(g).clamp(max=1.5) * u}, "computes none"),
        ({"gate": situ(5)}, "computes none"),
        ({"gate": lambda g, u: functional.silu(g) * u.clamp(-1e4, 1e4)}, "computes none"),
        ({"act": "prelu"}, "its parameter act_fn.weight"),
        ({"dtype": torch.float32}, "w2 is float32"),
        ({"inter": 100}, "I=100 must be a positive multiple of 8"),
    ],
)
def test_other_functions_are_refused(form, reason):
    assert reason in refusal(make_module("cpu", **form))


def test_a_step_that_is_not_known_is_refused():
    module = make_module("cpu")
    module.has_post_expert_norm = True
    assert "has_post_expert_norm=True" in refusal(module)


def make_fp8_module(inter=128, **options):
    sizes = {"hidden_size": HIDDEN, "num_experts": COUNT, "intermediate_size": inter}
    config = SimpleNamespace(**sizes, hidden_act="silu", _experts_implementation="cute_moe")
    kind = type("FP8Experts", (FP8Experts,), {})
    return use_experts_implementation(kind, experts_interface=ALL_FP8_EXPERTS_FUNCTIONS)(config, **options)


@pytest.mark.parametrize("scheme", ["dynamic", "static"])
def test_fp8_with_a_scale_for_each_matrix(device, scheme):
    module, experts = make_fp8_module(activation_scheme=scheme).to(device), experts_on(device, "fp8_tensor")
    scales = {"gate_up_proj_scale_inv": experts.w13_scale, "down_proj_scale_inv": experts.w2_scale}
    scales = {name: scale.view(COUNT, -1, 1) for name, scale in scales.items()}
    if scheme == "static":
        x_scale, h_scale = (torch.linspace(0.01, most, COUNT).to(device) for most in [0.02, 0.05])
        experts = dataclasses.replace(experts, x_scale=x_scale, h_scale=h_scale)
        scales |= {"gate_up_proj_activation_scale": x_scale, "down_proj_activation_scale": h_scale}
    module.load_state_dict({"gate_up_proj": experts.w13, "down_proj": experts.w2, **scales})
    inputs = randn(device, 40, HIDDEN), *choices_on(device, 40)
    assert error_of(module(*inputs).detach(), reference.fused_experts(*inputs, experts)) < 1e-2


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"activation_scheme": "static", "block_size": (128, 128)}, "so it takes no x_scale"),
        ({"block_size": (64, 64)}, "blocks of [64, 64]"),
        ({"block_size": (128, 128), "inter": 224}, "whether a block spans gate and up"),
    ],
)
def test_other_fp8_schemes_are_refused(options, reason):
    assert reason in refusal(make_fp8_module(**options))


def test_deepseek_v4s_fp4_runs_packed(device):
    module, experts = make_fp8_module().to(device), experts_on(device, "mxfp4")
    for name, codes, scales in [
        ("gate_up_proj", experts.w13, experts.w13_scale),
        ("down_proj", experts.w2, experts.w2_scale),
    ]:
        setattr(module, name, nn.Parameter(codes.view(torch.int8), False))
        setattr(module, f"{name}_scale_inv", nn.Parameter(scales.view(torch.float8_e8m0fnu), False))
    inputs = randn(device, 40, HIDDEN), *choices_on(device, 40)
    assert error_of(module(*inputs), reference.fused_experts(*inputs, experts)) < 1e-2


def test_other_packed_weights_are_refused():
    module = make_fp8_module()
    module.gate_up_proj = nn.Parameter(torch.zeros(COUNT, 256, HIDDEN, dtype=torch.int8), False)
    assert "neither FP8 nor FP4" in refusal(module)
