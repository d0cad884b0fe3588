"""Loads a layer's kernels before an engine starts to serve."""

import functools
from collections.abc import Callable
from typing import Any

from launch.ops import coverage, flow
from launch.runtime import driver

_kernels = functools.lru_cache(maxsize=64)(coverage.kernels)  # a model's layers mostly pose one problem


def warm_up(call: Callable[[], object], max_tokens: int) -> None:
    """Compiles and loads every kernel that the layer calls in `call` need, with 1 to `max_tokens` tokens.

    Those calls may have any number of tokens, and launch nothing.
    """
    gpu = driver.current_gpu()
    problems: list[Any] = flow.rehearse(gpu, call).problems
    specs = [spec for problem in problems for spec in _kernels(gpu, problem, max_tokens)]
    flow.load(specs, problems[0].x.data.device)
