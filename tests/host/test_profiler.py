"""The profiler end to end, with real worker processes and a stand-in for the GPU."""

import dataclasses
import json

import pytest
import torch

from launch import Tactic, Tile
from launch.problem.gpu import B200, H100
from launch.profile import main, profile
from launch.profiling import cli, referee
from launch.profiling.models import Model
from launch.profiling.workload import Workload
from launch.runtime import compiler, driver
from launch.tuning import cost, selection, tables
from launch.tuning.space import TCGEN05_TILES
from tests.host.support import MODEL

RANK_TILES = cost.rank_tiles
SIZES = {"experts": 8, "top_k": 2, "hidden": 256, "intermediate": 128}
CANDIDATES = [Tile(tokens=tokens, channels=64) for tokens in (16, 32, 48, 64)]


def pair(first, second):
    return Tactic(gemm1=Tile(tokens=first, channels=64), gemm2=Tile(tokens=second, channels=64))


@pytest.fixture
def faults(monkeypatch, profiles):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(driver, "current_gpu", lambda: H100)
    monkeypatch.setattr(driver, "cuda_version", lambda: 13000)
    monkeypatch.setattr(compiler, "binaries", lambda *_: {})
    monkeypatch.setattr(cost, "rank_tiles", lambda *_: (CANDIDATES, CANDIDATES))
    monkeypatch.setattr(referee, "TRIALS", "tests.host.fake_trials")
    monkeypatch.setattr(referee, "TRIAL_TIMEOUT", 2.0)
    monkeypatch.setattr(cost, "prefers_decode", lambda *_: False)
    monkeypatch.setenv("FAULTS", "{}")
    monkeypatch.setenv("DECODE_US", "200")
    return lambda chosen: monkeypatch.setenv("FAULTS", json.dumps(chosen))


@pytest.mark.filterwarnings("error:.*another program")
def test_each_gemm_gets_its_own_best_tile_and_calls_use_it_at_once(faults, profiles):
    assert selection.choose(H100, MODEL.shape, 5).table is None
    report = profile(buckets=[8, 1, 8], **SIZES)
    assert [(r.tokens, r.tactic, r.us, r.cost_model_us, r.over_floor) for r in report.results] == [
        (tokens, pair(48, 32), 100, 148, 2) for tokens in (1, 8)
    ]
    assert report.table.parent == profiles
    assert selection.choose(H100, MODEL.shape, 5).tactic == pair(48, 32)


def test_the_decode_kernels_take_the_buckets_where_they_run_and_win(faults, monkeypatch):
    monkeypatch.setenv("DECODE_US", "90")
    report = profile(buckets=[128, 129], **SIZES)
    assert [(r.tactic.decode, r.us) for r in report.results] == [(True, 90), (False, 100)]
    assert selection.choose(H100, MODEL.shape, 100).tactic == dataclasses.replace(pair(48, 32), decode=True)


@pytest.mark.parametrize("fault", ["wrong", "raises", "crashes", "hangs", "fails when timed"])
def test_a_bad_candidate_costs_only_itself(faults, fault):
    faults({"gemm1 48": fault})
    with pytest.warns(UserWarning, match="48x64x64 single .* was left out"):
        assert profile(buckets=[1], **SIZES).results[0].tactic == pair(64, 32)


@pytest.mark.parametrize("fault", ["raises", "fails when timed"])
@pytest.mark.parametrize("gemm", ["gemm1", "gemm2"])
def test_even_the_first_candidate_may_be_bad(faults, gemm, fault):
    faults({f"{gemm} 16": fault})
    with pytest.warns(UserWarning, match="left out"):
        (result,) = profile(buckets=[1], **SIZES).results
    assert (result.tactic, result.cost_model_us) == (pair(48, 32), None)


@pytest.mark.parametrize("fault", ["wrong", "fails when timed"])
def test_nothing_is_saved_if_nothing_works(faults, profiles, fault):
    faults({"all": fault})
    with pytest.raises(RuntimeError, match=r"nothing was saved.*no tactic works"):
        profile(buckets=[1], **SIZES)
    assert not profiles.exists()


@pytest.mark.parametrize(
    ("variable", "value", "sign"),
    [("BANDWIDTH_SHARE", "0.48", "only 48% of its peak"), ("SLOWEST_ROUND", "4", "2.0 times the median")],
)
def test_a_busy_gpu_is_reported(faults, monkeypatch, variable, value, sign):
    monkeypatch.setenv(variable, value)
    with pytest.warns(UserWarning, match=f"at 1 tokens, another program seems to be using the GPU.*{sign}"):
        profile(buckets=[1], **SIZES)


def test_the_command_logs_its_progress_and_says_where_each_copy_is(faults, monkeypatch, tmp_path, capsys):
    places = [tmp_path / "checkout", tmp_path / "user"]
    monkeypatch.setattr(tables, "destinations", lambda key, out: places)
    main(buckets="1,8", out=None, of_allreduce=False, **dict.fromkeys(cli._MODEL_OPTIONS) | SIZES)
    printed, logged = capsys.readouterr()
    first, copy = (next(place.glob("*.json")) for place in places)
    assert first.read_text() == copy.read_text()
    assert f"Saved in {first}\nAlso saved in {copy}" in printed
    assert logged.splitlines() == ["Timing 0/2", "Timing 1/2", "Timing 2/2"]


def test_out_overrides_the_folder_and_is_checked_first(faults, tmp_path):
    path = tmp_path / "new" / "table.json"
    assert profile(buckets=[4], out=path, **SIZES).table == path
    assert list(tables.read(path)) == [tables.Key(H100, MODEL.shape)]
    with pytest.raises(ValueError, match="cannot write the table"):
        profile(buckets=[4], out=path / "below", **SIZES)


@pytest.fixture
def blackwell(faults, monkeypatch):
    monkeypatch.setattr(driver, "current_gpu", lambda: B200)
    monkeypatch.setattr(cost, "rank_tiles", RANK_TILES)
    return faults


def test_on_blackwell_the_tcgen05_tiles_that_passed_reach_the_table_and_are_used(blackwell):
    blackwell({"gemm1 64": "wrong"})
    with pytest.warns(UserWarning, match=r"64x.* was left out: its result differs"):
        tactic = profile(buckets=[300], **SIZES).results[0].tactic
    assert [(tile.tokens, tile.mainloop) for tile in [tactic.gemm1, tactic.gemm2]] == [(32, "tcgen05")] * 2
    assert selection.choose(B200, MODEL.shape, 300).tactic == tactic


def test_on_blackwell_every_tcgen05_tile_is_checked_and_none_that_failed_is_saved(blackwell):
    blackwell({"tcgen05": "wrong"})
    with pytest.warns(UserWarning, match="left out") as caught:
        table = profile(buckets=[300], **SIZES).table
    assert "tcgen05" not in table.read_text()
    for tile in TCGEN05_TILES:
        assert any(f"{tile} | " in str(warning.message) for warning in caught)
        assert any(f" | {tile} was" in str(warning.message) for warning in caught)


def test_the_workload_is_skewed_like_a_trained_model_or_even():
    ids, even_ids = (b.topk_ids for b in Workload(Model(32, 8, 8, 8), 512, [True, False], "cpu").batches[:2])
    loads, even = (chosen.flatten().bincount(minlength=32).double() for chosen in (ids, even_ids))
    assert even.std() / even.mean() < 0.15
    assert 0.5 < loads.std() / loads.mean() < 1.2
    assert 2 < loads.max() / loads.mean() < 4
    assert (ids.sort().values.diff() > 0).all()


def test_the_workload_reads_every_expert_before_it_reads_one_again():
    batches = Workload(Model(32, 4, 8, 8), 1, [True], "cpu").batches
    assert torch.cat([batch.topk_ids for batch in batches[:8]]).flatten().sort().values.tolist() == list(
        range(32)
    )
