"""The parts of the SGLang plug-in that need neither the engine nor a GPU."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

from launch.integrations import sglang as plugin
from launch.integrations.serving import versions
from launch.integrations.sglang.activations import activation_of
from launch.problem.weights import ExpertOptions

PLAIN = {
    "activation": "silu",
    "is_gated": True,
    "gate_up_interleaved": True,  # the engine's default, which counts only for gpt-oss's activation
    "apply_router_weight_on_input": False,
    **dict.fromkeys(["gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit", "swiglu_limit"]),
}
OAI = {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 7.0}
SITU = {"activation": "situ", "gemm1_alpha": 4.0, "gemm1_clamp_limit": 25.0}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, ExpertOptions("silu", True)),
        ({"activation": "relu2", "is_gated": False}, ExpertOptions("relu2", False)),
        ({"apply_router_weight_on_input": True}, ExpertOptions("silu", True, weight_on_input=True)),
        ({"swiglu_limit": 10.0}, ExpertOptions("silu", True, limit=10.0)),
        (OAI, ExpertOptions("swiglu_oai", True, "interleaved", 7.0)),
        (OAI | {"gate_up_interleaved": False}, ExpertOptions("swiglu_oai", True, "gate_up", 7.0)),
        ({"gemm1_clamp_limit": 5.0}, ExpertOptions("swiglu_step", True, limit=5.0)),  # clamped after the silu
        (SITU, ExpertOptions("situ", True)),
        (SITU | {"gemm1_alpha": None}, ExpertOptions("situ", True)),
    ],
)
def test_activations_are_translated(fields, expected):
    assert activation_of(SimpleNamespace(**PLAIN | fields)) == expected


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"activation": "silu_rounded"}, "silu_rounded"),
        ({"gemm1_clamp_limit": 7.0, "is_gated": False}, "gemm1_clamp_limit=7.0"),
        ({"activation": "gelu", "swiglu_limit": 10.0}, "swiglu_limit=10.0"),
        (OAI | {"gemm1_alpha": 1.0}, "gemm1_alpha=1.0"),
        (OAI | {"gemm1_beta": 0.0}, "gemm1_beta=0.0"),
        (SITU | {"gemm1_alpha": 2.0}, "gemm1_alpha=2.0"),
        (SITU | {"gemm1_clamp_limit": 7.0}, "gemm1_clamp_limit=7.0"),
        (SITU | {"gemm1_clamp_limit": None}, "activation='situ', gemm1_alpha=4.0$"),
        (SITU | {"is_gated": False}, "activation='situ'"),
    ],
)
def test_other_activations_are_refused_by_name(fields, reason):
    with pytest.raises(ValueError, match=reason):
        activation_of(SimpleNamespace(**PLAIN | fields))


def test_a_moved_hook_ends_the_process(monkeypatch):
    monkeypatch.setattr(versions.metadata, "version", lambda _: "9.9")
    monkeypatch.setattr(plugin, "HOOKS", ["json:moved"])
    with pytest.raises(SystemExit, match=r"sglang 9\.9 lacks json:moved"):
        plugin.install()


def test_importing_the_plugin_does_not_import_the_engine():
    script = "import sys, launch.integrations.sglang; assert 'sglang' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
