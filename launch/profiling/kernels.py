"""Lists the kernels that a model's calls need, with no GPU, by making the calls dry."""

import itertools
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from cute_kernels.specs.base import KernelSpec
from cute_kernels.specs.comm import GIVEN_SCALE, MAX_WORLD, STRATEGIES, AllreduceSpec, Exchange
from launch.collective import allreduce
from launch.experts import Experts
from launch.layer import fused_experts, fused_moe, route
from launch.norm import Norm
from launch.planning.tactic import Gpu, Tactic
from launch.quantized import Quantized
from launch.runtime.dispatch import H100, dry_run
from launch.steps import grouped_gemm1, grouped_gemm2, sort_by_expert
from launch.tuning.models import Model

_TOKENS = (1, 7, 17, 16384)  # tokens decode alone or in groups, and the sort may route, or take two launches


def _empty(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _inputs(x: torch.Tensor, experts: Experts) -> list[torch.Tensor | Quantized]:
    if (form := experts._options.format) is None:
        return [x]
    blocks = form.coding(static=False).scales_in_row(x.shape[1])
    return [x, Quantized(_empty(*x.shape, dtype=experts.w2.dtype), _empty(len(x), blocks), x.dtype)]


def for_tactics(model: Model, tactics: Iterable[Tactic], gpu: Gpu = H100) -> list[KernelSpec]:
    """What `fused_experts` launches, with int32 ids and fp32 weights, whatever the tokens and the sum."""
    experts = model.make_experts("meta")
    with dry_run(gpu) as specs:
        for tokens, tactic, deterministic in itertools.product(_TOKENS, tactics, [True, False]):
            x = _empty(tokens, model.hidden, dtype=getattr(torch, model.dtype))
            ids, weights = _empty(tokens, model.top_k, dtype=torch.int32), _empty(tokens, model.top_k)
            fused_experts(x, ids, weights, experts, tactic=tactic, deterministic=deterministic)
    return specs


def for_serving(
    model: Model, tactics: Iterable[Tactic], presorted: bool = False, normed: bool = False, gpu: Gpu = H100
) -> list[KernelSpec]:
    """What every call launches, with its side inputs in any of their usual types."""
    experts, router, tactics = model.make_experts("meta"), model.make_router("meta"), list(tactics)
    half, counts = getattr(torch, model.dtype), [None, _empty(1, dtype=torch.int32)]
    with dry_run(gpu) as specs:
        for tokens, floats, count in itertools.product(_TOKENS, [torch.float32, half], counts):
            x, logits = _empty(tokens, model.hidden, dtype=half), _empty(tokens, model.experts, dtype=floats)
            route(logits, router)
            for integers in [torch.int32, torch.int64]:
                ids, weights = (_empty(tokens, model.top_k, dtype=dtype) for dtype in (integers, floats))
                order = sort_by_expert(ids, weights, experts, num_tokens=count)
                for given, decode, shared in itertools.product(_inputs(x, experts), [False, True], [None, x]):
                    options: dict[str, Any] = {
                        "num_tokens": count,
                        "shared": shared,
                        "tactic": replace(tactics[0], decode=decode),
                    }
                    for norm in [None, Norm()] if normed else [None]:
                        fused_moe(given, logits, experts, router, norm=norm, **options)
                        fused_experts(given, ids, weights, experts, norm=norm, **options)
        transposed = _empty(*reversed(x.shape), dtype=half).T
        for tactic in tactics:
            for shared in [None, transposed]:
                fused_experts(x, ids, weights, experts, shared=shared, tactic=tactic)
            if presorted:
                h = grouped_gemm1(x, order.offsets, experts, tactic=tactic)
                grouped_gemm2(h, order.offsets, experts, tactic=tactic)
    return specs


def for_adding(model: Model, tactics: Iterable[Tactic], gpu: Gpu = H100) -> list[KernelSpec]:
    """What calls launch to add their rows, with `deterministic=False`."""
    experts, x = model.make_experts("meta"), _empty(1, model.hidden, dtype=getattr(torch, model.dtype))
    ids, weights = _empty(1, model.top_k, dtype=torch.int32), _empty(1, model.top_k)
    tiled = [replace(tactic, decode=False) for tactic in tactics]
    with dry_run(gpu) as specs:
        for tactic, shared in itertools.product(tiled, [None, x]):
            fused_experts(x, ids, weights, experts, shared=shared, tactic=tactic, deterministic=False)
    return specs


def for_allreduce(model: Model, world: int, quant: str | None) -> list[KernelSpec]:
    """Sums over ranks, of a tensor or a layer, bare or with a residual and a weighted norm."""
    experts, router = model.make_experts("meta"), model.make_router("meta")
    x, logits = _empty(1, model.hidden, dtype=getattr(torch, model.dtype)), _empty(1, model.experts)
    norm = Norm(weight=x[0], residual=x, quant=quant, quant_scale=_empty(1) if quant in GIVEN_SCALE else None)
    with dry_run() as specs:
        allreduce(x, None, norm)
        for shared in [None, x]:
            fused_moe(x, logits, experts, router, shared=shared, norm=norm)
    exchanges = [None, *(Exchange.named(world, name) for name in STRATEGIES if 1 < world <= MAX_WORLD)]
    return [
        replace(spec, exchange=exchange, norm=rule)
        for spec in specs
        if isinstance(spec, AllreduceSpec)
        for exchange, rule in itertools.product(exchanges, [None, spec.norm])
    ]
