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


def _switch(model: Any, implementation: str | None) -> None:
    if implementation is not None:
        llama4.switch(model, implementation)
    if implementation == experts.NAME:
        _check_is_reached(model)
        experts.track(model)


def watch(base: Any) -> None:
    """Extends the two methods of `PreTrainedModel` after which a model has a new implementation."""
    post_init, set_implementation = base.post_init, base.set_experts_implementation

    @functools.wraps(post_init)
    def after_init(model: Any) -> None:
        post_init(model)
        if model.config._experts_implementation == experts.NAME:
            _switch(model, experts.NAME)

    @functools.wraps(set_implementation)
    def after_setting(model: Any, experts_implementation: str | dict[str, str]) -> None:
        set_implementation(model, experts_implementation)
        by_config = experts_implementation
        _switch(
            model,
            by_config.get("text_config", by_config.get("")) if isinstance(by_config, dict) else by_config,
        )

    base.post_init, base.set_experts_implementation = after_init, after_setting
