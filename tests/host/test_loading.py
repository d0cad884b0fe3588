"""What `load_layer` reads, and what it refuses. tests/integration compares its layers with transformers'."""

import json
import re

import huggingface_hub
import pytest
import torch
from huggingface_hub.errors import EntryNotFoundError

from launch import load_layer, shard_experts
from tests.integration import packers
from tests.integration.files import write

EXPERTS, SIZE, BLOCK = 4, 128, "model.layers.0.mlp"
CONFIG = {
    "model_type": "qwen3_moe",
    "num_experts": EXPERTS,
    "num_experts_per_tok": 2,
    "hidden_size": SIZE,
    "moe_intermediate_size": SIZE,
    "norm_topk_prob": True,
}
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64}
DOWN = f"{BLOCK}.experts.2.down_proj"


def bf16(shape):
    return {"weight": torch.randn(shape).bfloat16()}, None


def tensors_of(packer=bf16, experts=EXPERTS, size=SIZE):
    torch.manual_seed(0)
    tensors = {f"{BLOCK}.gate.weight": torch.randn(experts, size).bfloat16()}
    for module in [f"{BLOCK}.experts.{e}.{name}" for e in range(experts) for name in PROJECTIONS]:
        tensors |= {f"{module}.{ending}": part for ending, part in packer((size, size))[0].items()}
    return tensors


def load(folder, index=0, **options):
    return load_layer(folder, index, device="cpu", **options)


def changed(tensors, changes):
    """A change to None removes all that starts with the name."""
    gone = tuple(name for name, tensor in changes.items() if tensor is None)
    return {name: tensor for name, tensor in (tensors | changes).items() if not name.startswith(gone)}


def ones(*shape, dtype=torch.bfloat16):
    return torch.ones(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("config", "changes", "cause"),
    [
        ({}, {f"{BLOCK}.experts": None}, "model.layers.0 is a dense layer"),
        ({}, {f"{BLOCK}.experts.3": None}, "lacks expert 3"),
        ({}, {f"{BLOCK}.experts.0": None}, "lacks expert 0"),
        ({}, {f"{BLOCK}.experts.4.up_proj.weight": ones(1)}, "has expert 4"),
        ({}, {f"{BLOCK}.experts.down_proj": ones(1)}, "both stacked experts and single ones"),
        ({}, {DOWN: None}, "expert 2 has no tensor like"),
        ({}, {f"{DOWN}.weight": ones(SIZE, 64)}, f"{DOWN} holds [128, 64] weights"),
        ({}, {f"{DOWN}.weight": ones(SIZE, SIZE, dtype=torch.float16)}, f"{DOWN} is 16-bit (data float16"),
        ({}, {f"{DOWN}.weight": ones(SIZE, SIZE, dtype=torch.float32)}, f"{DOWN} is float32"),
        ({}, {f"{DOWN}.lora_A.weight": ones(1)}, f"it has {DOWN}.lora_A.weight, which belongs to a step"),
        ({}, {f"{BLOCK}.norm.weight": ones(1)}, f"it has {BLOCK}.norm.weight, which belongs to a step"),
        ({}, {f"{BLOCK}.router.weight": ones(1)}, f"both {BLOCK}.gate.weight and {BLOCK}.router.weight"),
        ({}, {f"{BLOCK}.gate": None}, "lacks the router weight"),
        ({}, {f"{BLOCK}.gate.weight": ones(SIZE, EXPERTS)}, "by the config it must be [4, 128]"),
        ({}, {f"{BLOCK}.gate.e_score_correction_bias": ones(EXPERTS)}, "the model has no selection bias"),
        ({}, {f"{BLOCK}.shared_expert.up_proj.weight": ones(1)}, "its config gives it none"),
        ({}, {"draft.layers.0.mlp.experts.0.w1.weight": ones(1)}, "experts in draft.layers.0.mlp and model"),
        ({"model_type": "minimax_m2"}, {}, "lacks the selection bias"),
        ({"model_type": "gpt_oss"}, {f"{BLOCK}.router.bias": ones(EXPERTS)}, "interleaves gate and up"),
        ({"n_shared_experts": 1}, {}, "lacks the shared expert"),
        ({"model_type": "novel"}, {}, "model_type 'novel' is unknown"),
        ({"model_type": "phimoe"}, {}, "SparseMixer"),
        ({"moe_latent_size": SIZE}, {}, "moe_latent_size of 128, and their sum back, which is not supported"),
        ({"num_hash_layers": 1}, {}, "take their ids from a table"),
        ({"hidden_act": "mish"}, {}, "activation='mish'"),
        ({"norm_topk_prob": "false"}, {}, "renormalize='false'"),
        ({"num_experts_per_tok": 5}, {}, "top_k=5"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, {}, "quant_method is 'bitsandbytes'"),
    ],
)
def test_a_block_that_is_not_as_its_config_says_or_cannot_run_is_refused(tmp_path, config, changes, cause):
    write(tmp_path, CONFIG | config, changed(tensors_of(), changes))
    with pytest.raises(ValueError, match=f"layer 0 of {re.escape(str(tmp_path))} .*{re.escape(cause)}"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("packer", "scheme", "changes", "cause"),
    [
        (packers.fp8_block, None, {}, "is fp8_block, but the config makes it 16-bit"),
        (packers.fp8_channel, FP8, {}, "is fp8_channel, but the config makes it fp8_block"),
        (packers.fp8_block, FP8 | {"scale_fmt": "ue8m0"}, {}, "are not powers of two"),
        (packers.fp8_block, FP8, {f"{DOWN}.weight_scale_inv": ones(4, 4)}, "scales of bfloat16 [4, 4]"),
        (packers.fp8_block, FP8, {f"{DOWN}.weight_scale_inv": ones(1, 1)}, "scales bfloat16 [1, 1]), but"),
        (packers.fp8_block, {"quant_algo": "FP8"}, {}, "has no input_scale"),
        (packers.gptq, GPTQ | {"desc_act": True}, {}, "desc_act"),
        (
            packers.gptq,
            GPTQ,
            {f"{DOWN}.g_idx": torch.arange(SIZE) % 2},
            f"groups of {DOWN} are not consecutive",
        ),
        (packers.gptq, GPTQ | {"checkpoint_format": "gptq_v2"}, {}, "zero points are not all 8"),
        (packers.gptq, GPTQ, {f"{DOWN}.qzeros": -ones(2, 16, dtype=torch.int32)}, "wrapped around"),
        (packers.gptq, GPTQ | {"quant_method": "awq"}, {}, "holds [1024, 16] weights"),
    ],
)
def test_tensors_that_are_not_in_the_stated_format_are_refused(tmp_path, packer, scheme, changes, cause):
    write(tmp_path, CONFIG | {"quantization_config": scheme}, changed(tensors_of(packer), changes))
    with pytest.raises(ValueError, match=re.escape(cause)):
        load(tmp_path)


def test_experts_with_unknown_names_are_not_taken_for_a_dense_layer(tmp_path):
    with pytest.raises(ValueError, match=f"named in an unknown way, as {BLOCK}.experts.fused is"):
        load(write(tmp_path, CONFIG, {f"{BLOCK}.experts.fused": ones(1)}))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"index": 1}, "no tensor with layers.1 in its name"),
        ({"index": -1}, "index=-1"),
        ({"tp": 2, "ep": 2, "rank": 4}, "rank=4"),
        ({"ep": 3}, "ep=3 must divide the 4 experts"),
        ({"tp": 3}, "3 ranks must split I=128"),
    ],
)
def test_bad_arguments(tmp_path, options, cause):
    with pytest.raises(ValueError, match=cause):
        load(write(tmp_path, CONFIG, tensors_of()), **options)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors.index.json", "model-1.safetensors"])
def test_a_missing_or_cut_off_file_is_named(tmp_path, name):
    path = write(tmp_path, CONFIG, tensors_of(), files=2) / name
    whole = path.read_bytes()
    for length in [0, 20, len(whole) - 1]:
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=f"{name} is cut off"):
            load(tmp_path)
    path.unlink()
    with pytest.raises(FileNotFoundError, match=f"has no .*{name}"):
        load(tmp_path)


def test_a_path_that_is_no_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"there is no folder .*absent"):
        load(str(tmp_path / "absent"))
    with pytest.raises(NotADirectoryError, match="pass the folder"):
        load(write(tmp_path, CONFIG, tensors_of()) / "model.safetensors")


def test_the_layer_owns_its_memory(tmp_path):
    tensors = tensors_of()
    layer = load(write(tmp_path, CONFIG, tensors))
    with (path := tmp_path / "model.safetensors").open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert torch.equal(layer.router.weight, tensors[f"{BLOCK}.gate.weight"])
    assert torch.equal(layer.w2[2], tensors[f"{DOWN}.weight"])


def test_steps_stacks_and_mistrals_names_give_the_same_experts(tmp_path):
    """Both keep the shared expert beside the block. Step stacks gate and up apart, and lists its limits."""
    given, layer = tensors_of(packers.fp8_block), BLOCK.removesuffix(".mlp")
    config = CONFIG | {"quantization_config": FP8}
    plain = load(write(tmp_path / "plain", config, given))
    step = {
        f"{layer}.moe.gate.weight": given[f"{BLOCK}.gate.weight"],
        f"{layer}.moe.router_bias": ones(EXPERTS),
    }
    mistral = {"layers.0.gate.weight": given[f"{BLOCK}.gate.weight"], "layers.0.ffn_norm.weight": ones(SIZE)}
    for name, short in zip(PROJECTIONS, ["w1", "w3", "w2"], strict=True):
        step[f"{layer}.share_expert.{name}.weight"] = ones(SIZE, SIZE)
        mistral[f"layers.0.shared_experts.{short}.weight"] = ones(SIZE, SIZE)
        for ending in ["weight", "weight_scale_inv"]:
            each = [given[f"{BLOCK}.experts.{e}.{name}.{ending}"] for e in range(EXPERTS)]
            step[f"{layer}.moe.{name}.{ending}"] = torch.stack(each)
            mistral |= {f"layers.0.experts.{e}.{short}.{ending}": tensor for e, tensor in enumerate(each)}
    config |= {"n_shared_experts": 1, "routed_scaling_factor": 3.0, "n_group": 1, "topk_group": 1}
    limits = {"model_type": "step3p5", "swiglu_limits": [5, 0], "swiglu_limits_shared": [16, 0]}
    for changes, tensors in [({"model_type": "mistral_large4"}, mistral), (limits, step)]:
        loaded = load(write(tmp_path, config | changes, tensors))
        for name, tensor in plain.experts._tensors.items():
            assert torch.equal(loaded.experts._tensors[name].float(), tensor.float())
        assert loaded.shared_expert.quant is None
    assert [(each.activation, each.limit) for each in (loaded.experts, loaded.shared_expert)] == [
        ("swiglu_step", 5),
        ("swiglu_step", 16),
    ]


@pytest.mark.parametrize("size", [192, 384])
def test_ranks_that_split_a_block_of_scales_get_what_shard_experts_gives(tmp_path, size):
    config = CONFIG | {"hidden_size": size, "moe_intermediate_size": size, "quantization_config": FP8}
    whole = load(write(tmp_path, config, tensors_of(packers.fp8_block, size=size))).experts
    for rank in range(2):
        loaded = load(tmp_path, tp=2, rank=rank).experts
        for name, tensor in shard_experts(whole, rank, 2)._tensors.items():
            assert torch.equal(loaded._tensors[name].float(), tensor.float())


def test_of_a_hub_model_only_the_files_with_the_ranks_tensors_are_downloaded(tmp_path, monkeypatch):
    tensors = tensors_of() | {"model.layers.0.self_attn.q_proj.weight": ones(1)}
    write(tmp_path, CONFIG, tensors, files=len(tensors))
    files = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    downloaded = set()

    def download(name, filename):
        assert name == "publisher/model"
        if not (tmp_path / filename).exists():
            raise EntryNotFoundError(filename)
        downloaded.add(filename)
        return str(tmp_path / filename)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert torch.equal(load("publisher/model", ep=2, rank=1).w2[0], tensors[f"{DOWN}.weight"])
    needed = {file for name, file in files.items() if re.search(r"gate\.weight|experts\.[23]", name)}
    assert downloaded == needed | {"config.json", "model.safetensors.index.json"}


@pytest.mark.parametrize(("packer", "scheme"), [(bf16, None), (packers.awq, GPTQ | {"quant_method": "awq"})])
def test_peak_memory_is_the_ranks_part_and_at_most_one_expert(tmp_path, packer, scheme):
    tensors = tensors_of(packer, size=512)
    config = CONFIG | {"hidden_size": 512, "moe_intermediate_size": 512, "quantization_config": scheme}
    write(tmp_path, config, tensors)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as run:
        layer = load(tmp_path, tp=2, ep=2, rank=3)
    events = sorted(run.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    peak = torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"]).cumsum(0).max()
    part = sum(tensor.nbytes for tensor in layer.state_dict().values())
    expert = sum(tensor.nbytes for name, tensor in tensors.items() if ".experts.0." in name)
    mapped = (tmp_path / "model.safetensors").stat().st_size  # which the profiler counts as allocated
    assert part <= peak - mapped <= part + expert
