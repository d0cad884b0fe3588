"""Small, random models of transformers' own classes."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import launch.integrations.transformers  # noqa: F401

COMMON = {
    "vocab_size": 128,
    "hidden_size": 256,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
SIZES = {
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 128},
    "mixtral": {"num_local_experts": 8},
    "deepseek_v3": {
        "n_routed_experts": 8,
        "moe_intermediate_size": 128,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 0,
        "q_lora_rank": 64,
        "kv_lora_rank": 64,
    },
    "gpt_oss": {"num_local_experts": 8},
    "granitemoe": {"num_local_experts": 8},
}


def experts_in(model):
    return [module for module in model.modules() if hasattr(module, "has_gate")]


def make_model(kind, device, **changes):
    """Its experts add about as much as all else, and often reach gpt-oss's clamps."""
    config = AutoConfig.for_model(kind, **COMMON | SIZES.get(kind, {}) | changes)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, experts_implementation="eager")
    for name, parameter in model.named_parameters():
        if "embed" in name or ("experts" in name and "bias" in name):
            torch.nn.init.normal_(parameter)
        elif ".experts.gate_up" in name:
            torch.nn.init.normal_(parameter, std=0.2)
    return model.to(device).eval()


def prompt(device, tokens=48):
    return torch.randint(1, COMMON["vocab_size"], (2, tokens)).to(device)


def token_errors(actual, expected):
    return ((actual.double() - expected.double()).norm(dim=-1) / expected.double().norm(dim=-1)).flatten()
