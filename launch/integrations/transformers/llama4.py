"""Llama 4's block gives every token to every expert, and has no hook, so its `forward` is replaced."""

import functools
from collections.abc import Callable
from types import MethodType, SimpleNamespace
from typing import Any

from torch import Tensor

from launch.integrations.transformers import experts

_BLOCK, _EXPERTS = "Llama4TextMoe", "Llama4TextExperts"
_TRAITS = {"has_gate": True, "has_bias": False, "is_transposed": True, "weight_on_input": True}


def _apply_gate(module: Any, rows: Tensor) -> Tensor:
    gate, up = rows.chunk(2, dim=-1)
    return module.act_fn(gate) * up


def _block_forward(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    if not hasattr(block.experts, "weight_on_input"):  # a quantiser has replaced them
        raise ValueError(f"{experts.NAME} cannot run Llama 4's experts as {type(block.experts).__name__}")
    x = hidden_states.reshape(-1, hidden_states.shape[-1])
    scores, logits = block.router(x)
    weights, ids = scores.topk(block.top_k)
    return block.shared_expert(x) + block.experts(x, ids, weights), logits


@functools.cache
def _extend(kind: Any, ours: Callable[..., Any]) -> None:
    """Extends the class, since `torch.compile` would share no graph between instances with own methods."""
    theirs = kind.forward

    @functools.wraps(theirs)
    def forward(module: Any, *arguments: Any, **keywords: Any) -> Any:
        return (ours if module._calls_cute_moe else theirs)(module, *arguments, **keywords)

    kind.forward, kind._calls_cute_moe = forward, False


def _set_forward(module: Any, ours: Callable[..., Any], is_on: bool) -> None:
    kind: Any = type(module)
    _extend(kind, ours)
    module._calls_cute_moe = is_on
    if hasattr(module, "_old_forward"):  # accelerate has kept the class's `forward` as it was
        module._old_forward = MethodType(kind.forward, module)


def switch(model: Any, implementation: str) -> None:
    """Gives each Llama 4 block of the model our `forward`, or its own back."""
    is_on = implementation == experts.NAME
    for block in [module for module in model.modules() if type(module).__name__ == _BLOCK]:
        routed = block.experts
        if type(routed).__name__ == _EXPERTS and (is_on or experts.has_hook(routed)):
            type(routed)._apply_gate = _apply_gate
            vars(routed).update(_TRAITS, config=SimpleNamespace(_experts_implementation=implementation))
            _set_forward(routed, experts.forward, is_on)
        if is_on or hasattr(block, "_calls_cute_moe"):
            _set_forward(block, _block_forward, is_on)
