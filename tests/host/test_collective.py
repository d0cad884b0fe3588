"""The allreduce with no GPU: its arguments, its strategies, its tables and its reference."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cute_kernels.specs.comm import STRATEGIES, AllreduceSpec, Exchange
from launch import Communicator, ExpertOutputs, Norm, allreduce, fused_moe, reference
from launch.ops.flow import dry_run, reload_tables
from launch.problem.gpu import H100
from launch.problem.shape import AllreduceShape
from launch.problem.tactic import AllreduceTactic
from launch.profiling import kernels
from launch.tuning import tables
from tests.gpu.support import assert_near
from tests.host.support import MODEL, empty, tactic
from tests.host.test_arguments import refused

X, SCALE = empty(5, 64), empty(1, dtype=torch.float32)


def rank_of(world, max_tokens=8, hidden=64):
    return Communicator.local(world, max_tokens=max_tokens, hidden=hidden, device="meta")[0]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"weight": empty(63)}, "norm_weight has shape [63]; it must be [H=64]"),
        ({"bias": empty(72)[4:68]}, "norm_bias has strides [1] and starts 8 bytes past"),
        ({"residual": X.half()}, "residual is float16; it must be bfloat16"),
        ({"residual_out": empty(4, 64)}, "residual_out has shape [4, 64]"),
        ({"eps": -1}, "eps=-1"),
        ({"pre_weight": empty(64)}, "pre_weight needs pre_norm=True"),
        ({"quant": "int4"}, "quant='int4'"),
        ({"quant": "nvfp4"}, "quant='nvfp4' needs a quant_scale"),
        ({"quant": "fp8_token", "quant_scale": SCALE}, "takes no quant_scale"),
        ({"quant": "nvfp4", "quant_scale": 2.0}, "quant_scale is a float"),
        ({"outputs": []}, "outputs is empty"),
        ({"outputs": ["quant"]}, "quant=None; outputs must name"),
        ({"outputs": ["norm"]}, "an entry of outputs='norm'"),
    ],
)
def test_bad_norms(fields, message):
    refused(message, allreduce, X, None, Norm(**fields))


def test_bad_inputs():
    refused("x is float32", allreduce, X.float(), None)
    refused("H=60; it must be a multiple of 8", allreduce, empty(5, 60), rank_of(2))
    refused("needs a multiple of 16", allreduce, empty(5, 24), None, Norm(quant="nvfp4", quant_scale=SCALE))
    refused("comm is a int", allreduce, X, 2)
    refused("it must be [E=3, T=5]", allreduce, ExpertOutputs(empty(3, 5, 64), empty(5, 3)), None)
    refused("strategy='ring'", allreduce, X, rank_of(2), strategy="ring")
    refused("strategy='ring'", allreduce, X, None, strategy="ring")
    refused("world_size=9", rank_of, 9)
    with pytest.raises(RuntimeError, match="init_process_group"):
        Communicator(max_tokens=8, hidden=64)


def test_one_token_too_many_for_ranks_with_no_group():
    refused("9 x 64 does not fit buffers for max_tokens=8, hidden=64", allreduce, empty(9, 64), rank_of(2))


@pytest.mark.parametrize(("world", "limit"), [(2, 4096), (3, 256), (4, 256), (8, 64)])
def test_default_strategies(profiles, world, limit):
    comm = rank_of(world, 8192, 4096)
    assert [comm.strategy(n) for n in (1, limit, limit + 1, 8192)] == ["one_shot"] * 2 + ["two_shot"] * 2


def test_a_table_chooses_the_strategy_unless_it_does_not_fit(profiles):
    winners = {1: "two_shot_pull", 8: "group", 96: "one_shot", 8192: "one_shot"}
    entries = {n: tables.Entry(AllreduceTactic(name), {}) for n, name in winners.items()}
    key = tables.Key(H100, AllreduceShape(8, 4096))
    assert tables.read(tables.save(key, entries, profiles)) == {key: entries}
    reload_tables()
    comm = rank_of(8, 8192, 4096)
    assert [comm.strategy(n) for n in (1, 8, 100, 200, 8192)] == [
        "two_shot_pull",
        "one_shot",
        "one_shot",
        "two_shot",
        "two_shot",
    ]
    with dry_run() as specs:
        allreduce(empty(1, 4096), comm)
    assert [spec.exchange for spec in specs] == [Exchange(8, two_shot=True, pull=True)]


@given(st.integers(2, 8), st.integers(1, 40), st.sampled_from(STRATEGIES))
def test_boxes_are_distinct_and_within_the_extent(world, units, strategy):
    rule, ranks, boxes = Exchange.named(world, strategy), range(world), {}
    for unit in range(units):
        owner = unit % world
        for writer, reader in [(w, r) for w in ranks for r in ([owner] if rule.two_shot else ranks)]:
            box = rule.holder(writer, reader), rule.term_box(unit, owner, writer, reader)
            assert boxes.setdefault(box, (unit, writer)) == (unit, writer)
        for reader in ranks if rule.two_shot else []:
            assert boxes.setdefault((rule.holder(owner, reader), rule.sum_box(unit, owner)), unit) == unit
    assert all(0 <= index < rule.extent(units) for _, index in boxes)


def layer_kernels(model, **options):
    with dry_run() as specs:
        fused_moe(
            empty(5, 256), empty(5, 8), model.make_experts("meta"), model.make_router("meta"), **options
        )
    return specs


@pytest.mark.parametrize(("decode", "bare", "with_both"), [(False, 4, 4), (True, 2, 3)])
def test_a_sum_and_a_norm_add_a_launch_only_to_the_decode_kernels(decode, bare, with_both):
    choice = tactic(16, decode)
    fused = layer_kernels(MODEL, tactic=choice, comm=rank_of(2, hidden=256), norm=Norm())
    assert (len(layer_kernels(MODEL, tactic=choice)), len(fused)) == (bare, with_both)
    assert isinstance(fused[-1], AllreduceSpec)


def test_the_kernels_to_compile_ahead_are_those_that_calls_use():
    listed = kernels.for_serving(MODEL, [tactic(16)], kernels.Extras(ranks=4, norm_quant="fp8_block"))
    comm, x = rank_of(4, hidden=256), empty(5, 256)
    for norm in [None, Norm(weight=x[0], residual=x, quant="fp8_block")]:
        with dry_run() as specs:
            for strategy in STRATEGIES:
                allreduce(x, comm, norm, strategy=strategy)
        assert {*specs, layer_kernels(MODEL, comm=comm, norm=norm, shared=x)[-1]} <= listed


def test_the_reference_norms_by_hand():
    x, ones = torch.tensor([[1.0, 1.0, 5.0, 5.0]]), torch.ones(4)
    norm = Norm(bias=-2 * ones, pre_norm=True, residual=ones[None], weight=ones, weight_offset=1, eps=0)
    result = reference.allreduce([x, x], norm)
    residual = torch.tensor([[1, 1, 1 + math.sqrt(2), 1 + math.sqrt(2)]])
    assert_near(result.residual, residual, rtol=1e-6)
    assert_near(result.out, 2 * residual / math.sqrt(2 + math.sqrt(2)), rtol=1e-6)


def test_the_reference_nvfp4_by_hand():
    x = torch.zeros(130, 80)
    x[129, 64:74] = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -0.5, -3])
    codes, scales = reference.quantize(x, "nvfp4_swizzled", torch.tensor(2.0))
    assert codes[129, 32:37].tolist() == [0x07, 0x22, 0x44, 0x66, 0xD9]
    assert scales.shape == (256, 8)
    assert scales.float().flatten().nonzero().tolist() == [[3 * 512 + 16]]
    assert scales.float().max() == 2


def test_the_reference_takes_the_norm_of_the_residual_that_it_returns():
    x, residual = torch.randn(2, 9, 64).bfloat16()
    result = reference.allreduce([x], Norm(residual=residual))
    assert torch.equal(result.out, reference.allreduce([result.residual], Norm()).out)
