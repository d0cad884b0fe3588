"""Reads an MoE layer's description from a Hugging Face config.json, and says what it could not read."""

import itertools
import json
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cute_kernels.specs.matmul import OAI_ALPHA, SITU_GATE_BOUND, SITU_UP_BOUND
from launch.arguments.checks import expect_flag, expect_integer
from launch.weights.families import UNKNOWN, Config, Family, Fields, family_of
from launch.weights.schemes import Scheme

SIZES = ("experts", "top_k", "hidden", "intermediate")
DTYPES = {"bf16": "bfloat16", "fp16": "float16", "bfloat16": "bfloat16", "float16": "float16"}
CONFIG_FILE, MODELOPT_FILE = "config.json", "hf_quant_config.json"

_LATENT_WIDTHS = "moe_latent_size routed_expert_hidden_size moe_hidden_size"
# The keys that configs use for each field, the most specific first.
_KEYS = {
    "experts": "n_routed_experts num_local_experts num_experts moe_num_experts",
    "top_k": "num_experts_per_tok num_experts_per_token experts_per_token top_k_experts moe_k moe_topk "
    "moe_top_k",
    "hidden": f"{_LATENT_WIDTHS} d_model hidden_size",
    "intermediate": "moe_intermediate_size expert_intermediate_size expert_ffn_hidden_size "
    "intermediate_size ffn_hidden_size",
    "activation": "mlp_hidden_act hidden_activation hidden_act activation_function",
    "limit": "swiglu_limit",
    "scoring": "scoring_func score_func moe_router_activation_func moe_router_activation expert_selection_fn",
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
    "share_expert_dims",
    "shared_intermediate_size",
)
_SHARED_COUNTS = ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts")
_SPELLINGS = {
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "swigluoai": "swiglu_oai",
    "swiglustep": "swiglu_step",
    "sqrtsoftplus": "sqrt_softplus",
}
# The parts of a config that may hold the MoE layers' keys, each within those before it.
_SECTIONS = ("thinker_config", "llm_config", "language_config", "text_config", "ffn_config")
_LIMITS_BY_LAYER = ("swiglu_limits", "expert_swiglu_limit_list")
_SHARED_LIMITS_BY_LAYER = ("swiglu_limits_shared", "share_expert_swiglu_limit_list")
# The activations' constants, which the kernels have built in.
_CONSTANTS = {
    "swiglu_alpha": OAI_ALPHA,
    "activation_situ_beta": SITU_GATE_BOUND,
    "activation_situ_linear_beta": SITU_UP_BOUND,
}
# What may stand before a layer's name, and after that of its experts, in the name of a down projection.
_LAYER_PREFIXES = ("", "model.", "model.language_model.", "language_model.model.", "backbone.")
_DOWN_PROJECTIONS = ("down_proj", "0.down_proj", "0.w2")


@dataclass
class Reading:
    """What a config says of one MoE layer.

    Attributes:
        layer: The layer's index, or None for the commonest layer.
        fields: Those of the `Model`.
        shared_fields: Those in which the shared expert's activation differs from the routed ones'.
        scheme: The formats of its matrices.
        unsupported: Why the kernels cannot run it, by the field that would have to be replaced.
        cautions: How the model may differ from the fields, in its router or in some of its layers.
        block_steps: What its block does around the routed experts, and `MoeLayer` does not.
    """

    layer: int | None = None
    fields: Fields = field(default_factory=dict)
    shared_fields: Fields = field(default_factory=dict)
    scheme: Scheme = field(default_factory=lambda: Scheme({}))
    unsupported: dict[str, str] = field(default_factory=dict)
    cautions: list[str] = field(default_factory=list)
    block_steps: list[str] = field(default_factory=list)

    def commonest(self, what: str, values: list[Any]) -> Any:
        """Returns the value that most layers have, with a caution if there are others."""
        texts = [json.dumps(value) for value in values]
        usual = statistics.mode(texts)
        if others := [text for text in dict.fromkeys(texts) if text != usual]:
            self.cautions.append(f"its layers differ in {what}: {usual} is used, and not {', '.join(others)}")
        return json.loads(usual)

    def of_layer(self, key: str, value: Any) -> Any:
        """Returns this layer's part of a key's value, which may list one for each layer."""
        if not isinstance(value, list):
            return value
        if self.layer is None or self.layer >= len(value):
            return self.commonest(key, value)
        return value[self.layer]


def json_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # given bytes, `json` accepts a BOM
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path.name} is cut off, or is not JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path.name} does not hold a JSON object")
    return content


def _flattened(config: Config) -> Config:
    for section in _SECTIONS:
        inner = config.get(section) or {}
        config = {**config, **{key: value for key, value in inner.items() if value != ""}}
    return config


def _first_key(config: Config, keys: Iterable[str]) -> str | None:
    """Returns the first of the keys that has a value."""
    return next((key for key in keys if config.get(key) is not None), None)


def _shared_width(config: Config, routed_width: int) -> int:
    if key := _first_key(config, _SHARED_WIDTHS):
        return config[key]
    if key := _first_key(config, _SHARED_COUNTS):
        expect_integer(key, config[key], 0)
        return config[key] * routed_width
    return 0


def _read_keys(config: Config, family: Family, reading: Reading) -> None:
    for name in (*SIZES, "activation", "limit", *family.reads):
        keys = _KEYS[name].split()
        if key := _first_key(config, keys):
            reading.fields[name] = reading.of_layer(key, config[key])
        elif name in SIZES:
            raise ValueError(f"it has none of {', '.join(keys)}")
        elif any(key in config for key in keys):
            if name == "renormalize":  # models take null for false
                reading.fields[name] = False
        elif name in family.reads and family is not UNKNOWN:
            reading.cautions.append(f"it has no {' or '.join(keys)}, so its router is not fully known")
    for name in SIZES:
        expect_integer(name, reading.fields[name], 1)
    expect_flag("selection_bias", reading.fields.get("selection_bias", False))
    if reading.fields.get("limit") == 0:
        del reading.fields["limit"]
    reading.fields["shared_intermediate"] = _shared_width(config, reading.fields["intermediate"])
    reading.fields |= family.fixed | family.derive(config)
    expect_integer("shared_intermediate", reading.fields["shared_intermediate"], 0)
    for name in reading.fields.keys() & {"activation", "scoring"}:
        reading.fields[name] = _SPELLINGS.get(reading.fields[name], reading.fields[name])
    reading.fields["dtype"] = DTYPES.get(config.get("dtype") or config.get("torch_dtype") or "", "bfloat16")


def _read_limits(config: Config, family: Family, reading: Reading) -> None:
    """Records the limits that Step and Bailing list for each layer, and apply after the SiLU."""
    plain = {"activation": reading.fields.get("activation", "silu"), "limit": reading.fields.get("limit")}

    def activation_by(keys: Iterable[str]) -> Fields:
        key = next((key for key in keys if config.get(key)), None)
        if key is None or not (limit := reading.of_layer(key, config[key])):
            return plain
        if plain["activation"] not in ("silu", "swiglu_step"):
            reading.unsupported["activation"] = f"its {key} clamps {plain['activation']}, and not silu"
        return {"activation": "swiglu_step", "limit": limit}

    routed = activation_by(_LIMITS_BY_LAYER)
    shared = activation_by(_SHARED_LIMITS_BY_LAYER) | family.shared_fixed
    reading.fields |= routed
    if reading.fields["shared_intermediate"] and shared != routed:
        reading.shared_fields = shared


def _note_differences(config: Config, family: Family, reading: Reading) -> None:
    if family.other_step:
        raise ValueError(f"{family.other_step}, which is not supported")
    if family is UNKNOWN:
        reading.cautions.append(
            f"its model_type {config.get('model_type')!r} is unknown, so its router is too"
        )
    causes = [f"its {key} is {config[key]}" for key in family.other_router_if if config.get(key)]
    if key := _first_key(config, _KEYS["scoring"].split()):
        stated, known = _SPELLINGS.get(config[key], config[key]), reading.fields.get("scoring", "softmax")
        if stated != known:
            reading.cautions.append(f"its {key} is {stated!r}, but its model_type scores by {known}")
    for cause in filter(None, [family.other_router, *causes]):
        reading.cautions.append(f"no Router routes as it does ({cause}), so give its ids to fused_experts")
    hashed = config.get("num_hash_layers") or (config.get("mlp_layer_types") or []).count("hash_moe")
    if hashed > (reading.layer or 0):
        reading.cautions.append(
            f"its first {hashed} layers take their ids from a table, and not from a Router"
        )
    if family.other_activation:
        reading.unsupported["activation"] = f"its activation is {family.other_activation}"
    for key, constant in _CONSTANTS.items():
        is_needed = "situ" in key and reading.fields.get("activation") == "situ"
        if (is_needed or config.get(key) is not None) and config.get(key) != constant:
            reading.unsupported["activation"] = f"its {key} is {config.get(key)}, not {constant}"


def _note_block_steps(config: Config, family: Family, reading: Reading) -> None:
    if step := family.other_block(config):
        reading.block_steps.append(step)
    if key := _first_key(config, _LATENT_WIDTHS.split()):
        reading.block_steps.append(
            f"it projects its routed experts' input to a {key} of {config[key]}, and their sum back"
        )
        reading.fields["shared_intermediate"] = 0  # which has the model's width, and so is another layer


def _scheme_of(config: Config, path: Path) -> Config:
    """Returns the quantisation scheme. ModelOpt's file overrides the config, whose scheme may be older."""
    scheme = dict(config.get("quantization_config") or config.get("compression_config") or {})
    if path.name == CONFIG_FILE and (beside := path.with_name(MODELOPT_FILE)).exists():
        content = json_object(beside)
        if (modelopt := content.get("quantization", content)).get("quant_algo"):
            scheme |= modelopt
    return scheme | {"expert_dtype": config.get("expert_dtype")} if scheme else {}


def _read_format(config: Config, family: Family, reading: Reading) -> None:
    """Records the commonest format. Unquantised layers are skipped, since they may have no experts."""
    formats, layers = [], config.get("num_hidden_layers", 1)
    expect_integer("num_hidden_layers", layers, 1)
    for layer in range(layers) if reading.layer is None else [reading.layer]:
        spellings = itertools.product(_LAYER_PREFIXES, family.expert_modules, _DOWN_PROJECTIONS)
        names = [f"{prefix}layers.{layer}.{module}.{matrix}" for prefix, module, matrix in spellings]
        try:
            formats.append(reading.scheme.fields_of(names))
        except ValueError as error:
            reading.unsupported["quant"] = str(error)
    if quantized := [fields for fields in formats if fields]:
        reading.fields |= reading.commonest("their format", quantized)


def read_config(path: Path, layer: int | None = None) -> Reading:
    """Reads a config.json, with the hf_quant_config.json beside it if there is one."""
    config, reading = _flattened(json_object(path)), Reading(layer)
    family = family_of(config.get("model_type"))
    _read_keys(config, family, reading)
    _note_differences(config, family, reading)
    _note_block_steps(config, family, reading)
    _read_limits(config, family, reading)
    if scheme := _scheme_of(config, path):
        reading.scheme = Scheme(scheme)
        _read_format(config, family, reading)
    return reading
