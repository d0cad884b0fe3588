"""Layers that are summed a slab of columns at a time: in a fixed order, or by atomic additions."""

import functools

import pytest
import torch

import launch
from launch import Norm, reference
from launch.ops import flow, workspace
from launch.problem import gpu as gpu_facts
from launch.profiling.models import Model
from launch.scheduling import slabs
from tests.gpu.formats import VARIANTS, quantized_experts, uneven_inputs
from tests.gpu.support import (
    FAMILIES,
    HALVES,
    SMALL,
    TOKENWISE,
    assert_accurate,
    assert_same,
    make_experts,
    make_inputs,
    run_poisoned,
)

TOKENS, TOP_K, HIDDEN = 3000, 8, 1296


def forget_sizes():
    """Plans and workspace sizes are remembered, and depend on the limits that these tests change."""
    flow.forget_plans()
    workspace.most_scratch.cache_clear()
    workspace._peaks.cache_clear()


@pytest.fixture
def in_slabs(monkeypatch):
    def run(call):
        with monkeypatch.context() as patch:
            patch.setattr(slabs, "_SCRATCH_BYTES", 0)
            assert slabs.stored_slab_columns(Model(12, TOP_K, HIDDEN, 88).shape, TOKENS) == 512
            forget_sizes()
            try:
                return call()
            finally:
                forget_sizes()

    return run


@pytest.mark.parametrize("tactic", FAMILIES, ids=str)
def test_with_biases_skipped_choices_and_a_shared_term(in_slabs, tactic):
    experts = make_experts(12, HIDDEN, 88, bias=torch.bfloat16)
    x, ids, weights = make_inputs(TOKENS, experts, TOP_K, count=14)
    call = functools.partial(run_poisoned, x, ids, weights, experts, shared=x, tactic=tactic)
    assert_same(in_slabs(call), call())


@pytest.mark.parametrize("tactic", [SMALL, TOKENWISE], ids=str)
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_format(in_slabs, variant, tactic):
    experts = quantized_experts(variant, 12, HIDDEN)
    call = functools.partial(run_poisoned, *uneven_inputs(TOKENS, experts, TOP_K), experts, tactic=tactic)
    assert_same(in_slabs(call), call())


@pytest.mark.parametrize("variant", ["mxfp4", "nvfp4", "int4 g32 zero_points"])
def test_four_bit_formats(in_slabs, variant):
    experts = quantized_experts(variant, 12, 1312, 96)
    call = functools.partial(run_poisoned, *uneven_inputs(TOKENS, experts, TOP_K), experts, tactic=SMALL)
    assert_same(in_slabs(call), call())


def test_in_place_with_a_norm_and_as_a_separate_step(in_slabs):
    experts = make_experts(12, HIDDEN, 88)
    x, ids, weights = make_inputs(TOKENS, experts, TOP_K)
    layer = functools.partial(
        launch.fused_experts, topk_ids=ids, topk_weights=weights, experts=experts, tactic=SMALL
    )
    order, copy = launch.sort_by_expert(ids, weights, experts), x.clone()
    h = launch.grouped_gemm1(x, order, experts, tactic=SMALL)
    assert_same(in_slabs(lambda: launch.grouped_gemm2(h, order, experts, tactic=SMALL)), layer(x))
    assert_same(in_slabs(lambda: layer(copy, out=copy)), layer(x))
    assert_same(in_slabs(lambda: layer(x, norm=Norm()).out), layer(x, norm=Norm()).out)


@pytest.fixture
def adding(monkeypatch):
    monkeypatch.setattr(gpu_facts, "_RESIDENT_L2_BYTES", 2 * TOKENS * 512)
    forget_sizes()
    yield functools.partial(run_poisoned, deterministic=False)
    forget_sizes()


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("tactic", FAMILIES, ids=str)
def test_added_rows_are_accurate(adding, tactic, dtype):
    experts = make_experts(12, HIDDEN, 88, dtype)
    x, ids, weights = make_inputs(TOKENS, experts, TOP_K, count=14)
    for shared in [None, x]:
        exact = reference.fused_experts(x.double(), ids, weights, experts, shared=shared)
        assert_accurate(adding(x, ids, weights, experts, shared=shared, tactic=tactic), exact)


@pytest.mark.parametrize("tactic", [SMALL, TOKENWISE], ids=str)
@pytest.mark.parametrize("variant", ["fp8_block", "int8_channel"])
def test_two_added_rows_round_once_and_so_give_the_same_bits(adding, variant, tactic):
    experts = quantized_experts(variant, 12, HIDDEN)
    x, ids, weights = uneven_inputs(TOKENS, experts, 2)
    ids[::5, 0], ids[::7, 1] = -1, 12
    expected = run_poisoned(x, ids, weights, experts, tactic=tactic)
    assert_same(adding(x, ids, weights, experts, tactic=tactic), expected)
    assert_same(
        launch.fused_experts(x, ids, weights, experts, out=x, tactic=tactic, deterministic=False), expected
    )
