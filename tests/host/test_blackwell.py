"""Planning for sm100, and the arithmetic of the tcgen05 mainloop."""

import itertools
import logging
from dataclasses import replace

import pytest
import typer
from typer.testing import CliRunner

from cute_kernels.specs import tcgen05
from cute_kernels.specs.gemm.spec import GemmSpec
from launch import Tactic, Tile, fused_moe
from launch import compile as compile_command
from launch.formats import FORMATS
from launch.ops.flow import dry_run, reload_tables
from launch.problem.gpu import B200, B300, H100
from launch.profiling.models import PRESETS, resolve
from launch.runtime import compiler
from launch.tuning import selection, tables
from launch.tuning.space import TCGEN05_TILES
from tests.gpu.formats import EIGHT_BIT
from tests.host.support import MODEL, empty, layer_plan

FAST = Tactic(gemm1=TCGEN05_TILES[-1], gemm2=TCGEN05_TILES[0])


def kernels_of(model, counts, gpu=B200):
    experts, router = model.make_experts("meta"), model.make_router("meta")
    with dry_run(gpu) as specs:
        for tokens in counts:
            fused_moe(empty(tokens, model.hidden), empty(tokens, model.experts), experts, router)
    return specs


def mainloops_of(specs):
    return {spec.tile.mainloop for spec in specs if isinstance(spec, GemmSpec)}


@pytest.mark.parametrize("quant", [None, *FORMATS])
@pytest.mark.parametrize("name", PRESETS)
def test_every_model_and_format_is_portable_by_default(name, quant):
    for gpu in [B200, B300]:
        specs = kernels_of(
            resolve(name, quant=quant, group_size=32 if quant == "int4" else None), [1, 4, 300, 20_000], gpu
        )
        assert mainloops_of(specs) == {"mma"}


def test_only_int8_lacks_tcgen05_on_the_b300():
    assert layer_plan(9, resolve(quant="fp8_block"), choice=FAST, gpu=B300).launches
    with pytest.raises(ValueError, match="cannot run on NVIDIA B300: on sm_103, tcgen05 has no INT8"):
        layer_plan(9, resolve(quant="int8_channel"), choice=FAST, gpu=B300)


def test_one_line_advises_profiling_until_there_is_a_table(profiles, caplog):
    selection._advise_once.cache_clear()
    kernels_of(MODEL, [300], H100)
    assert not caplog.records
    kernels_of(MODEL, [300, 5000])
    ((name, level, message),) = caplog.record_tuples
    assert (name, level) == ("launch", logging.WARNING)
    assert "NVIDIA B200. `python -m launch.profile`" in message

    selection._advise_once.cache_clear()
    tables.save(tables.Key(B200, MODEL.shape), {512: tables.Entry(FAST, {})}, profiles)
    reload_tables()
    assert mainloops_of(kernels_of(MODEL, [300])) == {"tcgen05"}
    assert mainloops_of(kernels_of(MODEL, [300], H100)) == {"wgmma"}
    assert len(caplog.records) == 1


@pytest.mark.parametrize(("gpu", "mainloop"), [(H100, "tcgen05"), (B200, "wgmma")])
def test_another_architectures_mainloop_is_refused(gpu, mainloop):
    tile = Tile(tokens=32, channels=128, mainloop=mainloop)
    with pytest.raises(ValueError, match=f"{mainloop} cannot run on {gpu.name}"):
        layer_plan(9, choice=Tactic(gemm1=tile, gemm2=tile), gpu=gpu)


@pytest.mark.parametrize(
    ("gpu", "quant", "mainloops"),
    [(B200, None, {"mma", "tcgen05"}), (B300, None, {"mma", "tcgen05"}), (B300, "int8_channel", {"mma"})],
)
def test_the_compile_command_lists_the_mainloops_that_run(profiles, monkeypatch, gpu, quant, mainloops):
    asked = {}
    monkeypatch.setattr(compiler, "binaries", lambda specs, arch, _: asked.update({arch: specs}))
    monkeypatch.setattr(compiler, "cached", lambda *_: True)
    app = typer.Typer()
    app.command()(compile_command.main)
    options = f"--experts 8 --top-k 2 --hidden 256 --intermediate 128 --quant {quant or 'none'} --ranks 2"
    assert f"sm{gpu.arch[3:-1]} kernels" in CliRunner().invoke(app, f"{options} --arch {gpu.arch}").output
    assert mainloops_of(asked[gpu.arch]) == mainloops
    assert set(kernels_of(replace(MODEL, quant=quant), [1, 5, 17, 300, 100_000], gpu)) <= asked[gpu.arch]


def tcgen05_specs():
    for tokens, warpgroups, quant, gather in itertools.product(
        range(16, 161, 16), [1, 2], [None, *EIGHT_BIT], [False, True]
    ):
        schedule = ["single", "cooperative"][warpgroups - 1]
        tile = Tile(tokens=tokens, channels=128 * warpgroups, schedule=schedule, mainloop="tcgen05")
        operands = replace(MODEL, quant=quant).shape.operands._asdict()
        yield GemmSpec(**operands, out_dtype="bfloat16", tile=tile, expert_capacity=256, gather=gather)


def test_buffers_fit_a_legal_allocation():
    for spec in tcgen05_specs():
        tmem, columns = spec.tmem, spec.tile.warpgroups_per_tile * spec.tile.tokens
        assert tmem.allocated_columns in (32, 64, 128, 256, 512)
        assert tmem.buffers * columns <= tmem.allocated_columns
        assert tmem.buffers >= (2 if columns <= 256 else 1)


def test_each_warp_fetches_its_own_quarter_of_the_lanes():
    for warp in range(4):
        firsts = [tcgen05.place(16 * tcgen05.strip(warp, mma), 511) >> 16 for mma in range(2)]
        assert [first + lane for first in firsts for lane in range(16)] == [*range(32 * warp, 32 * warp + 32)]


def test_the_warpgroups_deal_no_more_registers_than_they_start_with():
    for spec in tcgen05_specs():
        initial, consumer, producer, issuer = spec.warps.registers
        assert producer + spec.warps.consumers * consumer + issuer <= spec.threads // 128 * initial <= 512
        assert max(producer, issuer) <= initial <= consumer


def test_barriers_count_every_arrival():
    """By whether it gathers and has block scales: a stage's producers, then a tile's loading warps."""
    expected = {
        (False, False): (1 + 1, 1),
        (True, False): (1 + 96, 3),
        (False, True): (2 * (1 + 32), 1),
        (True, True): (1 + 32 + 96 + 3, 3),
    }
    for spec in tcgen05_specs():
        warps, by_block, consumers = spec.warps, spec.weights.by_block, spec.tile.channels // 32
        producers, loaders = expected[spec.gather, by_block]
        assert (warps.producer_arrivals, warps.queue_arrivals) == (producers, loaders + consumers + 1)
        assert warps.consumer_arrivals == (consumers if by_block else 1)


@pytest.mark.parametrize("quant", [None, "fp8_block"])
@pytest.mark.parametrize("tile", TCGEN05_TILES, ids=str)
def test_boxes_bring_the_bytes_that_a_stage_expects(tile, quant):
    plan = layer_plan(
        300, resolve("qwen3-30b-a3b", quant=quant), choice=Tactic(gemm1=tile, gemm2=tile), gpu=B200
    )
    first, second = (launch for launch in plan.launches if isinstance(launch.spec, GemmSpec))
    assert first.maps[0].layout.box == (64, 8, 2, tile.channels // 16, 1)
    assert [m.layout.box for m in second.maps[:2]] == [(64, tile.channels, 1), (64, second.spec.token_box)]
    assert tile.tokens % second.spec.token_box == second.spec.token_box * 128 % 1024 == 0
