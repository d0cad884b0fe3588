"""What `batch_invariant=True` selects, and what it refuses."""

from dataclasses import replace

import pytest

from cute_kernels.specs.gemm.spec import GemmSpec
from launch import MoeLayer, Tactic, explain, fused_moe
from launch.ops.flow import dry_run, reload_tables
from launch.problem.finalize import Finalize, Ranks
from launch.problem.gpu import B200
from launch.profiling.models import resolve
from launch.tuning import tables
from launch.tuning.space import BUCKETS, PORTABLE_TILES, TCGEN05_TILES
from launch.tuning.strategies import strategy_for
from tests.host.support import MODEL, empty, tactic
from tests.host.test_arguments import refused

LAYER = MoeLayer(MODEL.make_experts("meta"), MODEL.make_router("meta"))


def mainloops_at(tokens, gpu):
    with dry_run(gpu) as specs:
        LAYER(empty(tokens, 256), empty(tokens, 8), batch_invariant=True)
    return tuple(spec.tile.mainloop for spec in specs if isinstance(spec, GemmSpec))


@pytest.mark.parametrize("quant", [None, "fp8_block"])
def test_it_keeps_the_tuned_tiles_and_leaves_out_only_the_decode_kernels(quant):
    experts = resolve("qwen3-30b-a3b", quant=quant).make_experts("meta")
    with dry_run():
        assert explain(1, experts, 8).tactic.decode
        for tokens in BUCKETS:
            usual, invariant = (explain(tokens, experts, 8, batch_invariant=flag) for flag in (False, True))
            assert usual.table is not None
            assert (invariant.tactic, invariant.table) == (replace(usual.tactic, decode=False), usual.table)


@pytest.mark.parametrize(("largest", "expected"), [(16384, ("tcgen05", "mma")), (512, ("mma", "mma"))])
def test_a_table_that_mixes_mainloops_gives_each_gemm_one(profiles, largest, expected):
    fast, portable = TCGEN05_TILES[0], PORTABLE_TILES[0]
    winners = {
        1: Tactic(gemm1=portable, gemm2=fast, decode=True),
        64: Tactic(gemm1=fast, gemm2=fast),
        largest: Tactic(gemm1=fast, gemm2=portable),
    }
    entries = {tokens: tables.Entry(winner, {}) for tokens, winner in winners.items()}
    tables.save(tables.Key(B200, MODEL.shape), entries, profiles)
    reload_tables()
    assert {mainloops_at(tokens, B200) for tokens in [*BUCKETS, 100_000]} == {expected}


def test_what_would_break_it_is_refused():
    call = fused_moe, empty(5, 256), empty(5, 8), LAYER.experts, LAYER.router
    refused("needs deterministic=True", *call, batch_invariant=True, deterministic=False)
    refused("needs a tactic with decode=False", *call, batch_invariant=True, tactic=tactic(16, decode=True))
    refused("batch_invariant='yes'", *call, batch_invariant="yes")


def test_the_sum_over_ranks_is_never_left_to_the_process_group():
    ranks = Ranks(
        world=2, max_tokens=8, hidden=256, buffer_bytes=2**20, has_group=True, measured={4: "group"}
    )
    assert strategy_for(Finalize(ranks=ranks), 4, 256) == "group"
    assert strategy_for(Finalize(ranks=ranks), 4, 256, batch_invariant=True) == "one_shot"
    with pytest.raises(ValueError, match="needs the fused sum over ranks, but a message of 9 x 256"):
        strategy_for(Finalize(ranks=ranks), 9, 256, batch_invariant=True)
