import dataclasses
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cute_kernels.specs.base import flatten
from cute_kernels.specs.decode import HINT_BYTES, HINTS, LONGEST_ROW, StreamSpec, count_of
from cute_kernels.specs.gemm import SM_SHARED_BYTES, GemmSpec
from cute_kernels.specs.product import Activation
from cute_kernels.specs.routing import COUNTERS, SortSpec
from cute_kernels.specs.tile import SCHEDULES
from launch import Tactic, Tile, fused_moe, workspace_size
from launch.planning.formats import FORMATS
from launch.planning.plan import WORKSPACE, Ref
from launch.planning.slabs import most_bytes, slabs_of
from launch.profiling import kernels
from launch.runtime.dispatch import B200, H100, dry_run
from launch.tuning import cost
from launch.tuning.models import PRESETS, Model, resolve
from launch.tuning.space import FP8_TILES, PORTABLE_TILES, TCGEN05_TILES, TILES, tiles_for
from tests.host.support import MODEL, empty, layer_plan, tactic


@st.composite
def models(draw):
    ep = draw(st.sampled_from([1, 2, 8]))
    experts = ep * draw(st.integers(1, 1024 // ep))
    quant = draw(st.sampled_from([None, None, *FORMATS]))
    sizes = [(16 if quant else 8) * draw(st.integers(1, 1024)) for _ in range(2)]
    top_k = draw(st.integers(1, min(32, experts)))
    return Model(
        experts, top_k, *sizes, gated=draw(st.booleans()), bias=draw(st.booleans()), ep=ep, quant=quant
    )


token_counts = st.integers(1, 8) | st.integers(1, 300) | st.integers(1, 200_000)


@pytest.mark.parametrize("gpu", [H100, B200], ids=lambda gpu: gpu.arch)
@given(models(), token_counts, st.booleans(), st.booleans(), st.data())
def test_every_plan_can_be_launched(gpu, model, tokens, routed, deterministic, data):
    tiles = st.sampled_from(
        tiles_for(model.shape, gpu.mainloop) + TCGEN05_TILES * gpu.has_tcgen05(model.shape.format)
    )
    choice = data.draw(st.builds(Tactic, gemm1=tiles, gemm2=tiles, decode=st.booleans()))
    plan = layer_plan(tokens, model, routed, choice, deterministic, gpu)
    adds = [launch.params.columns for launch in plan.launches if getattr(launch.spec, "adds", False)]
    assert not adds or (sum(adds) == model.hidden and not deterministic)
    slabs = len(adds or slabs_of(tokens, model.top_k, model.hidden))
    assert len(plan.launches) <= (5 if model.quant else 3) + routed + 2 * slabs
    counters = [launch.params.counter for launch in plan.launches if isinstance(launch.spec, GemmSpec)]
    assert len(set(counters)) == len(counters) <= COUNTERS
    for spec, blocks, params, maps, _, cluster, teams in plan.launches:
        assert gpu.arch in spec.architectures
        assert 0 < blocks < 2**31
        assert spec.blocks_per_sm * (spec.shared_bytes + 1024) <= SM_SHARED_BYTES
        assert len(maps) == spec.tensor_maps
        assert blocks % cluster == 0
        words = [getattr(params, name, None) for name in ["live_rows", "counter"]]
        for ref in flatten(params):
            if isinstance(ref, Ref) and ref.tensor == WORKSPACE:
                assert ref.offset % (4 if ref in words else 256) == 0
                assert ref.offset < plan.scratch_bytes()
        for _, (sizes, pitches, box, _) in maps:
            assert len(sizes) == len(box) == len(pitches) + 1
            assert all(pitch % 16 == 0 and 0 < pitch < 2**40 for pitch in pitches)
            assert all(0 < size <= 256 for size in box)
        if isinstance(spec, SortSpec):
            assert (params.blocks - 1) * params.block_tokens < tokens <= params.blocks * params.block_tokens
            assert (spec.phase == "whole") == (tokens * model.top_k <= 8192)
            assert spec.choices.rule is None or (params.blocks == 1 and tokens <= spec.warps)
            assert (blocks > params.blocks) == bool(spec.quantize)
        if isinstance(spec, StreamSpec):
            stream = getattr(params, "stream", params)
            assert stream.gemm.rows <= teams * spec.slots
            assert (blocks * teams, teams) == (gpu.sms, tokens if spec.lone else 1)
            assert 0 < stream.window.rows * stream.window.pitch <= spec.shared_bytes - spec.layout.window
            assert (
                spec.lone or 4 * (spec.slots // 32) * model.experts <= spec.shared_bytes - spec.layout.window
            )
        if isinstance(spec, GemmSpec):
            assert params.experts <= spec.expert_capacity


@given(models(), token_counts, st.integers(0, 5000), st.booleans(), st.booleans(), st.booleans())
def test_a_workspace_serves_every_smaller_call(model, tokens, spare, routed, decode, deterministic):
    size = workspace_size(tokens + spare, model.make_experts("meta"), model.top_k)
    plan = layer_plan(
        tokens,
        model,
        routed,
        dataclasses.replace(tactic(16), decode=decode),
        deterministic,
        shared=empty(tokens, model.hidden),
    )
    assert plan.scratch_bytes() <= size


@pytest.mark.parametrize("name", PRESETS)
@pytest.mark.parametrize("tokens", [8, 512, 4096, 16384])
def test_scratch_is_little_more_than_h_and_the_experts_rows(name, tokens):
    model = PRESETS[name]
    needed = 2 * tokens * model.top_k * (model.intermediate + model.hidden)
    size = workspace_size(tokens, model.make_experts("meta"), model.top_k)
    assert size < 1.03 * needed + HINTS * HINT_BYTES
    assert needed < size or len(slabs_of(tokens, model.top_k, model.hidden)) > 1


@pytest.mark.parametrize("quant", [None, "fp8_block"])
def test_long_prefills_go_by_slabs_and_their_scratch_grows_no_faster_than_the_tokens(quant):
    experts = resolve("deepseek-v3", tp=8, quant=quant).make_experts("meta")
    size, tenfold = (workspace_size(tokens, experts, 8) for tokens in [16384, 163840])
    assert size < 2**30
    assert tenfold < 10 * size


@given(models(), token_counts, st.integers(0, 200_000))
def test_slabs_cover_the_columns_within_the_bytes_of_any_larger_call(model, tokens, spare):
    slabs = slabs_of(tokens, model.top_k, model.hidden)
    assert [c for slab in slabs for c in range(slab.first, slab.first + slab.columns)] == [
        *range(model.hidden)
    ]
    assert all(slab.first % 256 == 0 and slab.columns <= slabs[0].columns for slab in slabs)
    needed = 2 * tokens * (model.top_k * slabs[0].columns + model.hidden * (len(slabs) > 1))
    assert needed <= sum(most_bytes(tokens + spare, model.top_k, model.hidden))


@pytest.mark.parametrize(
    ("name", "tp", "tokens", "widths"),
    [
        ("deepseek-v3", 8, 512, [7168]),
        ("deepseek-v3", 8, 16384, [512]),
        ("deepseek-v3", 8, 163840, []),
        ("qwen3-30b-a3b", 1, 16384, [2048]),
        ("mixtral-8x7b", 2, 16384, []),
        ("llama4-maverick", 8, 512, []),
    ],
)
def test_rows_are_added_only_if_allowed_and_into_slabs_that_l2_can_hold(name, tp, tokens, widths):
    def added(deterministic):
        plan = layer_plan(tokens, resolve(name, tp=tp), deterministic=deterministic)
        adding = [launch for launch in plan.launches if getattr(launch.spec, "adds", False)]
        return [launch.params.slab_blocks * launch.spec.tile.channels for launch in adding]

    assert (added(False), added(True)) == (widths, [])


def test_weights_make_room_only_for_an_output_that_l2_can_hold():
    def kept(tokens, deterministic=True):
        launches = layer_plan(tokens, PRESETS["qwen3-30b-a3b"], deterministic=deterministic).launches
        return [launch.params.keeps_output for launch in launches if isinstance(launch.spec, GemmSpec)]

    assert (kept(512), kept(4096), kept(4096, deterministic=False)) == ([0, 1], [0, 0], [0, 1])


def test_only_wide_experts_with_8_bit_weights_get_their_input_sorted():
    tile = Tile(tokens=128, channels=256, schedule="tokenwise")

    def gathers(name, quant):
        launches = layer_plan(
            4096, resolve(name, quant=quant), choice=Tactic(gemm1=tile, gemm2=tile)
        ).launches
        return next(launch.spec.gather for launch in launches if isinstance(launch.spec, GemmSpec))

    assert not gathers("mixtral-8x7b", "fp8_block")
    assert gathers("mixtral-8x7b", None)
    assert gathers("qwen3-30b-a3b", "fp8_block")


def test_one_choice_a_token_needs_no_reduction():
    model = dataclasses.replace(MODEL, top_k=1)
    assert [launch.spec.scatter for launch in layer_plan(5, model).launches[1:]] == [False, True]
    assert len(layer_plan(5, model, shared=empty(5, model.hidden)).launches) == 4


def test_decoding_takes_two_launches_and_larger_calls_take_the_tiles():
    decode = dataclasses.replace(tactic(16), decode=True)
    assert [len(layer_plan(tokens, choice=decode).launches) for tokens in [1, 128, 129]] == [2, 2, 5]
    for quant, longest in [(None, LONGEST_ROW // 2), ("fp8_block", LONGEST_ROW)]:
        fits, beyond = (dataclasses.replace(MODEL, hidden=longest + more, quant=quant) for more in (0, 16))
        assert layer_plan(7, fits, choice=decode).launches[0].params.window.rows == 1
        assert len(layer_plan(2, beyond, choice=decode).launches) >= 4


def test_tokens_get_teams_if_they_fill_the_gpu_evenly_and_seldom_share_experts():
    decode, llama = dataclasses.replace(tactic(16), decode=True), Model(128, 1, 5120, 1024)

    def teams(model, **tensors):
        return [layer_plan(n, model, choice=decode, **tensors).launches[0].teams for n in [1, 2, 4, 5, 12]]

    assert teams(llama) == [1, 2, 4, 1, 1]
    assert teams(PRESETS["qwen3-30b-a3b"]) == [1, 2, 1, 1, 1]
    assert teams(PRESETS["mixtral-8x7b"]) == [1] * 5
    assert teams(dataclasses.replace(llama, ep=2)) == [1] * 5
    assert teams(llama, num_tokens=empty(1, dtype=torch.int32)) == [1] * 5


@given(st.integers(1, 4096), st.integers(0, 2**19 - 1))
def test_a_counts_inverse_divides_exactly(divisor, value):
    assert 2 * value * (count_of(divisor).inverse % 2**32) >> 32 == value // divisor


def test_the_cost_model_decodes_until_experts_are_crowded_or_many():
    qwen, mixtral = (PRESETS[name].shape for name in ["qwen3-30b-a3b", "mixtral-8x7b"])
    assert [cost.prefers_decode(qwen, tokens) for tokens in [1, 8, 64]] == [True, True, False]
    assert [cost.prefers_decode(mixtral, tokens) for tokens in [1, 16]] == [True, False]


def test_only_views_that_vectors_cannot_reach_are_copied():
    def launches(view):
        return len(layer_plan(9, x=view, out=view).launches)

    wide = empty(9, 400)
    assert launches(wide[:, 8:264]) == launches(empty(9, 256))
    assert launches(wide[:, 4:260]) == launches(empty(256, 9).T) == launches(empty(9, 256)) + 2


def test_the_token_count_is_not_compiled_in(profiles):
    experts, router = MODEL.make_experts("meta"), MODEL.make_router("meta")
    with dry_run() as specs:
        for tokens in [*range(1, 301), 10_000, 100_000]:
            fused_moe(empty(tokens, 256), empty(tokens, 8, dtype=torch.float32), experts, router)
    assert len(set(specs)) <= 20
    assert set(specs) <= set(kernels.for_serving(MODEL, [Tactic(gemm1=t, gemm2=t) for t in TILES]))


def test_the_kernels_that_add_are_listed_for_every_token_count(profiles):
    experts, router = MODEL.make_experts("meta"), MODEL.make_router("meta")
    with dry_run() as specs:
        for x in [empty(tokens, 256) for tokens in [1, 300, 10_000, 1_000_000]]:
            fused_moe(x, empty(len(x), 8), experts, router, shared=x, deterministic=False)
    tactics = [Tactic(gemm1=t, gemm2=t) for t in TILES]
    assert (
        set()
        < set(specs) - set(kernels.for_serving(MODEL, tactics))
        <= set(kernels.for_adding(MODEL, tactics))
    )


def test_every_tile_that_can_be_built_has_a_pipeline_with_the_largest_epilogue():
    legal, mainloops = [], ["auto", "wgmma", "mma", "tcgen05"]
    for fields in itertools.product(
        range(16, 257, 16), [64, 128, 256], [64, 128], SCHEDULES, [1, 2], mainloops
    ):
        try:
            legal.append(Tile(**dict(zip(Tile.__annotations__, fields, strict=True))))
        except ValueError:
            continue
    assert {*TILES, *FP8_TILES, *TCGEN05_TILES} < set(legal)
    activation = Activation("silu", None, clamped=False)
    for tile in legal:
        spec = GemmSpec(
            tile=tile,
            dtype="bfloat16",
            expert_capacity=1024,
            scatter=True,
            activation=activation,
            weighting="after_bias",
        )
        for form in [None, *FORMATS.values()]:
            spec = dataclasses.replace(spec, quant=form and form.quant())
            assert spec.stages >= 2
            assert spec.layout.tensor_memory % 8 == 0
            assert spec.layout.tokens % 1024 == spec.layout.scales % 16 == spec.layout.barriers % 8 == 0


@given(models(), token_counts)
def test_the_cost_model_ranks_every_tile(model, tokens):
    for gpu in [H100, B200]:
        tiles = tiles_for(model.shape, gpu.mainloop) + TCGEN05_TILES * gpu.has_tcgen05(model.shape.format)
        for ranked in cost.rank_tiles(gpu, model.shape, tokens, tiles):
            assert sorted(map(str, ranked)) == sorted(map(str, tiles))


@pytest.mark.parametrize(("gpu", "tiles"), [(H100, TILES), (B200, PORTABLE_TILES), (B200, TCGEN05_TILES)])
def test_the_cost_model_widens_tiles_with_the_load(gpu, tiles):
    shape = PRESETS["qwen3-30b-a3b"].shape
    assert all(ranked[0].tokens <= 32 for ranked in cost.rank_tiles(gpu, shape, 1, tiles))
    assert all(ranked[0].tokens >= 128 for ranked in cost.rank_tiles(gpu, shape, 16384, tiles))
