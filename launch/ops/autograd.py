"""Makes a backward pass fail, where it would otherwise leave out the layer's gradients in silence."""

from typing import Any

import torch
from torch import Tensor

from launch.ops.op import LIBRARY


def _refuse(gradient: Tensor, source: Tensor) -> Tensor:
    raise RuntimeError(
        "cute-moe is for inference only, and has no backward pass. Train with other experts, or "
        "run the layer under torch.no_grad() if no gradient should pass through it"
    )


# An op, so that `torch.compile` can trace the backward pass, and it fails only if it is run.
LIBRARY.define("refuse_backward(Tensor gradient, Tensor source) -> Tensor")
LIBRARY.impl("refuse_backward", _refuse, "CompositeExplicitAutograd")
torch.library.register_fake("cute_moe::refuse_backward", lambda _, like: torch.empty_like(like), lib=LIBRARY)


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, result: Tensor, *sources: Tensor) -> Tensor:
        context.save_for_backward(*sources)
        return result.detach()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, *[torch.ops.cute_moe.refuse_backward(gradients[0], s) for s in context.saved_tensors]


def without_backward(result: Tensor, *sources: Any) -> Tensor:
    """Returns `result`, placed in the autograd graph of those `sources` that need a gradient."""
    if not torch.is_grad_enabled():
        return result
    needy: list[Tensor] = []
    for source in sources:
        if isinstance(source, Tensor) and source.requires_grad and not any(source is s for s in needy):
            needy.append(source)
    return _NoBackward.apply(result, *needy) if needy else result
