"""A call that runs directly when it is eager, and as a custom op when PyTorch is tracing it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from launch.arguments.names import WRITTEN_IN_PLACE, Outputs, Tensors
from launch.arguments.operands import is_traced
from launch.comm.communicator import Communicator
from launch.ops import flow, schema

LIBRARY = torch.library.Library("cute_moe", "DEF")


class Op:
    """Defines `cute_moe::<name>(inputs, outputs, names, *options)`, which writes its outputs.

    The traced code allocates them, so one op serves whichever of them the caller has passed.

    Args:
        options: The record of all its arguments that are not tensors.
        check: Turns the tensors' operands and the options into a problem.
        results: Takes the tensors and the options, and returns the results' shapes and types.
    """

    def __init__(self, name: str, options: type, check: flow.Check, results: Callable[..., Outputs]) -> None:
        self._kind, self._check, self._results = options, check, results
        self._takes_comm = "comm" in options.__annotations__
        leaves = schema.leaves(options)
        self._paths = [leaf.path for leaf in leaves]
        self._options = functools.lru_cache(maxsize=1024)(self._build_options)

        scalars = ", ".join(leaf.declaration() for leaf in leaves)
        signature = f"{name}(Tensor[] inputs, Tensor(a!)[] outputs, str names, {scalars}) -> ()"
        LIBRARY.define(signature, tags=[torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides])
        LIBRARY.impl(name, self._kernel, "CompositeExplicitAutograd")
        LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"cute_moe::{name}", lambda *arguments: None, lib=LIBRARY)
        self._overload = getattr(torch.ops.cute_moe, name).default

    def call(self, tensors: Tensors, options: Any) -> Tensors:
        """Runs the call, and returns its tensors with its results."""
        if not is_traced():  # the dispatcher would take about as long as all the rest
            return self._run(tensors, options)
        given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
        results, device = self._results(given, options), next(iter(given.values())).device
        for name, (shape, dtype) in results.items():
            if name not in given:
                given[name] = torch.empty(shape, dtype=dtype, device=device)
        written = [name for name in given if name in results or name in WRITTEN_IN_PLACE]
        read = [name for name in given if name not in written]
        self._overload(
            [given[name] for name in read],
            [given[name] for name in written],
            " ".join(read + written),
            *[schema.pick(options, path) for path in self._paths],
        )
        return given

    def _run(self, tensors: Tensors, options: Any) -> Tensors:
        if not self._takes_comm or options.comm is None:
            return flow.execute(self._check, tensors, options)
        comm = Communicator._named(options.comm)
        comm._raise_if_failed()
        return flow.execute(self._check, tensors, options, comm)

    def _kernel(self, inputs: list[Tensor], outputs: list[Tensor], names: str, *scalars: Any) -> None:
        options = self._options(*[tuple(s) if isinstance(s, list) else s for s in scalars])
        self._run(dict(zip(names.split(), [*inputs, *outputs], strict=True)), options)

    def _build_options(self, *scalars: Any) -> Any:
        fields = schema.build_fields(self._kind, iter(scalars))
        return self._kind(**fields)
