"""The entry points, and what the servers' plug-ins share. These need no engine."""

import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch

import cute_moe_plugins
from launch import Quantized
from launch.api.batches import run_batches
from launch.integrations.serving.report import summary
from launch.integrations.serving.versions import check_hooks
from launch.integrations.vllm import blocks
from launch.ops.flow import dry_run
from launch.ops.workspace import most_batch_scratch
from launch.problem.layer import Constraints
from tests.gpu.formats import quantized_experts

ROOT = Path(__file__).resolve().parents[2]


@pytest.mark.parametrize("value", [None, "", "0"])
def test_without_the_switch_nothing_is_imported(value):
    script = "import sys, cute_moe_plugins as p; p.vllm(); p.sglang();"
    script += "assert not {'launch', 'torch', 'vllm', 'sglang'} & set(sys.modules)"
    environment = {
        name: text for name, text in (os.environ | {"CUTE_MOE": value}).items() if text is not None
    }
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=environment, check=True)


def test_a_switch_that_is_neither_on_nor_off_is_refused(monkeypatch):
    monkeypatch.setenv("CUTE_MOE", "yes")
    with pytest.raises(SystemExit, match="CUTE_MOE='yes'; it must be 1"):
        cute_moe_plugins.vllm()


def test_hooks_that_have_moved_are_named_with_the_tested_versions():
    hooks = ["json:JSONDecoder.decode", "json:JSONDecoder.gone", "json.absent:name"]
    with pytest.raises(
        RuntimeError, match=r"lacks json:JSONDecoder.gone, json.absent:name\. .* pytest 0\.1;"
    ):
        check_hooks("pytest", ["0.1"], hooks)


def test_only_an_untested_version_warns(recwarn):
    check_hooks("pytest", [metadata.version("pytest")], ["json:loads"])
    assert not recwarn
    with pytest.warns(UserWarning, match=r"tested with pytest 0\.1 and 0\.2, and this is"):
        check_hooks("pytest", ["0.1", "0.2"], ["json:loads"])


def test_the_start_up_line_groups_layers_by_their_reason():
    outcomes = {f"model.layers.{i}.mlp": None for i in [0, 1, 2, 5]}
    outcomes |= {"model.layers.3.mlp": "LoRA", "model.layers.4.mlp": "LoRA", "draft": "its format"}
    assert summary(outcomes) == (
        "cute-moe runs 4 of 7 MoE layers: model.layers.{0-2,5}.mlp. "
        "The engine keeps model.layers.{3-4}.mlp: LoRA. The engine keeps draft: its format."
    )


@pytest.mark.parametrize(("intermediate", "world", "widest"), [(640, 2, 320), (640, 4, 160), (768, 8, 128)])
def test_split_scale_blocks_are_dealt_with_little_padding(intermediate, world, widest):
    assert blocks.widest_share(intermediate, world) == widest


def batches(experts, x, **tensors):
    tensors = {
        "counts": torch.zeros(4, dtype=torch.int32),
        "out": torch.empty(4, 40, 256).bfloat16(),
    } | tensors
    with dry_run() as specs:
        run_batches(x, experts._tensors | tensors, experts._options, 64, 2, Constraints())
    return specs


@pytest.mark.parametrize("variant", ["fp8_block", "fp8_tensor static", "int8_channel", "nvfp4"])
def test_batches_fit_the_scratch_that_is_asked_for(variant):
    experts = quantized_experts(variant, 4, 256, 128)
    workspace = torch.empty(most_batch_scratch(experts._weights(), 40), dtype=torch.uint8)
    x = torch.empty(4, 40, 256).bfloat16()
    assert batches(experts, x, workspace=workspace)[-1].keeps_skipped_rows
    if variant == "fp8_block":
        assert batches(experts, Quantized(x.to(experts.w2.dtype), torch.ones(4, 40, 2)), workspace=workspace)


def test_batches_with_gaps_or_the_wrong_counts_are_refused():
    experts, x = quantized_experts("fp8_block", 4, 256, 128), torch.empty(4, 80, 256).bfloat16()
    with pytest.raises(ValueError, match=r"x has strides .* it must be contiguous"):
        batches(experts, x[:, :40])
    with pytest.raises(ValueError, match=r"counts has shape \[3\]; it must be \[E=4\]"):
        batches(experts, x[:, :40].contiguous(), counts=torch.zeros(3, dtype=torch.int32))
