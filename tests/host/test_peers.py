"""The comparison with other libraries: its staging, its inputs, its floor and its report."""

import importlib.metadata

import pytest

from benchmarks.peers import archives, stage, workload
from benchmarks.peers.report import cases_of
from launch import Experts, reference
from launch.profiling.timer import Ceilings

CASE = {"shape": "layer", "tokens": 8, "bytes": 30e6, "flops": 1e9}


def test_staging_refuses_dsl_4_8_before_it_downloads_anything(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", {"nvidia-cutlass-dsl": "4.8.0"}.__getitem__)
    monkeypatch.setattr(archives, "download", pytest.fail)
    with pytest.raises(SystemExit, match=r"DSL 4\.8\.0.*install nvidia-cutlass-dsl 4\.9"):
        stage.main()


def test_a_speed_up_is_over_the_fastest_correct_peer():
    times = {"cute-moe": 20, "cute-moe/nondeterministic": 15, "vllm": 40, "vllm/default": 30, "deepgemm": 35}
    rows = [CASE | {"contender": name, "us": us} for name, us in times.items()]
    rows += [
        CASE | {"contender": "deepgemm/mega", "us": 1, "failure": "wrong result"},
        CASE | {"contender": "flashinfer", "failure": "it raised"},
    ]
    (case,) = cases_of(rows, Ceilings(read_tbps=3, matmul_tflops=1000))
    assert case.us == {"cute-moe": 20, "cute-moe/nondeterministic": 15, "vllm": 30, "deepgemm": 35}
    assert (case.floor_us, case.speed_up("cute-moe"), case.speed_up("cute-moe/nondeterministic")) == (
        10,
        1.5,
        2,
    )


@pytest.mark.parametrize("form", workload.FORMATS)
def test_the_workload_is_a_layer_that_the_library_takes(form):
    shape = workload.Shape(experts=2, top_k=2, hidden=384, intermediate=128)
    weights, batches = (
        workload.make_weights(shape, form, "cpu"),
        workload.make_batches(shape, 8, device="cpu"),
    )
    expected = workload.reference(batches[0], weights)
    actual = reference.fused_experts(*batches[0], Experts(**weights._asdict()))
    assert (actual - expected).norm() < workload.FORMATS[form].tolerance * expected.norm()
    assert workload.demand(batches, weights).flops == 8 * 2 * 6 * 384 * 128
