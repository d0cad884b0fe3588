"""Writes small random checkpoints, named and packed as their publishers' are. Only experts are quantised.

An engine's own dummy weights give flat logits, which cannot tell a right kernel from a wrong one.
"""

import json
from typing import NamedTuple

import torch
from safetensors.torch import save_file

from launch.formats import format_named
from launch.formats.base import Recipe, Stored

LAYERS, EXPERTS, TOP_K, HIDDEN, INTERMEDIATE, HEADS, HEAD, VOCABULARY = 2, 32, 4, 1024, 512, 8, 128, 2048
OSS_HEAD = 64
STATIC_SCALE = 16 / 448  # for activations up to 16
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
UNQUANTIZED = ["lm_head"] + [
    f"model.layers.{i}.{name}"
    for i in range(LAYERS)
    for name in ["mlp.gate", *(f"self_attn.{projection}" for projection in ATTENTION)]
]

COMMON = {
    "dtype": "bfloat16",
    "num_hidden_layers": LAYERS,
    "num_experts_per_tok": TOP_K,
    "hidden_size": HIDDEN,
    "num_attention_heads": HEADS,
    "num_key_value_heads": HEADS,
    "head_dim": HEAD,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 512,
    "tie_word_embeddings": False,
}
QWEN3 = COMMON | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_experts": EXPERTS,
    "norm_topk_prob": True,
    "moe_intermediate_size": INTERMEDIATE,
}
GLM = COMMON | {
    "architectures": ["Glm4MoeForCausalLM"],
    "model_type": "glm4_moe",
    "n_routed_experts": EXPERTS,
    "n_shared_experts": 1,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
    "norm_topk_prob": True,
    "moe_intermediate_size": INTERMEDIATE,
    "first_k_dense_replace": 0,
    "use_qk_norm": True,
    "num_nextn_predict_layers": 0,
}
GPT_OSS = COMMON | {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "num_local_experts": EXPERTS,
    "intermediate_size": INTERMEDIATE,
    "head_dim": OSS_HEAD,
    "sliding_window": 128,
    "swiglu_limit": 7.0,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_theta": 150000,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 2.0,
        "original_max_position_embeddings": 256,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "truncate": False,
    },
}


def fp8(**fields):
    return {"quant_method": "fp8", "modules_to_not_convert": UNQUANTIZED, **fields}


def compressed(packing, weights, activations=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": packing,
        "config_groups": {"group_0": group},
        "ignore": UNQUANTIZED,
    }


def by_channel(kind):
    element = {"num_bits": 8, "type": kind, "symmetric": True}
    weights, activations = {"strategy": "channel", "dynamic": False}, {"strategy": "token", "dynamic": True}
    return compressed(f"{kind}-quantized", element | weights, element | activations)


def by_group(packing, kind, size, **fields):
    weights = {"num_bits": 4, "type": kind, "strategy": "group", "group_size": size, "symmetric": True}
    return compressed(packing, weights | fields)


class Scheme(NamedTuple):
    config: dict
    quant: str | None = None
    quantization: dict | None = None
    names: tuple = ("weight",)  # of the tensors of a `Stored`
    recipe: Recipe = Recipe()

    @property
    def quantizes_input(self):
        return self.quant is not None and self.quant.startswith(("fp8", "int8"))


SCALED, PACKED = ("weight", "weight_scale"), ("weight_packed", "weight_scale", "weight_zero_point")
SCHEMES = {
    "bf16": Scheme(QWEN3),
    "fp16": Scheme(QWEN3 | {"dtype": "float16"}),
    "shared_expert": Scheme(GLM),
    "fp8_block": Scheme(
        QWEN3,
        "fp8_block",
        fp8(activation_scheme="dynamic", weight_block_size=[128, 128]),
        ("weight", "weight_scale_inv"),
    ),
    "fp8_tensor": Scheme(QWEN3, "fp8_tensor", fp8(activation_scheme="static"), SCALED),
    "fp8_modelopt": Scheme(
        QWEN3, "fp8_tensor", {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": UNQUANTIZED}, SCALED
    ),
    "fp8_channel": Scheme(QWEN3, "fp8_channel", by_channel("float"), SCALED),
    "int8": Scheme(QWEN3, "int8_channel", by_channel("int"), SCALED),
    "int8_sglang": Scheme(
        QWEN3, "int8_channel", {"quant_method": "w8a8_int8", "ignore": UNQUANTIZED}, SCALED
    ),
    "int4": Scheme(QWEN3, "int4", by_group("pack-quantized", "int", 32), PACKED, Recipe(group_size=32)),
    "int4_zero_points": Scheme(
        QWEN3,
        "int4",
        by_group("pack-quantized", "int", 128, symmetric=False),
        PACKED,
        Recipe(zero_points=True),
    ),
    "mxfp4": Scheme(QWEN3, "mxfp4", by_group("mxfp4-pack-quantized", "float", 32), PACKED),
    "mxfp4_plain": Scheme(QWEN3, "mxfp4", {"quant_method": "mxfp4"}, SCALED),  # as DeepSeek-V4's is held
    "nvfp4": Scheme(
        QWEN3,
        "nvfp4",
        by_group("nvfp4-pack-quantized", "float", 16, strategy="tensor_group"),
        (*PACKED, "weight_global_scale"),
    ),
    "nvfp4_modelopt": Scheme(
        QWEN3,
        "nvfp4",
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": UNQUANTIZED},
        (*SCALED, None, "weight_scale_2"),
    ),
    "gpt_oss": Scheme(GPT_OSS, "mxfp4", {"quant_method": "mxfp4"}),
}


def linear(*shape):
    return (torch.randn(shape) / shape[-1] ** 0.5).bfloat16()


def quantized(weights, scheme):
    """Returns `[E, rows, columns]` matrices as a `Stored`, each quantised alone."""
    rows, columns = weights.shape[1:]
    sizes = 0.5 + torch.rand(len(weights), rows // 64 + 1, columns // 64 + 1)  # so that scales differ
    weights = weights * sizes.repeat_interleave(64, 1).repeat_interleave(64, 2)[:, :rows, :columns]
    if scheme.quant is None:
        return Stored(weights.bfloat16())
    return format_named(scheme.quant).quantize(weights, None, scheme.recipe, torch.bfloat16)


def dequantized(stored, scheme):
    form = format_named(scheme.quant)
    parts = [Stored(*(None if part is None else part[e] for part in stored)) for e in range(len(stored.data))]
    return torch.stack([form.dequantize(part, None, torch.float32) for part in parts])


def as_published(stored, expert, scheme):
    """Returns one expert's matrix, by the endings of its tensors' names."""
    tensors = {
        name: part[expert].clone()
        for name, part in zip(scheme.names, stored, strict=False)
        if part is not None
    }
    match scheme.quant:
        case "fp8_tensor":
            tensors["input_scale"] = torch.tensor(STATIC_SCALE)
        case "fp8_channel" | "int8_channel":
            tensors["weight_scale"] = tensors["weight_scale"][:, None]
        case "int4":
            rows, row_bytes = stored.data.shape[1:]
            tensors["weight_packed"] = tensors["weight_packed"].view(torch.int32)
            tensors["weight_shape"] = torch.tensor([rows, 2 * row_bytes])
        case "mxfp4":
            tensors["weight_scale"] = tensors["weight_scale"].view(torch.uint8)
        case "nvfp4" if "weight_global_scale" in tensors:
            tensors["weight_global_scale"] = 1 / tensors["weight_global_scale"].reshape(1)
        case "nvfp4":
            tensors["input_scale"] = torch.tensor(STATIC_SCALE / 6)
    return tensors


def expert_matrices(scheme, intermediate=INTERMEDIATE, experts=EXPERTS, hidden=HIDDEN):
    """Returns the `Stored` of each projection of a layer's experts."""
    shapes = {"gate_proj": (intermediate, hidden), "up_proj": (intermediate, hidden)}
    shapes["down_proj"] = (hidden, intermediate)
    return {name: quantized(linear(experts, *shape), scheme) for name, shape in shapes.items()}


def expert_tensors(matrices, scheme):
    """Returns a layer's experts by their names after "experts."."""
    return {
        f"{expert}.{projection}.{ending}": tensor
        for projection, stored in matrices.items()
        for expert in range(len(stored.data))
        for ending, tensor in as_published(stored, expert, scheme).items()
    }


def oss_layer(scheme):
    tensors = {"self_attn.sinks": torch.randn(HEADS).bfloat16()}
    shapes = dict.fromkeys(ATTENTION, (HEADS * OSS_HEAD, HIDDEN)) | {"o_proj": (HIDDEN, HEADS * OSS_HEAD)}
    shapes = {f"self_attn.{name}": shape for name, shape in shapes.items()} | {
        "mlp.router": (EXPERTS, HIDDEN)
    }
    for name, shape in shapes.items():
        tensors |= {f"{name}.weight": linear(*shape), f"{name}.bias": linear(shape[0])}
    for name, shape in [("gate_up_proj", (2 * INTERMEDIATE, HIDDEN)), ("down_proj", (HIDDEN, INTERMEDIATE))]:
        stored = quantized(linear(EXPERTS, *shape), scheme)
        tensors[f"mlp.experts.{name}_blocks"] = stored.data.unflatten(2, (-1, 16))
        tensors[f"mlp.experts.{name}_scales"] = stored.scales.view(torch.uint8)
        tensors[f"mlp.experts.{name}_bias"] = (torch.randn(EXPERTS, shape[0]) / 4).bfloat16()
    return tensors


def qwen_or_glm_layer(scheme, expanded):
    tensors = {f"self_attn.{name}.weight": linear(HIDDEN, HIDDEN) for name in ATTENTION}
    tensors |= {f"self_attn.{name}_norm.weight": torch.ones(HEAD).bfloat16() for name in "qk"}
    tensors["mlp.gate.weight"] = linear(EXPERTS, HIDDEN)
    matrices = expert_matrices(scheme)
    if expanded:
        matrices = {name: Stored(dequantized(stored, scheme).bfloat16()) for name, stored in matrices.items()}
    experts = expert_tensors(matrices, SCHEMES["bf16"] if expanded else scheme)
    tensors |= {f"mlp.experts.{name}": tensor for name, tensor in experts.items()}
    if scheme.config is GLM:
        tensors["mlp.gate.e_score_correction_bias"] = torch.randn(EXPERTS) / 10
        for name, stored in expert_matrices(scheme, experts=1).items():
            tensors[f"mlp.shared_experts.{name}.weight"] = stored.data[0]
    return tensors


def write(folder, name, expanded=False):
    """Writes the checkpoint of a scheme, or if `expanded`, its values in bf16. Returns its folder."""
    torch.manual_seed(0)
    scheme, folder = SCHEMES[name], folder / (f"{name}_expanded" if expanded else name)
    tensors = {
        "model.embed_tokens.weight": torch.randn(VOCABULARY, HIDDEN).bfloat16(),
        "model.norm.weight": torch.ones(HIDDEN).bfloat16(),
        "lm_head.weight": linear(VOCABULARY, HIDDEN),
    }
    for index in range(LAYERS):
        layer = oss_layer(scheme) if scheme.config is GPT_OSS else qwen_or_glm_layer(scheme, expanded)
        for norm in ["input_layernorm", "post_attention_layernorm"]:
            layer[f"{norm}.weight"] = torch.ones(HIDDEN).bfloat16()
        tensors |= {f"model.layers.{index}.{key}": tensor for key, tensor in layer.items()}
    is_quantized = scheme.quantization and not expanded
    folder.mkdir(parents=True)
    config = scheme.config | ({"quantization_config": scheme.quantization} if is_quantized else {})
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder
