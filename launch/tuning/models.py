"""The MoE layer of a model, without its weights: from a preset, a config.json or explicit sizes."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from cute_kernels.specs.base import VECTOR
from launch.experts import Experts
from launch.planning.operand import expect_choice, expect_integer, operands_of
from launch.planning.tactic import LayerShape
from launch.planning.weights import check_weights
from launch.router import Router

DEFAULT_PRESET = "qwen3-30b-a3b"
SIZES = ("experts", "top_k", "hidden", "intermediate")
_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "bfloat16": "bfloat16", "float16": "float16"}


@dataclass(frozen=True)
class Model:
    """One rank's part of a layer. `intermediate` is already divided by the tensor parallelism."""

    experts: int
    top_k: int
    hidden: int
    intermediate: int
    scoring: str = "softmax"
    renormalize: bool = True
    selection_bias: bool = False
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0
    activation: str = "silu"
    gated: bool = True
    layout: str = "gate_up"
    limit: float | None = None
    bias: bool = False
    weight_on_input: bool = False
    dtype: str = "bfloat16"
    ep: int = 1

    @property
    def shape(self) -> LayerShape:
        experts = self.make_experts("meta")
        return check_weights(operands_of(experts._tensors), experts._options, self.top_k)

    def make_experts(self, device: torch.device | str) -> Experts:
        """Random weights that keep activations near unit size. The rank holds the first experts."""
        local, rows = self.experts // self.ep, self.intermediate * (2 if self.gated else 1)

        def normal(*size: int) -> torch.Tensor:
            tensor = torch.empty(size, dtype=getattr(torch, self.dtype), device=device)
            return tensor if tensor.is_meta else tensor.normal_(std=size[-1] ** -0.5)

        held = [*range(local), *[-1] * (self.experts - local)]
        return Experts(
            normal(local, rows, self.hidden),
            normal(local, self.hidden, self.intermediate),
            b13=normal(local, rows) if self.bias else None,
            b2=normal(local, self.hidden) if self.bias else None,
            activation=self.activation,
            gated=self.gated,
            layout=self.layout,
            limit=self.limit,
            weight_on_input=self.weight_on_input,
            expert_map=torch.tensor(held, dtype=torch.int32, device=device) if self.ep > 1 else None,
        )

    def make_router(self, device: torch.device | str) -> Router:
        return Router(
            self.top_k,
            scoring=self.scoring,
            renormalize=self.renormalize,
            bias=torch.zeros(self.experts, device=device) if self.selection_bias else None,
            groups=self.groups,
            top_groups=self.top_groups,
            scale=self.scale,
        )


_SIGMOID: dict[str, Any] = {"scoring": "sigmoid", "selection_bias": True}
_GPT_OSS: dict[str, Any] = {"activation": "swiglu_oai", "layout": "interleaved", "bias": True}
_LLAMA4: dict[str, Any] = {"scoring": "sigmoid", "renormalize": False, "weight_on_input": True}
_NEMOTRON: dict[str, Any] = {"activation": "relu2", "gated": False, **_SIGMOID}

PRESETS = {
    "mixtral-8x7b": Model(8, 2, 4096, 14336),
    "qwen3-30b-a3b": Model(128, 8, 2048, 768),
    "qwen3-235b-a22b": Model(128, 8, 4096, 1536),
    "qwen3-next": Model(512, 10, 2048, 512),
    "deepseek-v3": Model(256, 8, 7168, 2048, groups=8, top_groups=4, scale=2.5, **_SIGMOID),
    "deepseek-v4-flash": Model(
        256, 6, 4096, 2048, "sqrt_softplus", selection_bias=True, scale=1.5, limit=10.0
    ),
    "kimi-k2": Model(384, 8, 7168, 2048, scale=2.827, **_SIGMOID),
    "glm-5": Model(256, 8, 6144, 2048, scale=2.5, **_SIGMOID),
    "gpt-oss-120b": Model(128, 4, 2880, 2880, **_GPT_OSS),
    "nemotron-3-nano": Model(128, 6, 2688, 1856, scale=2.5, **_NEMOTRON),
    "gemma-4-26b": Model(128, 8, 2816, 704, activation="gelu_tanh"),
    "llama4-maverick": Model(128, 1, 5120, 8192, **_LLAMA4),
    "granite-3.1-1b-a400m": Model(32, 8, 1024, 512),
}

# What a family's code does without its config saying so, by the start of `model_type`.
_FAMILIES = {
    "gpt_oss": _GPT_OSS,
    "llama4": _LLAMA4,
    "nemotron_h": _NEMOTRON,
    **dict.fromkeys(["deepseek_v3", "glm4_moe", "glm_moe", "kimi_k2"], _SIGMOID),
}
# The names that configs use for each field, the most specific first.
_CONFIG_NAMES = {
    "experts": ["n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts"],
    "top_k": ["num_experts_per_tok", "num_experts_per_token", "experts_per_token", "top_k_experts", "moe_k"],
    "hidden": ["moe_latent_size", "hidden_size"],
    "intermediate": ["moe_intermediate_size", "expert_intermediate_size", "intermediate_size"],
    "scoring": ["scoring_func"],
    "renormalize": ["norm_topk_prob"],
    "groups": ["n_group"],
    "top_groups": ["topk_group"],
    "scale": ["routed_scaling_factor"],
    "activation": ["mlp_hidden_act", "hidden_activation", "hidden_act"],
    "limit": ["swiglu_limit"],
}
_CONFIG_SPELLINGS = {
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "sqrtsoftplus": "sqrt_softplus",
}


def _from_config(config: object) -> Model:
    if not isinstance(config, dict):
        raise ValueError("it does not hold a JSON object")
    config = {**config, **(config.get("text_config") or {})}
    fields: dict[str, Any] = {}
    for field, names in _CONFIG_NAMES.items():
        value = next((config[name] for name in names if config.get(name) is not None), None)
        if value is not None:
            fields[field] = _CONFIG_SPELLINGS.get(value, value) if isinstance(value, str) else value
        elif field in SIZES:
            raise ValueError(f"it has none of {', '.join(names)}")
    if config.get("topk_method") == "noaux_tc":
        fields["selection_bias"] = True
    if fields.get("limit") == 0:
        del fields["limit"]
    for family, implied in _FAMILIES.items():
        if str(config.get("model_type")).startswith(family):
            fields |= implied
    return Model(
        **fields, dtype=_DTYPES.get(config.get("dtype") or config.get("torch_dtype") or "", "bfloat16")
    )


def _check(model: Model) -> None:
    for name in SIZES:
        expect_integer(name, getattr(model, name), 1)
    model.make_router("meta")._options.check_experts(model.experts)
    model.make_experts("meta")


def _load(name: str | Path) -> Model:
    if preset := PRESETS.get(str(name).lower()):
        return preset
    path = Path(name).expanduser()
    if not path.exists():
        raise ValueError(f"model '{name}' is neither a file nor one of the presets: {', '.join(PRESETS)}")
    path = path / "config.json" if path.is_dir() else path
    try:
        model = _from_config(json.loads(path.read_bytes()))  # given bytes, `json` accepts a BOM
        _check(model)
    except (OSError, ValueError, TypeError) as error:
        raise ValueError(f"{path} is not a usable config of an MoE model: {error}") from error
    return model


def resolve(
    name: str | Path | None = None, *, tp: int = 1, ep: int = 1, dtype: str | None = None, **overrides: Any
) -> Model:
    """One rank's part of a model. Overrides that are None are ignored; with no name, sizes stand alone."""
    overrides = {field: value for field, value in overrides.items() if value is not None}
    missing = [size for size in SIZES if size not in overrides]
    if name is not None or len(missing) == len(SIZES):
        model = dataclasses.replace(_load(name or DEFAULT_PRESET), **overrides)
    elif missing:
        raise ValueError(f"without a model, all four sizes are needed; missing: {', '.join(missing)}")
    else:
        model = Model(**overrides)
    _check(model)
    expect_choice("dtype", dtype or model.dtype, _DTYPES)
    expect_integer("tp", tp, 1)
    expect_integer("ep", ep, 1)
    if model.intermediate % (VECTOR * tp):
        raise ValueError(f"tp={tp} must split I={model.intermediate} into equal multiples of {VECTOR}")
    if model.experts % ep:
        raise ValueError(f"ep={ep} must divide the {model.experts} experts")
    return dataclasses.replace(
        model, intermediate=model.intermediate // tp, ep=ep, dtype=_DTYPES[dtype or model.dtype]
    )
