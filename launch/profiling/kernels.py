"""Lists the kernels that a model's calls need, with no GPU.

This module says which calls are covered. What each of them launches is found by selecting and planning it.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from cute_kernels.specs.base import KernelSpec
from cute_kernels.specs.comm import GIVEN_SCALE, MAX_WORLD, STRATEGIES
from launch.api.allreduce import allreduce
from launch.api.layer import fused_experts, fused_moe
from launch.api.norm import Norm
from launch.api.quantized import Quantized
from launch.api.steps import grouped_gemm1, grouped_gemm2, route, sort_by_expert
from launch.comm.all_to_all import AllToAll
from launch.ops import coverage, flow
from launch.problem import AllreduceProblem, LayerProblem, Problem
from launch.problem.all_to_all import Capacity
from launch.problem.finalize import Finalize, Ranks
from launch.problem.gpu import H100, Gpu
from launch.problem.routing import MAX_ROWS
from launch.problem.tactic import GROUP, Tactic
from launch.profiling.models import Model

Call = partial[Any]
_SAMPLE_TOKENS = 2  # any count would do, but one token's rows have no stride


class Extras(NamedTuple):
    """The calls that are covered only on request."""

    presorted: bool = False
    nondeterministic: bool = False
    ranks: int | None = None
    norm_quant: str | None = None
    all_to_all: bool = False

    @property
    def deterministic_modes(self) -> list[bool]:
        return [True, False] if self.nondeterministic else [True]


class _Samples:
    """A model's arguments, on the meta device."""

    def __init__(self, model: Model) -> None:
        self.model, self.dtype = model, getattr(torch, model.dtype)
        self.experts, self.router = model.make_experts("meta"), model.make_router("meta")
        self.shared_expert = model.make_shared("meta")  # as keywords
        self.counts = [None, torch.empty(1, dtype=torch.int32, device="meta")]
        self.x = self.rows(model.hidden, self.dtype)
        self.view = torch.empty(model.hidden, _SAMPLE_TOKENS, dtype=self.dtype, device="meta").T
        self.choices = self.rows(model.top_k, torch.int32), self.rows(model.top_k)
        self.layer = partial(fused_experts, self.x, *self.choices, self.experts, **self.shared_expert)
        self.inputs: list[torch.Tensor | Quantized] = [self.x]
        w13 = self.experts._weights().w13
        if w13.takes_codes and (target := w13.input_format):
            codes, scales = (
                self.rows(model.hidden, self.experts.w2.dtype),
                self.rows(target.scales_in_row(model.hidden)),
            )
            self.inputs.append(Quantized(codes, scales, self.dtype))

    @staticmethod
    def rows(columns: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.empty(_SAMPLE_TOKENS, columns, dtype=dtype, device="meta")

    def norms(self, extras: Extras) -> list[Norm | None]:
        if not extras.ranks:
            return [None]
        scale = torch.empty(1, device="meta") if extras.norm_quant in GIVEN_SCALE else None
        return [None, Norm(weight=self.x[0], residual=self.x, quant=extras.norm_quant, quant_scale=scale)]


def _routing_calls(samples: _Samples, tactic: Tactic, extras: Extras) -> Iterator[Call]:
    """Yields a call for each type of routing input. The tiled GEMMs never see those, so one tile serves."""
    model, experts, router = samples.model, samples.experts, samples.router
    for floats, count in itertools.product([torch.float32, samples.dtype], samples.counts):
        logits = samples.rows(model.experts, floats)
        given = [
            (samples.rows(model.top_k, ids), samples.rows(model.top_k, floats))
            for ids in (torch.int32, torch.int64)
        ]
        yield partial(route, logits, router)
        yield from (partial(sort_by_expert, *choices, experts, num_tokens=count) for choices in given)
        for x, shared, norm in itertools.product(samples.inputs, [None, samples.x], samples.norms(extras)):
            for decode in (False, True):
                keywords = {
                    "num_tokens": count,
                    "shared": shared,
                    "norm": norm,
                    "tactic": replace(tactic, decode=decode),
                }
                yield partial(fused_moe, x, logits, experts, router, **keywords)
                yield from (partial(fused_experts, x, *choices, experts, **keywords) for choices in given)


def _tiled_calls(samples: _Samples, tactic: Tactic, extras: Extras, gpu: Gpu) -> Iterator[Call]:
    """Yields a call for each way in which one tactic's GEMMs can be used."""
    experts, tactic = samples.experts, replace(tactic, decode=False)
    for x, shared, norm, deterministic in itertools.product(
        samples.inputs, [None, samples.view], samples.norms(extras), extras.deterministic_modes
    ):
        keywords = {"shared": shared, "norm": norm, "deterministic": deterministic, "tactic": tactic}
        yield partial(fused_experts, x, *samples.choices, experts, **keywords)
    with flow.dry_run(gpu):
        order = sort_by_expert(*samples.choices, experts)
        h = grouped_gemm1(samples.x, order, experts, tactic=tactic)
    orders: list[Any] = [order, order.offsets] if extras.presorted else [order]
    for rows in orders:
        yield partial(grouped_gemm1, samples.x, rows, experts, tactic=tactic)
        yield partial(grouped_gemm2, h, rows, experts, tactic=tactic)


def _block_calls(samples: _Samples, tactics: Sequence[Tactic], extras: Extras) -> Iterator[Call]:
    """Yields the calls of a whole block, whose router's weights have x's type or are fp32."""
    block = partial(fused_moe, samples.x, None, samples.experts, **samples.shared_expert)
    assert samples.router.weight is not None
    routers = [samples.router, replace(samples.router, weight=samples.router.weight.float())]
    paths: list[dict[str, Any]] = [{"tactic": replace(tactics[0], decode=decode)} for decode in (False, True)]
    for shared, norm in itertools.product([None, samples.x], samples.norms(extras)):
        call = partial(block, shared=shared, norm=norm)
        for router, count, path in itertools.product(
            routers, samples.counts, [*paths, {"batch_invariant": True}]
        ):
            yield partial(call, router, num_tokens=count, **path)
        for tactic, deterministic in itertools.product(tactics, extras.deterministic_modes):
            yield partial(call, samples.router, tactic=tactic, deterministic=deterministic)


def _layer_calls(samples: _Samples, tactics: Sequence[Tactic], extras: Extras, gpu: Gpu) -> Iterator[Call]:
    """Yields the calls of the routed experts alone, whole and in steps."""
    yield from _routing_calls(samples, tactics[0], extras)
    for tactic in tactics:
        yield from _tiled_calls(samples, tactic, extras, gpu)


def _with_all_to_all(samples: _Samples, calls: Iterable[Call]) -> Iterator[Call]:
    """Yields those of the calls that are whole layers, in both modes of an all-to-all."""
    modes = [AllToAll._for_rehearsal(Capacity(samples.model.ep, _SAMPLE_TOKENS, e)) for e in (False, True)]
    for call in calls:
        is_refused = isinstance(call.args[0], Quantized) and samples.model.static
        if call.func in (fused_moe, fused_experts) and not is_refused:
            yield from (partial(call, all_to_all=mode) for mode in modes)


def _over_ranks(problem: Problem, world: int | None) -> Iterator[Problem]:
    """Yields the problem as it is, and then as each strategy would sum it over so many ranks."""
    yield problem
    if world and isinstance(problem, LayerProblem | AllreduceProblem):
        finalize = problem.finalize or Finalize()
        ranks = Ranks(world=world, max_tokens=MAX_ROWS, hidden=2**30, buffer_bytes=2**62, has_group=True)
        yield problem._replace(finalize=finalize)  # as with a `Communicator` of one rank
        for strategy in [*STRATEGIES, GROUP] if 1 < world <= MAX_WORLD else [GROUP] if world > 1 else []:
            yield problem._replace(finalize=finalize._replace(ranks=ranks, strategy=strategy))


def _kernels_of(gpu: Gpu, model: Model, calls: Iterable[Call], world: int | None = None) -> set[KernelSpec]:
    problems = {problem for call in calls for problem in flow.rehearse(gpu, call).problems}
    variants = (variant for problem in problems for variant in _over_ranks(problem, world))
    return {
        spec for variant in variants for spec in coverage.kernels(gpu, variant, MAX_ROWS // model.shape.slots)
    }


def for_tactics(model: Model, tactics: Iterable[Tactic], gpu: Gpu = H100) -> set[KernelSpec]:
    """Returns what the profiler's `fused_experts` launches with these tactics, whatever its token count."""
    samples = _Samples(model)
    calls = [
        partial(samples.layer, tactic=tactic, deterministic=mode)
        for tactic in tactics
        for mode in (True, False)
    ]
    return _kernels_of(gpu, model, calls)


def for_allreduce(model: Model, extras: Extras, gpu: Gpu = H100) -> set[KernelSpec]:
    """Returns what `allreduce` launches on a tensor of the model's width."""
    samples = _Samples(model)
    calls = [partial(allreduce, samples.x, None, norm) for norm in samples.norms(extras)]
    return _kernels_of(gpu, model, calls, extras.ranks)


def for_serving(model: Model, tactics: Sequence[Tactic], extras: Extras, gpu: Gpu = H100) -> set[KernelSpec]:
    """Returns what every call launches with any of the tactics, and its side inputs in their usual types."""
    samples = _Samples(model)
    calls = list(
        _block_calls(samples, tactics, extras) if model.block else _layer_calls(samples, tactics, extras, gpu)
    )
    specs = _kernels_of(gpu, model, calls)
    if extras.all_to_all:
        specs |= _kernels_of(gpu, model, _with_all_to_all(samples, calls))
    if extras.ranks:
        ends = [
            partial(samples.layer, shared=shared, norm=norm, tactic=tactics[0])
            for shared in (None, samples.x)
            for norm in samples.norms(extras)
        ]
        specs |= _kernels_of(gpu, model, ends, extras.ranks) | for_allreduce(model, extras, gpu)
    return specs
