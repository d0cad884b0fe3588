"""`load_layer` on every format and naming scheme, against the block that transformers runs."""

import functools
import gc
import re
import runpy
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from transformers import AutoModelForCausalLM

from launch import load_layer, shard_experts
from tests.integration import packers
from tests.integration.files import write
from tests.integration.published import (
    EXPERTS,
    HIDDEN,
    LAYER,
    ROUTED_ONLY,
    WITH_SHARED,
    output_of_transformers,
    packed,
    saved,
)
from tests.integration.support import assert_same_bits, in_fp32, needs_gpu

TOKENS, TP, EP = 4, 2, 2
FP8_BLOCK = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
UE8M0 = FP8_BLOCK | {"scale_fmt": "ue8m0"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "desc_act": False, "sym": True}
V4_NVFP4 = UE8M0 | {
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {f"layers.{LAYER}.ffn.experts": {"quant_algo": "NVFP4"}},
    "ignore": ["*.ffn.shared_experts.*"],
}


def modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm}


def compressed(kind, bits, strategy, inputs=None, **weights):
    weights |= {"type": kind, "num_bits": bits, "strategy": strategy}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "config_groups": {"0": group},
        "ignore": ["re:.*shared_exp.*"],
    }


class Case(NamedTuple):
    kind: str
    quant: str | None = None
    scheme: dict | None = None
    packer: object = None  # of the routed experts
    shared_packer: object = None
    config: dict = {}  # noqa: RUF012
    dtype: torch.dtype = torch.bfloat16


DYNAMIC, V4 = {"dynamic": True}, {"expert_dtype": "fp4"}
CASES = {
    "w1, w2 and w3": Case("mixtral"),
    "fp16": Case("mixtral", dtype=torch.float16),
    "a gated shared expert": Case("qwen2_moe"),
    "groups and a selection bias": Case("glm4_moe"),
    "stacks, and a shared expert beside them": Case("granitemoeshared"),
    "transposed stacks": Case("llama4_text"),
    "transposed and interleaved stacks": Case("gpt_oss"),
    "FP8 blocks": Case("glm4_moe", "fp8_block", FP8_BLOCK, packers.fp8_block, packers.fp8_block),
    "FP8 blocks with bf16 scales": Case("qwen3_moe", "fp8_block", FP8_BLOCK, packers.fp8_block_bf16),
    "FP8 blocks with powers of two": Case("qwen3_moe", "fp8_block", UE8M0, packers.fp8_block_powers),
    "FP8 blocks by ModelOpt": Case(
        "glm4_moe", "fp8_block", modelopt("FP8_PB_WO"), *[packers.fp8_block_modelopt] * 2
    ),
    "static FP8": Case(
        "mixtral", "fp8_tensor", {"quant_method": "fp8", "activation_scheme": "static"}, packers.fp8_tensor
    ),
    "static FP8 in transposed stacks": Case("llama4_text", "fp8_tensor", modelopt("FP8"), packers.fp8_tensor),
    "FP8 channels": Case(
        "qwen3_moe", "fp8_channel", compressed("float", 8, "channel", DYNAMIC), packers.fp8_channel
    ),
    "INT8 channels": Case("qwen3_moe", "int8_channel", {"quant_method": "w8a8_int8"}, packers.int8_channel),
    "INT8 blocks": Case(
        "qwen3_moe", "int8_block", FP8_BLOCK | {"quant_method": "blockwise_int8"}, packers.int8_block
    ),
    "MXFP8": Case("mixtral", "mxfp8", {"quant_method": "mxfp8"}, packers.mxfp8),
    "gpt-oss's MXFP4": Case("gpt_oss", "mxfp4", {"quant_method": "mxfp4"}, packers.mxfp4_oss),
    "MXFP4 with an FP8 shared expert": Case(
        "deepseek_v4", "mxfp4", UE8M0, packers.mxfp4_v4, packers.fp8_block_v4, V4
    ),
    "NVFP4 with an FP8 shared expert": Case(
        "deepseek_v4", "nvfp4", V4_NVFP4, packers.nvfp4_modelopt, packers.fp8_block_v4, V4
    ),
    "NVFP4 with no gate": Case("nemotron_h", "nvfp4", modelopt("NVFP4"), *[packers.nvfp4_modelopt] * 2),
    "NVFP4 by compressed-tensors": Case(
        "qwen3_moe", "nvfp4", compressed("float", 4, "tensor_group", group_size=16), packers.nvfp4_compressed
    ),
    "INT4 with a bf16 shared expert": Case(
        "glm4_moe", "int4", compressed("int", 4, "group", group_size=32), packers.int4_compressed
    ),
    "AWQ": Case(
        "mixtral",
        "int4",
        {"quant_method": "awq", "bits": 4, "group_size": 64},
        packers.awq,
        dtype=torch.float16,
    ),
    "GPTQ": Case("mixtral", "int4", GPTQ, packers.gptq, dtype=torch.float16),
    "GPTQ with zero points": Case(
        "mixtral",
        "int4",
        GPTQ | {"sym": False},
        functools.partial(packers.gptq, is_symmetric=False),
        dtype=torch.float16,
    ),
    "GPTQ's second version": Case(
        "mixtral",
        "int4",
        GPTQ | {"sym": False, "checkpoint_format": "gptq_v2"},
        functools.partial(packers.gptq, is_symmetric=False, offset=0),
        dtype=torch.float16,
    ),
}
# Ranks have kernels of their own, so only these compile them. The reference runs the ranks of all.
RANKS_ON_KERNELS = (
    "a gated shared expert",
    "FP8 blocks",
    "gpt-oss's MXFP4",
    "INT4 with a bf16 shared expert",
)


def publish(folder, case):
    """Writes the checkpoint in three files. Returns some tokens, and what transformers makes of them."""
    config, tensors = saved(case.kind)
    tensors = {name: t.to(case.dtype) if t.dtype == torch.bfloat16 else t for name, t in tensors.items()}
    stored, values = packed(tensors, {ROUTED_ONLY: case.packer, WITH_SHARED: case.shared_packer})
    write(folder, config | case.config | {"quantization_config": case.scheme}, stored, files=3)
    x = torch.randn(TOKENS, HIDDEN).to(case.dtype)
    return x, output_of_transformers(write(folder / "values", config, values), x)


def error(actual, expected):
    return (actual.cpu().float() - expected).norm() / expected.norm()


def ranks_of(folder, device):
    return [load_layer(folder, LAYER, TP, EP, rank, device) for rank in range(TP * EP)]


@pytest.mark.parametrize("name", CASES)
def test_a_layer_and_the_sum_of_its_ranks_match_transformers(device, tmp_path, name):
    x, expected = publish(tmp_path, CASES[name])
    layer, x = load_layer(tmp_path, LAYER, device=device), x.to(device)
    assert layer.experts.quant == CASES[name].quant
    assert error(in_fp32(layer, x), expected) < 1e-5

    parts = filter(None, [layer.experts, layer.shared_expert])
    tolerance = max(part._options.format.tolerance(x.dtype, part.input_quant) for part in parts)
    assert error(layer(x), expected) < tolerance

    ranks = ranks_of(tmp_path, device)
    assert error(sum(in_fp32(rank, x) for rank in ranks), expected) < 1e-5
    if name in RANKS_ON_KERNELS:
        assert error(sum(rank(x).float() for rank in ranks), expected) < tolerance
    for index, rank in enumerate(ranks):
        ep_rank, tp_rank = divmod(index, TP)
        for field, whole in shard_experts(layer.experts, tp_rank, TP)._tensors.items():
            part = whole.chunk(EP)[ep_rank] if len(whole) == EXPERTS else whole
            assert_same_bits(rank.experts._tensors[field], part)


def test_scales_keep_the_form_that_the_commands_compile_for(tmp_path):
    def loaded(name):
        publish(tmp_path, CASES[name])
        return load_layer(tmp_path, LAYER, device="cpu").experts

    assert loaded("FP8 blocks with powers of two").w2_scale.itemsize == 1
    assert loaded("FP8 blocks with bf16 scales").w2_scale.dtype == torch.bfloat16
    assert loaded("GPTQ").w2_zero_point is None
    static = loaded("static FP8")
    stored, _ = packed(saved("mixtral")[1], {ROUTED_ONLY: packers.fp8_tensor})
    for scale, matrices in [(static.x_scale, "w[13]"), (static.h_scale, "w2")]:
        assert scale == max(t for name, t in stored.items() if re.search(f"{matrices}.input_scale", name))


@pytest.mark.parametrize(
    ("preset", "changes", "quant", "input_quant"),
    [
        ("FP8", {}, "fp8_tensor", "auto"),
        ("FP8_DYNAMIC", {}, "fp8_channel", "auto"),
        ("FP8_BLOCK", {}, "fp8_block", "auto"),
        ("W8A8", {}, "int8_channel", "auto"),
        ("W8A16", {"strategy": "channel", "group_size": None}, "int8_channel", "none"),
        ("W4A16", {}, "int4", "auto"),
        ("W4A16", {"strategy": "channel", "group_size": None}, "int4", "auto"),
        ("W4A16_ASYM", {}, "int4", "auto"),
        ("MXFP8", {}, "mxfp8", "auto"),
        ("MXFP4", {}, "mxfp4", "auto"),
        ("NVFP4", {}, "nvfp4", "auto"),
    ],
)
def test_what_compressed_tensors_writes_has_the_values_that_it_reads(
    tmp_path, preset, changes, quant, input_quant
):
    library = pytest.importorskip("compressed_tensors", minversion="0.21").quantization
    scheme = library.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=changes)
    config = library.QuantizationConfig(config_groups={"0": scheme}).model_dump(mode="json")
    x, expected = publish(
        tmp_path, Case("qwen3_moe", quant, config, functools.partial(packers.by_compressed_tensors, scheme))
    )
    ranks = ranks_of(tmp_path, "cpu")
    assert (ranks[0].experts.quant, ranks[0].experts.input_quant) == (quant, input_quant)
    assert error(sum(in_fp32(rank, x) for rank in ranks), expected) < 1e-2  # it rounds the values to bf16


@pytest.mark.parametrize("prefix", ["", "model.language_model.", "language_model.model.", "thinker.model."])
def test_the_language_models_layer_is_found_among_others(tmp_path, prefix):
    config, tensors = saved("qwen2_moe")
    plain = load_layer(write(tmp_path / "plain", config, tensors), LAYER, device="cpu")
    tensors = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
    named = {other + name: -t for other in ["mtp.", "model.visual."] for name, t in tensors.items()}
    named |= {prefix + name: tensor for name, tensor in tensors.items()}
    layer = load_layer(write(tmp_path, {"text_config": config}, named), LAYER, device="cpu")
    assert_same_bits(layer.state_dict(), plain.state_dict())


@pytest.mark.parametrize("kind", ["qwen2_moe", "nemotron_h"])
def test_transformers_own_stacks_give_the_same_layer(tmp_path, kind):
    plain = load_layer(write(tmp_path / "plain", *saved(kind)), LAYER, device="cpu")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "plain")
    model.save_pretrained(tmp_path, save_original_format=False, max_shard_size="1MB")
    stacked = load_layer(tmp_path, LAYER, device="cpu").state_dict()
    torch.testing.assert_close(stacked, plain.state_dict(), rtol=0, atol=0, check_dtype=False)


def test_the_gpu_holds_at_most_one_expert_more_than_the_ranks_part(device, tmp_path):
    needs_gpu(device)
    write(tmp_path, *saved("llama4_text"))
    gc.collect()  # or earlier tests' tensors could be freed meanwhile
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    layer = load_layer(tmp_path, LAYER, TP, EP, rank=1)
    part = sum(tensor.nbytes for tensor in layer.state_dict().values())
    expert = TP * (layer.w13[0].nbytes + layer.w2[0].nbytes)
    assert part <= torch.cuda.max_memory_allocated() - before <= part + expert


def test_the_example_decodes_in_a_graph(device, tmp_path, monkeypatch, capsys):
    folder = write(tmp_path, *saved("glm4_moe"))
    load_layer(folder, LAYER, device=device)(torch.zeros(TOKENS, HIDDEN, dtype=torch.bfloat16, device=device))
    needs_gpu(device)
    monkeypatch.setattr(
        sys, "argv", ["", "--model", str(folder), "--layer", str(LAYER), "--batch", str(TOKENS)]
    )
    runpy.run_path(str(Path(__file__).parents[2] / "examples/decode_layer.py"))
    assert "replays equal the plain calls: True" in capsys.readouterr().out
