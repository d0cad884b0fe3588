"""Small checkpoints, which transformers names and saves, and whose experts a packer may then replace."""

import functools
import json
import re
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

EXPERTS, HIDDEN, INTERMEDIATE, LAYER = 4, 256, 256, 1
COMMON = {
    "vocab_size": 16,
    "hidden_size": HIDDEN,
    "intermediate_size": INTERMEDIATE,
    "num_hidden_layers": LAYER + 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
LOCAL = {"num_local_experts": EXPERTS}
ROUTED = {"n_routed_experts": EXPERTS, "moe_intermediate_size": INTERMEDIATE}
QWEN = {"num_experts": EXPERTS, "moe_intermediate_size": INTERMEDIATE, "mlp_only_layers": [0]}
GROUPED = ROUTED | {"n_group": 2, "topk_group": 1, "routed_scaling_factor": 2.5}
MODELS = {
    "mixtral": LOCAL,
    "qwen3_moe": QWEN | {"norm_topk_prob": True},
    "qwen2_moe": QWEN | {"shared_expert_intermediate_size": 2 * INTERMEDIATE, "norm_topk_prob": True},
    "glm4_moe": GROUPED | {"first_k_dense_replace": LAYER},
    "granitemoeshared": LOCAL | {"shared_intermediate_size": INTERMEDIATE},
    "gpt_oss": LOCAL | {"swiglu_limit": 7.0},
    "llama4_text": LOCAL | {"num_experts_per_tok": 1, "intermediate_size_mlp": 16},
    "nemotron_h": GROUPED | {
        "moe_shared_expert_intermediate_size": 2 * INTERMEDIATE, "layers_block_type": ["attention", "moe"],
    },
    "deepseek_v4": ROUTED | {
        "mlp_layer_types": ["hash_moe", "moe"], "layer_types": ["sliding_attention"] * 2, "swiglu_limit": 1.0,
        "q_lora_rank": 16, "o_lora_rank": 16, "o_groups": 1, "num_key_value_heads": 1,
    },
}  # fmt: skip
IN_LAYER = re.compile(rf"layers\.{LAYER}\.")
ROUTED_ONLY, WITH_SHARED = r"\.experts\.", r"experts?\."


@functools.cache
@torch.no_grad()
def saved(kind):
    """Returns a random model's config and tensors, as `save_pretrained` writes them."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(kind, **COMMON | MODELS[kind]), dtype=torch.bfloat16
    )
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and IN_LAYER.search(name):
            tensor.normal_(std=HIDDEN**-0.5)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        tensors = {name: t.clone() for name, t in load_file(Path(folder, "model.safetensors")).items()}
        return json.loads(Path(folder, "config.json").read_text()), tensors


def packed(tensors, packers):
    """Returns the tensors with the matrices that a pattern finds replaced, and also with those as values."""
    torch.manual_seed(0)
    stored, values = dict(tensors), dict(tensors)
    for name, weight in tensors.items():
        packer = next((packer for pattern, packer in packers.items() if re.search(pattern, name)), None)
        if packer is None or weight.dim() == 1 or "bias" in name or not IN_LAYER.search(name):
            continue
        del stored[name]
        if weight.dim() == 2:
            parts, values[name] = packer(weight.shape)
            stored |= {name.removesuffix("weight") + ending: part for ending, part in parts.items()}
            continue
        # Llama 4's and gpt-oss's stacks are transposed, except when gpt-oss's are packed.
        each, matrices = zip(*(packer(matrix.T.shape) for matrix in weight), strict=True)
        values[name] = torch.stack(matrices).mT
        for ending in each[0]:
            stack = torch.stack([parts[ending] for parts in each])
            is_transposed = "blocks" not in each[0] and stack.dim() == 3
            stored[f"{name}_{ending}".removesuffix("_weight")] = stack.mT if is_transposed else stack
    return stored, values


@torch.no_grad()
def output_of_transformers(folder, x):
    """Returns the output of the block that transformers loads from the folder, in fp32."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    layer = next(module for name, module in model.named_modules() if name.endswith(f"layers.{LAYER}"))
    names = ["mlp", "block_sparse_moe", "shared_mlp", "feed_forward", "mixer"]
    outputs = [getattr(layer, name)(x.float()[None].clone()) for name in names if hasattr(layer, name)]
    return sum((y[0] if isinstance(y, tuple) else y).view(x.shape) for y in outputs)
