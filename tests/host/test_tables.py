import collections
import dataclasses
import itertools
import json
import multiprocessing
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launch import Tactic, Tile, explain, fused_moe
from launch.ops.flow import dry_run, reload_tables
from launch.problem.gpu import H100, Gpu
from launch.problem.shape import AllreduceShape, LayerShape
from launch.profiling import models
from launch.tuning import selection, tables
from launch.tuning.space import BUCKETS, TILES, bucket_of, nearby_bucket
from launch.tuning.tables import Entry, Key
from tests.host.support import MODEL, empty, tactic

KEY = Key(H100, MODEL.shape)
SAMPLES = Path(__file__).with_name("samples")
CHECKOUT = Path(__file__).resolve().parents[2]


def save(location, key=KEY, **tokens_by_bucket):
    buckets = {int(name[1:]): Entry(tactic(tokens), {}) for name, tokens in tokens_by_bucket.items()}
    path = tables.save(key, buckets, location)
    reload_tables()
    return path


def choice(tokens):
    with dry_run():
        return explain(tokens, MODEL.make_experts("meta"), MODEL.top_k)


@given(st.sets(st.integers(1, 10**5), min_size=1), st.integers(1, 10**6))
def test_a_bucket_serves_only_counts_near_it(buckets, tokens):
    bucket = nearby_bucket(tokens, buckets)
    assert bucket is None or (bucket < 2 * tokens and (tokens <= 1.25 * bucket or bucket >= BUCKETS[-1]))
    assert nearby_bucket(tokens, {*buckets, tokens}) == tokens


@given(st.integers(0, 10**6))
def test_a_full_table_rounds_up_and_its_largest_bucket_serves_all_above_it(tokens):
    expected = min((bucket for bucket in BUCKETS if bucket >= tokens), default=16384)
    assert nearby_bucket(tokens, BUCKETS) == bucket_of(tokens) == expected


def test_calls_launch_a_nearby_buckets_tactic_or_else_the_cost_models(profiles):
    untuned = {tokens: choice(tokens).tactic for tokens in [2, 11, 48, 121, 4096, 100_000]}
    path = save(profiles, t1=16, t8=48, t96=80)
    for tokens, bucket, width in [(1, 1, 16), (5, 8, 48), (9, 8, 48), (49, 96, 80), (97, 96, 80)]:
        assert (choice(tokens).bucket, choice(tokens).table) == (bucket, path)
        with dry_run() as specs:
            fused_moe(
                empty(tokens, 256), empty(tokens, 8), MODEL.make_experts("meta"), MODEL.make_router("meta")
            )
        assert [spec.tile.tokens for spec in specs if hasattr(spec, "tile")] == [width, width]
    for tokens, expected in untuned.items():
        assert (choice(tokens).tactic, choice(tokens).table) == (expected, None)
        assert f"no table has a bucket near {tokens} tokens" in str(choice(tokens))


def test_another_gpu_or_layer_does_not_match(profiles):
    save(profiles, Key(H100._replace(name="NVIDIA H200"), MODEL.shape), t8=48)
    save(profiles, Key(H100, MODEL.shape._replace(activation="gelu")), t8=48)
    assert choice(8).table is None
    assert "cost model" in str(choice(8))


entries = st.builds(
    Entry,
    st.builds(Tactic, gemm1=st.sampled_from(TILES), gemm2=st.sampled_from(TILES)),
    st.dictionaries(st.text(), st.text() | st.floats(allow_nan=False, allow_infinity=False), max_size=2),
)
keys = st.builds(
    Key, st.builds(Gpu, st.text(max_size=4), st.just("sm_90a"), st.just(132)), st.just(MODEL.shape)
)


@given(runs=st.lists(st.tuples(keys, st.dictionaries(st.integers(1, 6), entries)), min_size=1, max_size=4))
def test_runs_merge_and_the_latest_wins(tmp_path_factory, runs):
    path, expected = tmp_path_factory.mktemp("merge") / "all.json", {}
    for key, buckets in runs:
        assert tables.save(key, buckets, path) == path
        expected.setdefault(key, {}).update(buckets)
    assert tables.read(path) == expected


def write_buckets(folder, first):
    for tokens in range(first, first + 20):
        tables.save(KEY, {tokens: Entry(tactic(16), {})}, folder)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_simultaneous_writers_lose_nothing(tmp_path):
    with multiprocessing.get_context("fork").Pool(4) as pool:
        pool.starmap(write_buckets, [(tmp_path, first) for first in (1, 21, 41, 61)])
    (path,) = tmp_path.glob("*.json")
    assert list(tables.read(path)[KEY]) == list(range(1, 81))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_bom_and_crlf_read_the_same(profiles, encoding):
    path = save(profiles, t8=48)
    expected = tables.read(path)
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert tables.read(path) == expected


DAMAGE = {
    "empty": lambda text: "",
    "cut off": lambda text: text[:200],
    "not an object": lambda text: "[]",
    "unknown schedule": lambda text: text.replace("single", "quantum"),
    "unknown field": lambda text: text.replace('"depth"', '"colour"'),
    "illegal tile": lambda text: text.replace('"tokens": 48', '"tokens": 4800'),
    "another GPU's mainloop": lambda text: re.sub(r'("channels": 128.*)"auto"', r'\1"tcgen05"', text),
    "nested without end": lambda text: "[" * 100_000,
    "quoted size": lambda text: text.replace('"hidden": 256', '"hidden": "256"'),
    "newer format": lambda text: text.replace('"format": 1', '"format": 99'),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_table_warns_and_is_never_overwritten(profiles, damage):
    default = choice(8)
    path = save(profiles, t8=48)
    text = DAMAGE[damage](path.read_text())
    path.write_text(text)
    with pytest.warns(UserWarning, match=re.escape(str(path))):
        assert choice(8) == default
    with pytest.warns(UserWarning, match="left as it is"):
        save(profiles, t8=80)
    with pytest.warns(UserWarning, match="ignored"):
        assert choice(8).tactic == tactic(80)
    assert path.read_text() == text


def test_a_tile_that_the_layers_format_cannot_use_is_found_in_its_file(profiles):
    shape, tile = (
        MODEL.shape._replace(dtype="fp8_block"),
        Tile(tokens=160, channels=256, schedule="cooperative"),
    )
    path = tables.save(Key(H100, shape), {8: Entry(Tactic(gemm1=tile, gemm2=tile), {})}, profiles)
    with pytest.warns(UserWarning, match=f"{re.escape(str(path))}.*leaves no registers"):
        assert selection.choose(H100, shape, 8).table is None


def test_a_checkouts_new_table_also_goes_to_the_users_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    monkeypatch.delenv(tables.VARIABLE, raising=False)
    assert tables.destinations(KEY, None) == [CHECKOUT / "profiles", tmp_path / "cute-moe/profiles"]
    assert tables.destinations(KEY, tmp_path / "own") == [tmp_path / "own"]
    monkeypatch.setenv(tables.VARIABLE, str(tmp_path / "chosen"))
    assert tables.destinations(KEY, None) == [tmp_path / "chosen"]


def test_a_user_with_no_home_gets_the_other_tables(homeless, tmp_path, monkeypatch):
    monkeypatch.setenv(tables.VARIABLE, str(tmp_path))
    save(tmp_path, t8=48)
    assert choice(8).tactic == tactic(48)
    reload_tables()


def test_the_variable_overrides_bucket_by_bucket(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.delenv(tables.VARIABLE, raising=False)
    assert tables.locations()[0] == CHECKOUT / "profiles"
    monkeypatch.setenv(tables.VARIABLE, str(tmp_path / "mine.json"))
    save(tmp_path / "data/cute-moe/profiles", t8=16, t64=32)
    save(tables.locations()[0], t8=48)
    assert [choice(8).tactic, choice(64).tactic] == [tactic(48), tactic(32)]
    reload_tables()


def test_a_table_of_format_1_opens_whole():
    """Never edit the sample: a new format gets one of its own."""
    path = SAMPLES / "format-1.json"
    (table,) = json.loads(path.read_text())["tables"]
    ((key, buckets),) = tables.read(path).items()
    assert key == Key(Gpu(**table["gpu"]), models.resolve("qwen3-30b-a3b").shape)
    assert tuple(buckets) == BUCKETS
    for bucket in table["buckets"]:
        entry = buckets[bucket["tokens"]]
        assert entry.tactic == Tactic(**{name: Tile(**tile) for name, tile in bucket["tactic"].items()})
        assert entry.measured == bucket["measured"]


def test_a_table_of_format_1_with_decode_tactics_opens_whole():
    ((key, buckets),) = tables.read(SAMPLES / "format-1-decode.json").items()
    assert key.shape == models.resolve("qwen3-30b-a3b", quant="fp8_block").shape
    assert [tokens for tokens in BUCKETS if buckets[tokens].tactic.decode] == [1, 2, 4]
    assert buckets[16384].tactic.gemm1 == Tile(tokens=128, channels=256, schedule="tokenwise")


def test_a_table_of_format_1_that_names_mainloops_opens_whole():
    path = SAMPLES / "format-1-mainloop.json"
    (table,) = json.loads(path.read_text())["tables"]
    (buckets,) = tables.read(path).values()
    assert [{"tokens": n, **dataclasses.asdict(entry)} for n, entry in buckets.items()] == table["buckets"]


def test_an_allreduce_table_of_format_1_opens_whole():
    ((key, buckets),) = tables.read(SAMPLES / "format-1-allreduce.json").items()
    assert key == Key(H100, AllreduceShape(world=2, hidden=2048))
    assert {tokens: (entry.tactic.strategy, entry.measured["us"]) for tokens, entry in buckets.items()} == {
        1: ("one_shot_pull", 2245.4),
        32: ("one_shot_pull", 2252.3),
    }


def test_a_new_field_in_the_key_keeps_every_table_and_its_text(shipped, profiles, monkeypatch):
    fields, defaults = [*LayerShape._fields, "novel"], [*LayerShape._field_defaults.values(), 0]

    class Wider(collections.namedtuple("Fields", fields, defaults=defaults)):
        __annotations__ = LayerShape.__annotations__ | {"novel": int}
        format, operands = LayerShape.format, LayerShape.operands

    monkeypatch.setattr(tables, "LayerShape", Wider)
    wider = [(key._replace(shape=Wider(*key.shape)), buckets) for key, buckets in shipped]
    assert [
        table for path in CHECKOUT.glob("profiles/*.json") for table in tables.read(path).items()
    ] == wider
    for key, buckets in wider:
        assert "novel" not in tables.save(key, buckets, profiles).read_text()


def test_every_16_bit_preset_has_a_whole_shipped_table_and_blackwell_has_none(shipped):
    assert {(key.gpu.arch, tuple(buckets)) for key, buckets in shipped} == {("sm_90a", BUCKETS)}
    for name in (name for name, model in models.PRESETS.items() if model.quant is None):
        layers = itertools.product([1, 2, 4, 8, 16], [None, "fp8_block"])
        shapes = (models.resolve(name, tp=tp, quant=quant).shape for tp, quant in layers)
        assert any(Key(H100, shape) in dict(shipped) for shape in shapes), name


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gpt-oss-120b-mxfp4", {}),
        ("gpt-oss-120b-mxfp4", {"input_quant": "fp8"}),
        ("deepseek-v4-flash-mxfp4", {"tp": 4}),
        ("deepseek-v4-flash-mxfp4", {"tp": 4, "input_quant": "fp8"}),
        ("kimi-k2.5", {"tp": 8}),
        ("qwen3-30b-a3b", {"quant": "int4"}),
        ("qwen3-30b-a3b", {"quant": "nvfp4"}),
    ],
)
def test_the_4_bit_layers_have_shipped_tables(shipped, name, options):
    assert models.resolve(name, **options).shape in [key.shape for key, _ in shipped]
