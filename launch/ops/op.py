"""A call that runs directly when it is eager, and as a custom op when PyTorch is tracing it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from launch.ops import schema
from launch.planning.operand import is_traced
from launch.planning.plan import WORKSPACE, Outputs

Tensors = dict[str, Any]  # by the planner's names; None for one that was not given
LIBRARY = torch.library.Library("cute_moe", "DEF")
_ALSO_WRITTEN = ("out_ids", "comm_state", WORKSPACE)


class Op:
    """`cute_moe::<name>(inputs, outputs, names, *options)` writes its outputs, and returns nothing.

    The traced code allocates them, so one op serves whichever of them the caller has passed.

    Args:
        run: Takes the tensors and the options, and returns the tensors with the results.
        results: Takes the same, and returns the results' shapes and types. Sizes may be symbolic.
        options: The type of each, in order.
    """

    def __init__(
        self, name: str, run: Callable[..., Tensors], results: Callable[..., Outputs], **options: Any
    ) -> None:
        self._run, self._results, self._kinds = run, results, options
        leaves = [leaf for option, kind in options.items() for leaf in schema.leaves(kind, option)]
        self._paths = [leaf.path for leaf in leaves]
        self._options = functools.lru_cache(maxsize=1024)(self._build_options)

        scalars = ", ".join(leaf.declaration() for leaf in leaves)
        signature = f"{name}(Tensor[] inputs, Tensor(a!)[] outputs, str names, {scalars}) -> ()"
        LIBRARY.define(signature, tags=[torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides])
        LIBRARY.impl(name, self._kernel, "CompositeExplicitAutograd")
        LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"cute_moe::{name}", lambda *arguments: None, lib=LIBRARY)
        self._overload = getattr(torch.ops.cute_moe, name).default

    def call(self, tensors: Tensors, *options: Any) -> Tensors:
        if not is_traced():  # the dispatcher would take about as long as all the rest
            return self._run(tensors, *options)
        given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
        results, device = self._results(given, *options), next(iter(given.values())).device
        for name, (shape, dtype) in results.items():
            if name not in given:
                given[name] = torch.empty(shape, dtype=dtype, device=device)
        written = [name for name in given if name in results or name in _ALSO_WRITTEN]
        read = [name for name in given if name not in written]
        named = dict(zip(self._kinds, options, strict=True))
        self._overload(
            [given[name] for name in read],
            [given[name] for name in written],
            " ".join(read + written),
            *[schema.pick(named, path) for path in self._paths],
        )
        return given

    def _kernel(self, inputs: list[Tensor], outputs: list[Tensor], names: str, *scalars: Any) -> None:
        options = self._options(*[tuple(s) if isinstance(s, list) else s for s in scalars])
        self._run(dict(zip(names.split(), [*inputs, *outputs], strict=True)), *options)

    def _build_options(self, *scalars: Any) -> list[Any]:
        remaining = iter(scalars)
        return [schema.build(kind, remaining) for kind in self._kinds.values()]
