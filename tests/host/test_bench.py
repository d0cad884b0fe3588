"""What `python -m launch.bench` reports, given its measurements."""

import json
import sys

import pytest
import torch

from launch import bench
from launch.problem.gpu import H100
from launch.profiling import benchmark, cli, contention, timer
from launch.runtime import driver


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    def measure(model, tokens, skewed, ceilings, deterministic):
        baseline = None if model.quant else 9.0 * tokens
        return benchmark.Measurement(tokens, (2.0 + deterministic) * tokens, tokens, baseline, 1.0, "", False)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["bench", "--tokens", "1,96", *arguments])
        with pytest.raises(SystemExit) as stop:
            cli.run(bench.main, "bench")
        return stop.value.code, *capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(driver, "current_gpu", lambda: H100)
    monkeypatch.setattr(timer, "measure_ceilings", lambda *_: timer.Ceilings(3.0, 600.0))
    monkeypatch.setattr(contention, "bandwidth_share", lambda: 0.95)
    monkeypatch.setattr(benchmark, "measure", measure)
    return run


def test_the_plot_names_the_layer_the_gpu_and_each_contender(run, tmp_path):
    status, printed, _ = run("--plot")
    drawn = (tmp_path / "bench.svg").read_text()
    assert (status, "/ floor" in printed) == (0, True)
    assert all(text in drawn for text in ["128 experts", H100.name, "cute-moe", "torch._grouped_mm", ">96<"])


def test_json_stays_json_beside_a_plot(run, tmp_path):
    _, printed, _ = run("--json", "--quant", "fp8_block", "--nondeterministic", "--plot-file", "own.png")
    report = json.loads(printed)
    assert (report["deterministic"], [row["us"] for row in report["results"]]) == (False, [2, 192])
    assert [path.read_bytes()[1:4] for path in tmp_path.iterdir()] == [b"PNG"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--plot-file", "own.txt"], "own.txt must end in .svg, .png or .pdf"),
        (["--plot-file", "absent/own.svg"], "folder absent does not exist"),
        (["--plot", "--allreduce"], "not for --allreduce"),
    ],
)
def test_a_plot_that_cannot_be_drawn_is_refused_before_timing(run, arguments, message):
    status, printed, errors = run(*arguments)
    assert (status, printed, message in errors) == (1, "", True)


def test_missing_matplotlib_names_the_extra(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "cute-moe[plot]" in run("--plot")[2]


@pytest.mark.filterwarnings("always")
def test_a_busy_gpu_is_reported(run, monkeypatch):
    assert "another program" not in run()[2]
    monkeypatch.setattr(contention, "bandwidth_share", lambda: 0.45)
    assert "warning: another program seems to be using the GPU" in run()[2]
