"""What the code of each kind of model does without its config.json saying so."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

Fields = dict[str, Any]  # of a `Model`
Config = Mapping[str, Any]

SIGMOID: Fields = {"scoring": "sigmoid", "selection_bias": True}
FP32_LOGITS: Fields = {"round_logits": False}
DEEPSEEK: Fields = SIGMOID | FP32_LOGITS
_OPENAI: Fields = {"activation": "swiglu_oai", "bias": True, "router_weight_bias": True}
GPT_OSS: Fields = {**_OPENAI, "layout": "interleaved"}
LLAMA4: Fields = {"scoring": "sigmoid", "renormalize": False, "weight_on_input": True}
NEMOTRON: Fields = {"activation": "relu2", "gated": False, **DEEPSEEK}

_GROUPS = ("groups", "top_groups")
_GROUPED = ("renormalize", "scale", *_GROUPS)
_GATED_SHARED: Fields = {"shared_gate": True}
_ERNIE: Fields = {"selection_bias": True, **FP32_LOGITS}
_SILU: Fields = {"activation": "silu"}
BLOCK_NAMES = ("mlp", "block_sparse_moe", "feed_forward", "ffn", "mixer", "moe")
_USUAL_MODULES = tuple(f"{block}.experts" for block in BLOCK_NAMES)


class Family(NamedTuple):
    """The models that share an MoE block. By default it is Mixtral's: softmax, top-k, and renormalise.

    Attributes:
        fixed: The fields that its code sets, whatever the config says.
        reads: The router's fields that its code takes from the config.
        derive: Returns the fields that follow from the config by a rule of its own.
        other_router: How its router differs from every `Router`.
        other_router_if: The keys that make it differ when they are set.
        other_activation: The activation that it has in place of ours.
        other_step: A step between the experts and their sum, which the kernels lack.
        other_block: Returns a step of its block, outside the routed experts, that `MoeLayer` lacks.
        shared_fixed: The fields in which its shared expert differs from the routed ones.
        expert_modules: What a layer may call its routed experts.
    """

    fixed: Fields = {}  # noqa: RUF012
    reads: tuple[str, ...] = ()
    derive: Callable[[Config], Fields] = lambda _: {}
    other_router: str | None = None
    other_router_if: tuple[str, ...] = ()
    other_activation: str | None = None
    other_step: str | None = None
    other_block: Callable[[Config], str | None] = lambda _: None
    shared_fixed: Fields = {}  # noqa: RUF012
    expert_modules: tuple[str, ...] = _USUAL_MODULES


def _deepseek_v2(config: Config) -> Fields:
    is_grouped = config.get("topk_method") == "group_limited_greedy"
    return {"group_scoring": "max"} if is_grouped else dict.fromkeys(_GROUPS, 1)


def _cohere(config: Config) -> Fields:
    """Its softmax is over the chosen logits, which renormalises them."""
    return {"renormalize": True} if config.get("expert_selection_fn") == "softmax" else {}


def _cohere_block(config: Config) -> str | None:
    averages = config.get("num_shared_experts") and config.get("shared_expert_combination_strategy") != "sum"
    return "it averages the routed and the shared experts' outputs" if averages else None


def _dots3(config: Config) -> Fields:
    if width := config.get("shared_experts_intermediate_size"):
        return {"shared_intermediate": width * config.get("n_shared_experts", 1)}
    return {}


def _shared_as_dense(config: Config) -> Fields:
    """Its shared expert is its dense layers' class, with their width."""
    return {"shared_intermediate": config.get("intermediate_size")}


def _step(config: Config) -> Fields:
    """These keys are from Step's own code."""
    return {
        "round_logits": not config.get("need_fp32_gate"),
        "renormalize": config.get("norm_expert_weight", True),
    }


def _longcat(config: Config) -> Fields:
    return {"router_weight_bias": bool(config.get("router_bias"))}


def _dbrx(config: Config) -> Fields:
    activation = (config.get("ffn_act_fn") or {}).get("name", "silu")
    return {
        "activation": activation,
        "renormalize": config.get("moe_normalize_expert_weights", 1) is not None,
    }


def _nemotron(config: Config) -> Fields:
    return {"activation": config["mlp_hidden_act"]} if "mlp_hidden_act" in config else {}


def _unknown(config: Config) -> Fields:
    """Follows DeepSeek's meaning of `topk_method`, from whose code other models have the key."""
    if config.get("topk_method") == "noaux_tc":
        return {"selection_bias": True}
    return {"group_scoring": "max"} if config.get("topk_method") == "group_limited_greedy" else {}


UNKNOWN = Family(reads=("scoring", "selection_bias", *_GROUPED), derive=_unknown)

_NORM_AFTER_EXPERT = "it normalises each expert's output"
_SHARED_COMPETE = "it normalises the routed and the shared experts' weights together"
_BY_MODEL_TYPES = {
    "mixtral minimax granitemoe granitemoe_swa granitemoehybrid granitemoeshared qwen3_vl_moe": Family(),
    "hunyuan_v1_moe": Family(FP32_LOGITS, derive=_shared_as_dense),
    "jetmoe": Family(other_block=lambda _: "it adds a bias to the experts' sum"),
    "qwen3_5_moe": Family(_GATED_SHARED),
    "qwen2_moe qwen3_next qwen4_exp qwen4_moe": Family(_GATED_SHARED, ("renormalize",)),
    "qwen3_moe qwen3_omni_moe olmoe flex_olmo mellum": Family(reads=("renormalize",)),
    "lara_mini": Family(FP32_LOGITS, ("renormalize",)),
    "deepseek_v3 deepseek_v32 kimi_k2 kimi_linear glm4_moe glm4_moe_lite glm4v_moe glm_moe_dsa glm5_next "
    "axk2 bailing_hybrid beam dots1 exaone_moe mimo_v2_flash minicpm5_moe solar_open": Family(
        DEEPSEEK, _GROUPED
    ),
    "axk1": Family(DEEPSEEK, _GROUPED, other_block=lambda _: "it normalises the experts' sum"),
    "dots3_note": Family(DEEPSEEK, _GROUPED, _dots3),
    "hy_v4 hy_v4_vl": Family(DEEPSEEK, _GROUPED, shared_fixed={"limit": None}),
    "deepseek_v2 deepseek_ocr2 unlimited_ocr": Family(
        {"renormalize": False, **FP32_LOGITS},
        ("scale", *_GROUPS),
        _deepseek_v2,
        other_router_if=("norm_topk_prob",),
    ),
    "deepseek_v4": Family({"selection_bias": True}, ("scoring", "scale")),
    "afmoe": Family(SIGMOID, ("scale",)),
    "hy_v3": Family(DEEPSEEK, ("scale",)),
    "aria": Family(_SILU),
    "cohere2_moe": Family(reads=("scoring", "renormalize"), derive=_cohere, other_block=_cohere_block),
    "dbrx": Family(derive=_dbrx),
    "ernie4_5_moe": Family(_ERNIE),
    "ernie4_5_vl_moe": Family(_ERNIE, other_block=lambda _: "it has a second set of experts, for images"),
    "flint": Family({"scoring": "sigmoid", **FP32_LOGITS}, ("renormalize",)),
    "gpt_oss": Family(GPT_OSS),
    "jamba": Family({"renormalize": False}),
    "laguna": Family(SIGMOID, ("scale",), other_router_if=("moe_router_logit_softcapping",)),
    "lfm2_moe": Family({"scoring": "sigmoid", **_SILU}, ("selection_bias", "renormalize", "scale")),
    "llama4": Family(LLAMA4, derive=_shared_as_dense),
    "longcat_flash": Family(
        {"selection_bias": True, "renormalize": False, **FP32_LOGITS},
        ("scale",),
        _longcat,
        other_router_if=("zero_expert_num",),
    ),
    "minimax_m2": Family(SIGMOID),
    "minimax_m3 minimax_m3_vl": Family({**SIGMOID, "activation": "swiglu_oai"}, ("scale",)),
    "mistral4": Family(reads=_GROUPED),
    "mistral_large4": Family(FP32_LOGITS, ("scale", *_GROUPS)),
    "nemotron_h": Family(NEMOTRON, _GROUPED, _nemotron),
    "openai_privacy_filter": Family(_OPENAI | FP32_LOGITS),
    "step3p5 step3p7": Family({**SIGMOID, **_SILU}, ("scale",), _step, expert_modules=("moe", "mlp.experts")),
    "gemma4 diffusion_gemma": Family(
        other_router="it multiplies each weight by a scale of that expert's",
        expert_modules=("experts", "moe.experts"),
    ),
    "inkling": Family(SIGMOID, ("scale",), other_router=_SHARED_COMPETE),
    "inkling2 inkling2_loop": Family(
        {"selection_bias": True}, ("scoring", "scale"), other_activation="a soft-capped SwiGLU"
    ),
    "kolibri1 kolibri1_1": Family(
        SIGMOID, ("renormalize",), other_router="it adds its bias to the logits, and not to the scores"
    ),
    "phimoe": Family(other_router="it chooses by SparseMixer"),
    "zaya": Family(other_router="it can choose to skip the experts"),
    "ergo muse_spark": Family(other_step=_NORM_AFTER_EXPERT),
}
_FAMILIES = {name: family for names, family in _BY_MODEL_TYPES.items() for name in names.split()}


def family_of(model_type: object) -> Family:
    """Returns the family of a `model_type`, or of its language model's, or else `UNKNOWN`."""
    return _FAMILIES.get(str(model_type).removesuffix("_text"), UNKNOWN)
