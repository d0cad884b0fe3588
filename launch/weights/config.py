"""Reads an MoE layer's description from a Hugging Face config.json, and says what it could not read."""

import itertools
import json
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cute_kernels.specs.matmul import OAI_ALPHA
from launch.arguments.checks import expect_integer
from launch.weights.families import UNKNOWN, Config, Family, Fields, family_of
from launch.weights.schemes import Scheme

SIZES = ("experts", "top_k", "hidden", "intermediate")
DTYPES = {"bf16": "bfloat16", "fp16": "float16", "bfloat16": "bfloat16", "float16": "float16"}

# The keys that configs use for each field, the most specific first.
_KEYS = {
    "experts": "n_routed_experts num_local_experts num_experts moe_num_experts",
    "top_k": "num_experts_per_tok num_experts_per_token experts_per_token top_k_experts moe_k moe_topk "
    "moe_top_k",
    "hidden": "moe_latent_size routed_expert_hidden_size moe_hidden_size d_model hidden_size",
    "intermediate": "moe_intermediate_size expert_intermediate_size expert_ffn_hidden_size "
    "intermediate_size ffn_hidden_size",
    "activation": "mlp_hidden_act hidden_activation hidden_act activation_function",
    "limit": "swiglu_limit",
    "scoring": "scoring_func moe_router_activation_func expert_selection_fn",
    "selection_bias": "use_expert_bias use_routing_bias use_moe_router_bias",
    "renormalize": "norm_topk_prob moe_renormalize",
    "groups": "n_group num_expert_group",
    "top_groups": "topk_group",
    "scale": "routed_scaling_factor moe_routed_scaling_factor moe_router_scaling_factor "
    "router_scaling_factor route_scale",
}
# A shared expert's width is stated, or else is so many times a routed one's.
_SHARED_WIDTHS = (
    "moe_shared_expert_intermediate_size",
    "shared_expert_intermediate_size",
    "share_expert_dim",
    "shared_intermediate_size",
)
_SHARED_COUNTS = ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts")
_SPELLINGS = {
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "swigluoai": "swiglu_oai",
    "sqrtsoftplus": "sqrt_softplus",
}
# The parts of a config that may hold the MoE layers' keys, each within those before it.
_SECTIONS = ("thinker_config", "llm_config", "language_config", "text_config", "ffn_config")
_LIMITS_BY_LAYER = ("swiglu_limits", "expert_swiglu_limit_list")
_MODELOPT_FILE = "hf_quant_config.json"
# What may stand before a layer's name, and after that of its experts, in the name of a down projection.
_LAYER_PREFIXES = ("", "model.", "model.language_model.", "language_model.model.", "backbone.")
_DOWN_PROJECTIONS = ("down_proj", "0.down_proj", "0.w2")


@dataclass
class Reading:
    """What a config says of its commonest MoE layer.

    Attributes:
        fields: Those of the `Model`.
        unsupported: Why the kernels cannot run it, by the field that would have to be replaced.
        cautions: How the model may differ from the fields, in its router or in some of its layers.
    """

    fields: Fields = field(default_factory=dict)
    unsupported: dict[str, str] = field(default_factory=dict)
    cautions: list[str] = field(default_factory=list)

    def commonest(self, what: str, values: list[Any]) -> Any:
        """Returns the value that most layers have, with a caution if there are others."""
        texts = [json.dumps(value) for value in values]
        usual = statistics.mode(texts)
        if others := [text for text in dict.fromkeys(texts) if text != usual]:
            self.cautions.append(f"its layers differ in {what}: {usual} is used, and not {', '.join(others)}")
        return json.loads(usual)


def _json_object(path: Path) -> dict[str, Any]:
    content = json.loads(path.read_bytes())  # given bytes, `json` accepts a BOM
    if not isinstance(content, dict):
        raise ValueError(f"{path.name} does not hold a JSON object")
    return content


def _flattened(config: Config) -> Config:
    for section in _SECTIONS:
        inner = config.get(section) or {}
        config = {**config, **{key: value for key, value in inner.items() if value != ""}}
    return config


def _shared_width(config: Config, routed_width: int) -> int:
    count = next((config[key] for key in _SHARED_COUNTS if config.get(key) is not None), 0)
    return next((config[key] for key in _SHARED_WIDTHS if config.get(key) is not None), count * routed_width)


def _read_keys(config: Config, family: Family, reading: Reading) -> None:
    for name in (*SIZES, "activation", "limit", *family.reads):
        keys = _KEYS[name].split()
        key = next((key for key in keys if config.get(key) is not None), None)
        if key is not None:
            value = config[key]
            reading.fields[name] = reading.commonest(key, value) if isinstance(value, list) else value
        elif name in SIZES:
            raise ValueError(f"it has none of {', '.join(keys)}")
        elif name in family.reads and family is not UNKNOWN and not any(key in config for key in keys):
            reading.cautions.append(f"it has no {' or '.join(keys)}, so its router is not fully known")
    if reading.fields.get("limit") == 0:
        del reading.fields["limit"]
    reading.fields["shared_intermediate"] = _shared_width(config, reading.fields["intermediate"])
    reading.fields |= family.fixed | family.derive(config)
    for name in reading.fields.keys() & {"activation", "scoring"}:
        reading.fields[name] = _SPELLINGS.get(reading.fields[name], reading.fields[name])
    reading.fields["dtype"] = DTYPES.get(config.get("dtype") or config.get("torch_dtype") or "", "bfloat16")


def _note_differences(config: Config, family: Family, reading: Reading) -> None:
    if family.other_step:
        raise ValueError(f"{family.other_step}, which is not supported")
    if family is UNKNOWN:
        reading.cautions.append(
            f"its model_type {config.get('model_type')!r} is unknown, so its router is too: what the config "
            "does not state is taken to be as in Mixtral"
        )
    causes = [f"its {key} is {config[key]}" for key in family.other_router_if if config.get(key)]
    for cause in filter(None, [family.other_router, *causes]):
        reading.cautions.append(f"no Router routes as it does ({cause}), so give its ids to fused_experts")
    if hashed := config.get("num_hash_layers"):
        reading.cautions.append(
            f"its first {hashed} layers take their ids from a table, and not from a Router"
        )
    if family.other_activation:
        reading.unsupported["activation"] = f"its activation is {family.other_activation}"
    if config.get("swiglu_alpha") not in (None, OAI_ALPHA):
        reading.unsupported["activation"] = f"its swiglu_alpha is {config['swiglu_alpha']}, not {OAI_ALPHA}"
    limits: list[float] = next((config[key] for key in _LIMITS_BY_LAYER if config.get(key)), [])
    if clamped := [str(layer) for layer, limit in enumerate(limits) if limit]:
        reading.cautions.append(f"layers {', '.join(clamped)} clamp after the SiLU, which is not supported")


def _scheme_of(config: Config, path: Path) -> Config:
    """Returns the quantisation scheme. ModelOpt's file overrides the config, whose scheme may be older."""
    scheme = dict(config.get("quantization_config") or config.get("compression_config") or {})
    if path.name == "config.json" and (beside := path.with_name(_MODELOPT_FILE)).exists():
        content = _json_object(beside)
        if (modelopt := content.get("quantization", content)).get("quant_algo"):
            scheme |= modelopt
    return scheme | {"expert_dtype": config.get("expert_dtype")} if scheme else {}


def _read_format(config: Config, scheme: Scheme, family: Family, reading: Reading) -> None:
    """Records the commonest format. Unquantised layers are skipped, since they may have no experts."""
    formats, layers = [], config.get("num_hidden_layers", 1)
    expect_integer("num_hidden_layers", layers, 1)
    for layer in range(layers):
        spellings = itertools.product(_LAYER_PREFIXES, family.expert_modules, _DOWN_PROJECTIONS)
        names = [f"{prefix}layers.{layer}.{module}.{matrix}" for prefix, module, matrix in spellings]
        try:
            formats.append(scheme.fields_of(names))
        except ValueError as error:
            reading.unsupported["quant"] = str(error)
    if quantized := [fields for fields in formats if fields]:
        reading.fields |= reading.commonest("their format", quantized)


def read_config(path: Path) -> Reading:
    """Reads a config.json, with the hf_quant_config.json beside it if there is one."""
    config, reading = _flattened(_json_object(path)), Reading()
    family = family_of(config.get("model_type"))
    _read_keys(config, family, reading)
    _note_differences(config, family, reading)
    if scheme := _scheme_of(config, path):
        _read_format(config, Scheme(scheme), family, reading)
    return reading
