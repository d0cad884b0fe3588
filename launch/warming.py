"""Finds the kernels that a call needs over a range of token counts, by making it dry, and loads them."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from cute_kernels.specs.base import KernelSpec
from launch.experts import Experts
from launch.layer import explain
from launch.norm import Norm
from launch.planning.decode import MOST_TEAMS
from launch.planning.operand import expect_integer, operands_of
from launch.quantized import Quantized
from launch.router import Router
from launch.runtime.dispatch import dry_run, gpu_of, load
from launch.tuning.space import bucket_of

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


def _spans(max_tokens: int, experts: Experts, top_k: int) -> Iterator[tuple[int, int]]:
    """Token counts within which each choice of kernel changes at most once."""
    low = 1
    while low <= max_tokens:
        ends = [bucket_of(low), explain(low, experts, top_k).bucket, max_tokens]
        high = low if low <= MOST_TEAMS else min(end for end in ends if end >= low)
        yield low, high
        low = high + 1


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
    with dry_run(gpu) as given:  # this checks the arguments, and finds the copies that views need
        call(*inputs, **keywords)

    @functools.cache
    def kernels_at(tokens: int) -> Kernels:
        sized = {k: v if k in _SAME_FOR_ANY_COUNT else _resized(v, tokens) for k, v in keywords.items()}
        with dry_run(gpu) as specs:
            call(*(_resized(value, tokens) for value in inputs), **sized)
        return frozenset(specs)

    top_k = router.top_k if router and len(inputs) == 2 else inputs[1].shape[1]
    # The longest first, so that the allocator serves all the others from its blocks.
    spans = reversed(list(_spans(max_tokens, experts, top_k)))
    found = itertools.chain(given, *(_between(kernels_at, *span) for span in spans))
    load(list(dict.fromkeys(found)), experts.w2.device)
