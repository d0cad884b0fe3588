"""The profiler and the benchmark on a real GPU, and the library in a forked process."""

import json
import subprocess
import sys

import pytest

from launch import Tactic, explain, reference
from launch.ops.flow import dry_run, reload_tables
from launch.problem.gpu import H100
from launch.profiling import benchmark, kernels, models, trials
from launch.profiling.baseline import grouped_mm_experts
from launch.runtime import compiler
from launch.tuning.space import TILES
from tests.gpu import support
from tests.gpu.support import assert_near, check_layer, make_experts, make_inputs

PRESET = "granite-3.1-1b-a400m"


def python(*arguments):
    result = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, timeout=280, check=False
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_a_profile_is_used_by_the_next_import(profiles, shipped):
    model, layer = models.resolve(PRESET, tp=2), [PRESET, "--tp", "2"]
    # The commands would merge a shipped table's buckets with the new ones.
    assert model.shape not in {key.shape for key, _ in shipped}
    compiler.binaries(
        kernels.for_tactics(model, [support.DECODE, *(Tactic(gemm1=t, gemm2=t) for t in TILES)]), H100.arch
    )
    support.stop_if_dry()
    printed = python("-m", "launch.profile", *layer, "--buckets", "8,96")
    (table,) = profiles.glob("*.json")
    assert str(table) in printed

    results = json.loads(python("-m", "launch.bench", *layer, "--tokens", "5,97", "--json"))["results"]
    reload_tables()
    experts = model.make_experts("cuda")
    for result, (tokens, bucket) in zip(results, [(5, 8), (97, 96)], strict=True):
        choice = explain(tokens, experts, model.top_k)
        assert (choice.bucket, choice.table) == (bucket, table)
        assert (result["tokens"], result["tactic"], result["profiled"]) == (tokens, str(choice.tactic), True)
        assert (
            result["floor_us"] < result["us"] < result["grouped_mm_us"]
        )  # below the floor, weights were warm
        check_layer(*make_inputs(tokens, experts, model.top_k), experts, tactic=None)


@pytest.mark.parametrize(
    "options",
    [
        {"quant": "fp8_block"},
        {"quant": "fp8_tensor", "static": True},
        {"quant": "int8_channel", "smooth": True},
        {"block": True, "shared_intermediate": 512},
        {"block": True, "shared_intermediate": 1024},
    ],
    ids=str,
)
def test_the_profilers_trials_and_the_benchmark_serve_8_bit_formats_and_blocks(profiles, options):
    model = models.resolve(PRESET, **options)
    with dry_run():
        tactic = explain(96, model.make_experts("meta"), model.top_k).tactic
    compiler.binaries(kernels.for_tactics(model, [tactic]), H100.arch)
    support.stop_if_dry()
    assert trials.is_right(model, 96, tactic)
    result = benchmark.measure(model, 96, True, trials.ceilings(model))
    assert 0 < result.floor_us < result.us


@pytest.mark.parametrize("weight_on_input", [False, True])
def test_the_baseline_computes_the_same_layer(weight_on_input):
    support.stop_if_dry()
    model = models.Model(8, 2, 128, 64, bias=True, weight_on_input=weight_on_input, ep=2)
    experts = model.make_experts("cuda")
    x, ids, weights = make_inputs(50, experts, count=8)
    exact = reference.fused_experts(x.double(), ids, weights, experts)
    assert_near(grouped_mm_experts(x, ids, weights, experts), exact, rtol=0.03, atol=0.03)


FORK = """
import os, torch
from tests.gpu.support import check_layer, make_experts, make_inputs
if child := os.fork():
    raise SystemExit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
with torch.device("cuda"):
    experts = make_experts()
    print(len(check_layer(*make_inputs(5, experts), experts)))
"""


def test_import_then_fork_then_use():
    experts = make_experts()
    check_layer(*make_inputs(5, experts), experts)
    support.stop_if_dry()
    assert python("-c", FORK) == "5\n"
