"""Plans: that they can be launched, what scratch they need, and their side of PDL."""

import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cute_kernels.specs.base import ceil_div, flatten, smem_budget
from cute_kernels.specs.decode import HINT_BYTES, HINTS, DecodeSpec, fast_divisor
from cute_kernels.specs.gemm.spec import GemmSpec
from cute_kernels.specs.routing import COUNTERS, SortSpec
from launch import workspace_size
from launch.arguments.names import WORKSPACE, WRITTEN_IN_PLACE
from launch.planning.matmul import slabs_of
from launch.planning.plan import PdlError, Plan, Ref
from launch.problem.gpu import B200, H100
from launch.profiling.models import PRESETS, Model, resolve
from launch.scheduling.slabs import stored_slab_columns
from tests.host.strategies import models, tactics, token_counts
from tests.host.support import MODEL, empty, layer_plan, layer_schedule, tactic


def check_launch(launch, plan):
    spec, blocks, params, maps, _, cluster = launch
    assert 0 < blocks < 2**31
    if not isinstance(spec, DecodeSpec):  # whose two kernels share an SM unevenly
        assert spec.smem_bytes <= smem_budget(spec.blocks_per_sm)
    assert len(maps) == spec.tensor_maps
    assert blocks % cluster == 0
    for ref in flatten(params):
        if isinstance(ref, Ref) and ref.tensor == WORKSPACE:
            assert ref.offset % (4 if ref.buffer in ("offsets", "counters") else 256) == 0
            assert ref.offset < plan.scratch_bytes()
    for _, (sizes, pitches, box, _) in maps:
        assert len(sizes) == len(box) == len(pitches) + 1
        assert all(pitch % 16 == 0 and 0 < pitch < 2**40 for pitch in pitches)
        assert all(0 < size <= 256 for size in box)


def check_handover(plan, gemms):
    if not (pair := [launch for launch in gemms if launch.params.handover.experts]):
        return
    gemm1, gemm2 = pair
    experts, counter, arrivals = gemm1.params.handover
    assert plan.launches[plan.launches.index(gemm1) + 1] is gemm2
    assert gemm2.params.handover == gemm1.params.handover
    assert experts < gemm1.params.matmul.experts
    assert arrivals == 4 * gemm1.spec.warps.consumers * gemm1.blocks
    assert counter not in [launch.params.scheduler.counter for launch in gemms]


@pytest.mark.parametrize("gpu", [H100, B200], ids=lambda gpu: gpu.arch)
@given(models(), token_counts, st.booleans(), st.booleans(), st.data())
def test_every_plan_can_be_launched(gpu, model, tokens, routed, deterministic, data):
    call = tokens, model, routed, data.draw(tactics(gpu, model)), deterministic
    plan, schedule = layer_plan(*call, gpu=gpu), layer_schedule(*call, gpu=gpu)
    gemms = [launch for launch in plan.launches if isinstance(launch.spec, GemmSpec)]
    added = [launch.params.matmul.columns for launch in gemms if launch.spec.atomic]
    assert not added or (sum(added) == model.hidden and not deterministic)
    slabs = len(added or slabs_of(model.hidden, schedule.combine.slab_columns))
    assert len(plan.launches) <= (5 if model.quant else 3) + routed + 2 * slabs
    assert len({launch.params.scheduler.counter for launch in gemms}) == len(gemms) < COUNTERS
    check_handover(plan, gemms)
    decode_smem = [launch.spec.smem_bytes for launch in plan.launches if isinstance(launch.spec, DecodeSpec)]
    if decode_smem:  # an SM has room for a block of each kernel, and not for two of the first
        assert sum(decode_smem) <= 2 * smem_budget(2) < 2 * decode_smem[0]
    for launch in plan.launches:
        check_launch(launch, plan)
        spec, blocks, params, *_ = launch
        if isinstance(spec, SortSpec):
            assert (params.blocks - 1) * params.block_tokens < tokens <= params.blocks * params.block_tokens
            assert (spec.phase == "whole") == (tokens * model.top_k <= 8192)
            assert spec.choices.rule is None or (params.blocks == 1 and tokens <= spec.warps)
            assert (blocks > params.blocks) == bool(spec.quantize)
        if isinstance(spec, DecodeSpec):
            decode, room = getattr(params, "decode", params), spec.smem_bytes - spec.smem.window
            teams, grid = tokens if spec.single_token else 1, decode.grid
            assert decode.matmul.rows <= teams * spec.slots
            assert blocks == gpu.sms == teams * grid.team_blocks.value + grid.larger_teams
            assert 0 < decode.window.rows * decode.window.pitch <= room
            assert (
                spec.single_token or 4 * ceil_div(decode.matmul.rows, 32) * spec.choices.local_experts <= room
            )
        if isinstance(spec, GemmSpec):
            assert spec.refusal(gpu.arch) is None
            assert params.matmul.experts <= spec.expert_capacity


@given(models(), token_counts, st.booleans(), st.data())
def test_a_plan_writes_only_what_torch_compile_knows_of(model, tokens, atomic, data):
    out_ids = empty(tokens, model.top_k, dtype=torch.int32)
    plan = layer_plan(tokens, model, True, data.draw(tactics(H100, model)), not atomic, out_ids=out_ids)
    accesses = [one.spec.accesses(one.params, [m.base for m in one.maps]) for one in plan.launches]
    written = {ref.tensor for access in accesses for ref in access.writes if isinstance(ref, Ref)}
    assert {"out", "out_ids"} <= written <= {*plan.tensors, *WRITTEN_IN_PLACE}


def test_a_launch_that_could_race_under_pdl_is_refused():
    def planned(*launches):
        plan = Plan()
        for launch in launches:
            plan.add(launch)
        return plan.launches

    sort, gemm1, gemm2, _ = layer_plan(9).launches
    assert planned(sort, gemm1, gemm2) == [sort, gemm1, gemm2]
    with pytest.raises(PdlError, match=r"grouped_gemm touches .*'offsets'.* before their writer"):
        planned(gemm1, sort, gemm2)  # GEMM2 reads the offsets early, and so needs a launch in between
    with pytest.raises(PdlError, match="'w2'"):
        planned(gemm2)  # the caller's last kernel may be writing the weights
    assert planned(gemm2._replace(pdl=False))


@given(models(), token_counts, st.integers(0, 5000), st.booleans(), st.booleans(), st.data())
def test_a_workspace_serves_every_smaller_call(model, tokens, spare, routed, deterministic, data):
    size = workspace_size(tokens + spare, model.make_experts("meta"), model.top_k)
    gpu = data.draw(st.sampled_from([H100, B200]))
    shared = data.draw(st.sampled_from([None, empty(tokens, model.hidden)]))
    choice = data.draw(tactics(gpu, model))
    assert (
        layer_plan(tokens, model, routed, choice, deterministic, gpu=gpu, shared=shared).scratch_bytes()
        <= size
    )


@pytest.mark.parametrize("name", PRESETS)
@pytest.mark.parametrize("tokens", [8, 512, 4096, 16384])
def test_scratch_is_little_more_than_h_and_the_experts_rows(name, tokens):
    model = PRESETS[name]
    needed = 2 * tokens * model.top_k * (model.intermediate + model.hidden)
    if model.quant:  # 4-bit weights take a reordered copy of x
        needed += 2 * tokens * model.hidden
    size = workspace_size(tokens, model.make_experts("meta"), model.top_k)
    assert size < 1.03 * needed + HINTS * HINT_BYTES
    assert needed < size or stored_slab_columns(model.shape, tokens) < model.hidden


@pytest.mark.parametrize("quant", [None, "fp8_block"])
def test_long_prefills_go_by_slabs_and_their_scratch_grows_no_faster_than_the_tokens(quant):
    experts = resolve("deepseek-v3", tp=8, quant=quant).make_experts("meta")
    size, tenfold = (workspace_size(tokens, experts, 8) for tokens in [16384, 163840])
    assert size < 2**30
    assert tenfold < 10 * size


@given(models(), token_counts)
def test_slabs_cover_the_columns_in_whole_tiles(model, tokens):
    slabs = slabs_of(model.hidden, stored_slab_columns(model.shape, tokens))
    covered = [column for slab in slabs for column in range(slab.first, slab.first + slab.columns)]
    assert covered == [*range(model.hidden)]
    assert all(slab.first % 256 == 0 and slab.columns <= slabs[0].columns for slab in slabs)


def test_one_choice_a_token_needs_no_reduction():
    model = dataclasses.replace(MODEL, top_k=1)
    assert [launch.spec.scatter for launch in layer_plan(5, model).launches[1:]] == [False, True]
    assert len(layer_plan(5, model, shared=empty(5, model.hidden)).launches) == 4


def test_decoding_takes_two_launches_and_larger_calls_take_the_tiles():
    decode = tactic(16, decode=True)
    assert [len(layer_plan(tokens, choice=decode).launches) for tokens in [1, 128, 129]] == [2, 2, 5]
    for quant, input_quant, longest in [
        (None, "auto", 15360),
        ("fp8_block", "auto", 30720),
        ("fp8_block", "none", 15360),
        ("mxfp4", "auto", 8192),
    ]:
        model = dataclasses.replace(MODEL, quant=quant, input_quant=input_quant)
        fits, beyond = (dataclasses.replace(model, hidden=longest + more) for more in (0, 32))
        assert layer_plan(7, fits, choice=decode).launches[0].params.window.rows == 1
        assert len(layer_plan(2, beyond, choice=decode).launches) >= 4


@pytest.mark.parametrize(("quant", "most_tokens"), [(None, 32), ("mxfp4", 16)])
def test_a_layer_with_very_many_experts_decodes_only_while_their_masks_fit(quant, most_tokens):
    shape = Model(896, 8, 512, 256, quant=quant).shape
    assert (shape.can_decode(most_tokens), shape.can_decode(most_tokens + 1)) == (True, False)


@given(st.integers(1, 4096), st.integers(0, 2**19 - 1))
def test_a_fast_divisor_divides_exactly(divisor, value):
    assert 2 * value * (fast_divisor(divisor).inverse % 2**32) >> 32 == value // divisor


def test_only_views_that_vectors_cannot_reach_are_copied():
    def launches(view):
        return len(layer_plan(9, x=view, out=view).launches)

    wide = empty(9, 400)
    assert launches(wide[:, 8:264]) == launches(empty(9, 256))
    assert launches(wide[:, 4:260]) == launches(empty(256, 9).T) == launches(empty(9, 256)) + 2
