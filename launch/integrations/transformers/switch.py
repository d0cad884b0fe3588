"""Acts when a model selects "cute_moe": patches Llama 4, and refuses a model that would never call it."""

import functools
from typing import Any

from launch.integrations.transformers import experts, llama4


def _check_is_reached(model: Any) -> None:
    """Raises if the model has experts and none calls the implementation. A vision tower is exempt."""
    routed = [
        module
        for name, module in model.named_modules()
        if name.endswith(".experts") or type(module).__name__.endswith("Experts")
    ]
    if routed and not any(map(experts.has_hook, routed)) and "Vision" not in type(model).__name__:
        raise ValueError(
            f"{experts.NAME} cannot run {type(model).__name__}: its {type(routed[0]).__name__} "
            "does not call the experts implementation"
        )


def _check_can_leave(model: Any, implementation: str | None) -> None:
    if implementation not in (None, experts.NAME) and any(map(experts.is_packed, model.modules())):
        raise ValueError(
            f"{type(model).__name__}'s experts were loaded packed, and only {experts.NAME} can run them; "
            f"load it again with experts_implementation={implementation!r}"
        )


def _switch(model: Any, implementation: str | None) -> None:
    if implementation is not None:
        llama4.switch(model, implementation)
    if implementation == experts.NAME:
        _check_is_reached(model)
        experts.track(model)


def watch(base: Any, quantizer: Any) -> None:
    """Extends the methods of `PreTrainedModel` and `HfQuantizer` that change which experts a model runs."""
    post_init, set_implementation = base.post_init, base.set_experts_implementation
    preprocess = quantizer.preprocess_model

    @functools.wraps(post_init)
    def after_init(model: Any) -> None:
        post_init(model)
        if model.config._experts_implementation == experts.NAME:
            _switch(model, experts.NAME)

    @functools.wraps(set_implementation)
    def around_setting(model: Any, experts_implementation: str | dict[str, str]) -> None:
        asked = experts_implementation
        implementation = asked.get("text_config", asked.get("")) if isinstance(asked, dict) else asked
        _check_can_leave(model, implementation)
        set_implementation(model, asked)
        _switch(model, implementation)

    @functools.wraps(preprocess)
    def after_replacing(self: Any, model: Any, *arguments: Any, **keywords: Any) -> None:
        preprocess(self, model, *arguments, **keywords)
        if model.config.get_text_config(decoder=True)._experts_implementation == experts.NAME:
            _check_is_reached(model)

    base.post_init, base.set_experts_implementation = after_init, around_setting
    quantizer.preprocess_model = after_replacing
