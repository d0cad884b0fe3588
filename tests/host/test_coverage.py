"""The kernels that `launch.compile` lists, against those of the calls that docs/compiling.md promises."""

import dataclasses
import itertools
import random

import pytest
import torch

from launch import Quantized, fused_experts, fused_moe, grouped_gemm1, grouped_gemm2, route, sort_by_expert
from launch.compile import tactics_for
from launch.formats import FORMATS
from launch.ops import coverage, dispatch
from launch.ops.flow import dry_run
from launch.problem.gpu import H100
from launch.problem.layer import Constraints
from launch.profiling import kernels
from launch.profiling.models import PRESETS, resolve
from tests.host.support import MODEL, empty, layer_problem

COUNTS = [*range(1, 10), 16, 17, 33, 100, 256, 300, 1024, 1025, 5000, 16384, 70_000, 500_000]
SCHEMES = [
    *({"quant": quant, "group_size": 32 if quant == "int4" else None} for quant in [None, *FORMATS]),
    {"quant": "fp8_tensor", "static": True},
    {"quant": "fp8_block", "input_quant": "none"},
    {"quant": "mxfp4", "input_quant": "fp8"},
]
# Each preset with one scheme in turn, and every scheme on the layer whose input is sorted for it.
LAYERS = [
    *((name, 1, scheme) for name, scheme in zip(PRESETS, itertools.cycle(SCHEMES))),
    *(("mixtral-8x7b", 2, scheme) for scheme in SCHEMES),
]


def call_at_random(model, experts, router, tokens, pick):
    def rows(columns, dtype=torch.bfloat16):
        return pick([empty(tokens, columns, dtype=dtype), empty(columns, tokens, dtype=dtype).T])

    floats, inputs = pick([torch.float32, torch.bfloat16]), [rows(model.hidden)]
    w13 = experts._weights().w13
    if w13.takes_codes and (target := w13.input_format):
        scales = rows(target.scales_in_row(model.hidden), torch.float32)
        inputs.append(Quantized(empty(tokens, model.hidden, dtype=experts.w2.dtype), scales))
    logits = rows(model.experts, floats)
    choices = rows(model.top_k, pick([torch.int32, torch.int64])), rows(model.top_k, floats)
    count, shared = pick([None, empty(1, dtype=torch.int32)]), pick([None, rows(model.hidden)])
    keywords = {"num_tokens": count, "shared": shared, "out": pick([None, rows(model.hidden)])}
    keywords |= pick([{}, {"deterministic": False}, {"batch_invariant": True}])
    route(logits, router)
    order = sort_by_expert(*choices, experts, num_tokens=count)
    for x in inputs:
        fused_moe(x, logits, experts, router, **keywords)
        fused_experts(x, *choices, experts, **keywords)
        grouped_gemm2(grouped_gemm1(x, order, experts), order, experts, shared=shared)
        grouped_gemm2(grouped_gemm1(x, order.offsets, experts), order.offsets, experts)


@pytest.mark.parametrize(("name", "tp", "scheme"), LAYERS, ids=str)
def test_every_promised_call_is_covered(name, tp, scheme):
    model, pick = resolve(name, tp=tp, **scheme), random.Random(0).choice
    extras = kernels.Extras(presorted=True, nondeterministic=True)
    listed = kernels.for_serving(model, tactics_for(model, H100), extras)
    experts, router = model.make_experts("meta"), model.make_router("meta")
    with dry_run() as specs:
        for tokens in COUNTS * 2:
            call_at_random(model, experts, router, tokens, pick)
    assert set(specs) <= listed


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("deepseek-v3", {"tp": 8, "quant": "fp8_block"}),
        ("qwen3-next", {"ep": 4}),
        ("nemotron-3-nano", {"ep": 2}),  # whose shared expert is wider, and so has launches of its own
        ("gpt-oss-120b-mxfp4", {}),
    ],
)
def test_every_call_of_a_whole_block_is_covered(name, options):
    model, pick = resolve(name, block=True, **options), random.Random(0).choice
    listed = kernels.for_serving(model, tactics_for(model, H100), kernels.Extras(nondeterministic=True))
    experts, router, shared = model.make_experts("meta"), model.make_router("meta"), model.make_shared("meta")
    routers = [router, dataclasses.replace(router, weight=router.weight.float())]
    with dry_run() as specs:
        for tokens in COUNTS * 2:
            optional = {
                "num_tokens": empty(1, dtype=torch.int32),
                "shared": empty(tokens, model.hidden),
                "out_weights": empty(tokens, model.top_k, dtype=torch.float32),
                "expert_load": empty(model.experts, dtype=torch.int32),
            }
            keywords = {name: pick([None, tensor]) for name, tensor in optional.items()}
            keywords |= pick([{}, {"deterministic": False}, {"batch_invariant": True}])
            fused_moe(empty(tokens, model.hidden), None, experts, pick(routers), **shared, **keywords)
    assert set(specs) <= listed


@pytest.mark.parametrize("constraints", [Constraints(), Constraints(deterministic=False)], ids=str)
@pytest.mark.parametrize("name", ["qwen3-30b-a3b", "deepseek-v3"])
def test_the_search_for_schedules_finds_what_trying_every_count_does(name, constraints):
    problem = layer_problem(2, resolve(name, tp=1 + 7 * ("deep" in name)))._replace(constraints=constraints)
    tried = [dispatch.select(H100, problem._replace(tokens=tokens)) for tokens in range(1, 6001)]
    found = [schedule for _, schedule in coverage.schedules(H100, problem, 6000)]
    assert found == [schedule for schedule, _ in itertools.groupby(tried)]


def test_the_token_count_is_not_compiled_in(profiles):
    experts, router = MODEL.make_experts("meta"), MODEL.make_router("meta")
    with dry_run() as specs:
        for tokens in [*range(1, 301), 10_000, 100_000]:
            fused_moe(empty(tokens, 256), empty(tokens, 8, dtype=torch.float32), experts, router)
    assert len(set(specs)) <= 20


def test_the_atomic_kernels_are_listed_only_on_request(profiles):
    tactics = tactics_for(MODEL, H100)
    assert not any(getattr(s, "atomic", False) for s in kernels.for_serving(MODEL, tactics, kernels.Extras()))
