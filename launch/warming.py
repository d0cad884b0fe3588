"""Finds the kernels that a call needs over a range of token counts, by making it dry, and loads them."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from cute_kernels.specs.base import KernelSpec
from launch.experts import Experts
from launch.norm import Norm
from launch.planning.decode import MOST_TEAMS
from launch.planning.operand import expect_integer, operands_of
from launch.planning.tactic import Gpu, LayerShape
from launch.planning.weights import check_weights
from launch.quantized import Quantized
from launch.router import Router
from launch.runtime.dispatch import gpu_of, kernels_of, load
from launch.tuning import selection

Kernels = frozenset[KernelSpec]
_SAME_FOR_ANY_COUNT = ("num_tokens", "workspace")


def _resized(value: Any, tokens: int) -> Any:
    if isinstance(value, Tensor):
        return value.new_empty((tokens, *value.shape[1:]))
    if isinstance(value, Quantized):
        return Quantized(*(_resized(field, tokens) for field in value))
    if isinstance(value, Norm):
        rows = {name: _resized(getattr(value, name), tokens) for name in ["residual", "residual_out"]}
        return dataclasses.replace(value, **rows)
    return value


def _spans(max_tokens: int, gpu: Gpu, shape: LayerShape) -> Iterator[tuple[int, int]]:
    """Token counts within which each choice of kernel changes at most once."""
    ends = {*range(MOST_TEAMS + 1), *selection.boundaries(gpu, shape), max_tokens}
    for before, last in itertools.pairwise(sorted(end for end in ends if end <= max_tokens)):
        yield before + 1, last


def _between(kernels_at: Callable[[int], Kernels], low: int, high: int) -> Kernels:
    ends = kernels_at(high), kernels_at(low)
    if ends[0] == ends[1] or high - low < 2:
        return ends[0] | ends[1]
    middle = (low + high) // 2
    return _between(kernels_at, middle, high) | _between(kernels_at, low, middle)


def warm_up(
    call: Callable[..., object],
    experts: Experts,
    router: Router | None,
    max_tokens: int,
    inputs: tuple[Any, ...],
    keywords: dict[str, Any],
) -> None:
    expect_integer("max_tokens", max_tokens, 1)
    gpu = gpu_of(operands_of(experts._tensors))
    # This checks the arguments, and finds the copies that views need.
    given = kernels_of(gpu, lambda: call(*inputs, **keywords))

    @functools.cache
    def kernels_at(tokens: int) -> Kernels:
        sized = {k: v if k in _SAME_FOR_ANY_COUNT else _resized(v, tokens) for k, v in keywords.items()}
        return frozenset(
            kernels_of(gpu, lambda: call(*(_resized(value, tokens) for value in inputs), **sized))
        )

    top_k = router.top_k if router and len(inputs) == 2 else inputs[1].shape[1]
    # The longest first, so that the allocator serves all the others from its blocks.
    shape = check_weights(operands_of(experts._tensors), experts._options, top_k)
    spans = reversed(list(_spans(max_tokens, gpu, shape)))
    found = itertools.chain(given, *(_between(kernels_at, *span) for span in spans))
    load(list(dict.fromkeys(found)), experts.w2.device)
