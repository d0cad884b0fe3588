"""The MoE layer of a model, without its weights: from a preset, a config.json or explicit sizes."""

import dataclasses
import warnings
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from launch.api.experts import Experts
from launch.api.router import Router
from launch.arguments.checks import expect_choice, expect_integer
from launch.formats import FORMATS, format_named
from launch.problem.shape import LayerShape
from launch.problem.shared import joined
from launch.weights.config import DTYPES, SIZES, read_config
from launch.weights.families import DEEPSEEK, GPT_OSS, LLAMA4, NEMOTRON
from launch.weights.quantize import quantize_experts

DEFAULT_PRESET = "qwen3-30b-a3b"
_FORMAT_FLAGS = ("static", "ue8m0", "smooth", "group_size", "zero_points")


@dataclass(frozen=True)
class Model:
    """One rank's part of a layer. The intermediate sizes are already divided by the tensor parallelism.

    Calls run the router's linear layer and the shared expert only if `block` is set.
    """

    experts: int
    top_k: int
    hidden: int
    intermediate: int
    scoring: str = "softmax"
    renormalize: bool = True
    selection_bias: bool = False
    groups: int = 1
    top_groups: int = 1
    group_scoring: str = "top2"
    scale: float = 1.0
    activation: str = "silu"
    gated: bool = True
    layout: str = "gate_up"
    limit: float | None = None
    bias: bool = False
    weight_on_input: bool = False
    dtype: str = "bfloat16"
    ep: int = 1
    quant: str | None = None
    static: bool = False
    ue8m0: bool = False
    smooth: bool = False
    input_quant: str = "auto"
    group_size: int | None = None
    zero_points: bool = False
    block: bool = False
    round_logits: bool = True
    router_weight_bias: bool = False
    shared_intermediate: int = 0  # or 0 if it has no shared expert
    shared_gate: bool = False

    @cached_property
    def shape(self) -> LayerShape:
        """Returns the key of its table, which has the shared expert if that runs with the routed ones."""
        weights = self.make_experts("meta")._weights()
        if self.shared_model:
            shared = self.shared_model.make_experts("meta")._weights()
            weights = joined(weights, shared, self.top_k, self.shared_gate) or weights
        return weights.shape(self.top_k)

    @cached_property
    def shared_model(self) -> "Model | None":
        """Returns the shared expert as a layer of its own, if calls are to run one."""
        if not (self.block and self.shared_intermediate):
            return None
        return dataclasses.replace(
            self,
            experts=1,
            top_k=1,
            intermediate=self.shared_intermediate,
            groups=1,
            top_groups=1,
            weight_on_input=False,
            ep=1,
            block=False,
        )

    def _normal(self, device: torch.device | str, *size: int) -> torch.Tensor:
        tensor = torch.empty(size, dtype=getattr(torch, self.dtype), device=device)
        return tensor if tensor.is_meta else tensor.normal_(std=size[-1] ** -0.5)

    def make_shared(self, device: torch.device | str) -> dict[str, Any]:
        """Returns the keywords that give a call its shared expert, with random weights."""
        if self.shared_model is None:
            return {}
        gate = self._normal(device, self.hidden) if self.shared_gate else None
        return {"shared_expert": self.shared_model.make_experts(device), "shared_gate": gate}

    def make_experts(self, device: torch.device | str) -> Experts:
        """Returns random weights that keep activations near unit size. The rank holds the first experts."""
        local, rows = self.experts // self.ep, self.intermediate * (2 if self.gated else 1)
        normal = partial(self._normal, device)
        held = [*range(local), *[-1] * (self.experts - local)]
        experts = Experts(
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
        if self.quant is None:
            return experts
        static = torch.full((1,), 2**-5, device=device) if self.static else None
        smooth = torch.rand(local, self.intermediate, device=device) + 0.5 if self.smooth else None
        return quantize_experts(
            experts,
            self.quant,
            ue8m0=self.ue8m0,
            x_scale=static,
            h_scale=static,
            h_smooth=smooth,
            input_quant=self.input_quant,
            group_size=self.group_size,
            zero_points=self.zero_points,
        )

    def make_router(self, device: torch.device | str) -> Router:
        return Router(
            self.top_k,
            scoring=self.scoring,
            renormalize=self.renormalize,
            bias=torch.zeros(self.experts, device=device) if self.selection_bias else None,
            groups=self.groups,
            top_groups=self.top_groups,
            group_scoring=self.group_scoring,
            scale=self.scale,
            weight=self._normal(device, self.experts, self.hidden) if self.block else None,
            weight_bias=self._normal(device, self.experts)
            if self.block and self.router_weight_bias
            else None,
            round_logits=self.round_logits,
        )


PRESETS = {
    "mixtral-8x7b": Model(8, 2, 4096, 14336),
    "qwen3-30b-a3b": Model(128, 8, 2048, 768),
    "qwen3-235b-a22b": Model(128, 8, 4096, 1536),
    "qwen3-next": Model(512, 10, 2048, 512, shared_intermediate=512, shared_gate=True),
    "deepseek-v3": Model(
        256, 8, 7168, 2048, groups=8, top_groups=4, scale=2.5, shared_intermediate=2048, **DEEPSEEK
    ),
    "deepseek-v4-flash": Model(
        256,
        6,
        4096,
        2048,
        "sqrt_softplus",
        selection_bias=True,
        scale=1.5,
        limit=10.0,
        shared_intermediate=2048,
    ),
    "kimi-k2": Model(384, 8, 7168, 2048, scale=2.827, shared_intermediate=2048, **DEEPSEEK),
    "glm-5": Model(256, 8, 6144, 2048, scale=2.5, shared_intermediate=2048, **DEEPSEEK),
    "gpt-oss-120b": Model(128, 4, 2880, 2880, **GPT_OSS),
    "nemotron-3-nano": Model(128, 6, 2688, 1856, scale=2.5, shared_intermediate=3712, **NEMOTRON),
    "gemma-4-26b": Model(128, 8, 2816, 704, activation="gelu_tanh"),
    "llama4-maverick": Model(128, 1, 5120, 8192, shared_intermediate=8192, **LLAMA4),
    "granite-3.1-1b-a400m": Model(32, 8, 1024, 512),
    "kimi-k2.5": Model(
        384, 8, 7168, 2048, scale=2.827, shared_intermediate=2048, **DEEPSEEK, quant="int4", group_size=32
    ),
}
PRESETS |= {
    f"{name}-mxfp4": dataclasses.replace(PRESETS[name], quant="mxfp4")
    for name in ["gpt-oss-120b", "deepseek-v4-flash"]
}


def _check(model: Model) -> None:
    for name in SIZES:
        expect_integer(name, getattr(model, name), 1)
    for flag in _FORMAT_FLAGS:
        if getattr(model, flag) and model.quant is None:
            raise ValueError(f"{flag} needs quant")
    expect_choice("quant", model.quant, (None, *FORMATS))
    expect_choice("input_quant", model.input_quant, format_named(model.quant).input_quants)
    expect_integer("shared_intermediate", model.shared_intermediate, 0)
    model.make_shared("meta")
    model.make_router("meta")._options.check_experts(model.experts)
    model.make_experts("meta")


def _from_config(path: Path, overrides: dict[str, Any]) -> Model:
    try:
        reading = read_config(path)
        for field, cause in reading.unsupported.items():
            if field not in overrides:
                raise ValueError(f"{cause}. That is not supported, but --{field} can replace it")
        model = Model(**reading.fields | overrides)
        _check(model)
    except (OSError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"{path} does not give a usable MoE layer: {error}") from error
    if model.block:
        reading.cautions += [f"{step}, which is left out" for step in reading.block_steps]
        if reading.shared_fields:
            reading.cautions.append(
                f"its shared expert has {reading.shared_fields}, but is run as the others"
            )
    for caution in reading.cautions:
        warnings.warn(f"{path}: {caution}", stacklevel=2)
    return model


def _load(name: str | Path, overrides: dict[str, Any]) -> Model:
    if preset := PRESETS.get(str(name).lower()):
        return dataclasses.replace(preset, **overrides)
    path = Path(name).expanduser()
    if not path.exists():
        raise ValueError(f"model '{name}' is neither a file nor one of the presets: {', '.join(PRESETS)}")
    return _from_config(path / "config.json" if path.is_dir() else path, overrides)


def _largest_share(model: Model, tp: int) -> int:
    """Returns the most of the intermediate size that one of so many ranks gets."""
    form, w2 = format_named(model.quant), model.make_experts("meta")._weights().w2.stored
    return max(sum(map(len, form.columns_of_rank(w2, rank, tp))) for rank in range(tp))


def resolve(
    name: str | Path | None = None, *, tp: int = 1, ep: int = 1, dtype: str | None = None, **overrides: Any
) -> Model:
    """Returns one rank's part of a model. Overrides that are None are ignored; sizes can replace a name."""
    overrides = {field: value for field, value in overrides.items() if value is not None}
    if "quant" in overrides:  # what a config says about its own format no longer holds
        defaults = {name: getattr(Model, name) for name in (*_FORMAT_FLAGS, "input_quant")}
        overrides = defaults | overrides | ({"quant": None} if overrides["quant"] == "none" else {})
    if "shared_intermediate" in overrides and not overrides.get("block"):
        raise ValueError("shared_intermediate is the width of the shared expert, so it needs block")
    missing = [size for size in SIZES if size not in overrides]
    if name is not None or len(missing) == len(SIZES):
        model = _load(name or DEFAULT_PRESET, overrides)
    elif missing:
        raise ValueError(f"without a model, all four sizes are needed; missing: {', '.join(missing)}")
    else:
        model = Model(**overrides)
    _check(model)
    expect_choice("dtype", dtype or model.dtype, DTYPES)
    expect_integer("tp", tp, 1)
    expect_integer("ep", ep, 1)
    if model.experts % ep:
        raise ValueError(f"ep={ep} must divide the {model.experts} experts")
    shared = _largest_share(model.shared_model, tp) if model.shared_model else 0
    return dataclasses.replace(
        model,
        intermediate=_largest_share(model, tp),
        shared_intermediate=shared,
        ep=ep,
        dtype=DTYPES[dtype or model.dtype],
    )
