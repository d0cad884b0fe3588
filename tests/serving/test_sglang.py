"""The plug-in in a real SGLang, switched on as a user would do it, beside the same engine without it."""

import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.gpu.support import has_gpu
from tests.serving import checkpoints
from tests.serving.agreement import assert_agree

pytestmark = [
    pytest.mark.skipif(importlib.util.find_spec("sglang") is None, reason="SGLang is not installed"),
    pytest.mark.skipif(not has_gpu(), reason="needs a Hopper or Blackwell GPU"),
]

ROOT = Path(__file__).resolve().parents[2]
ENGINE_SECONDS = 900  # which may include compiling every kernel, the engine's and ours
LOG_CHARACTERS = 5000
# Without SGLANG_HOST_IP, the engine finds its own address by connecting to one outside.
OFFLINE = {
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
}
ALL_OURS = f"cute-moe runs {checkpoints.LAYERS} of {checkpoints.LAYERS} MoE layers"
WITH_LOGITS, WITH_IDS = {"ours with logits"}, {"ours with ids"}


class Run(NamedTuple):
    batch: list
    alone: list  # the first prompt's tokens, when it is the only request
    events: set
    log: str


def serve(model, mode, folder, switch):
    """Runs one engine, in a process group of its own so that none of its children outlives the test."""
    folder.mkdir()
    environment = {name: value for name, value in os.environ.items() if name != "CUTE_MOE"} | OFFLINE | switch
    command = [sys.executable, "-m", "tests.serving.sglang_engine", model, mode, folder]
    with (folder / "log").open("w") as file:
        engine = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=file, stderr=file, start_new_session=True
        )
        with contextlib.suppress(subprocess.TimeoutExpired):
            engine.wait(ENGINE_SECONDS)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(engine.pid, signal.SIGKILL)
        engine.wait()
    log = (folder / "log").read_text()
    assert (folder / "outputs.json").exists(), f"{folder.name} failed:\n{log[-LOG_CHARACTERS:]}"
    events = (folder / "events").read_text().splitlines() if (folder / "events").exists() else []
    return Run(**json.loads((folder / "outputs.json").read_text()), events=set(events), log=log)


def compare(folder, name, modes, expanded=False):
    """Starts stock SGLang, and ours in each mode, all at once. Asserts that they agree, and returns ours.

    Stock is given the `expanded` checkpoint where it has no kernel of its own for the format on every GPU.
    """
    model = checkpoints.write(folder, name)
    stock_model = checkpoints.write(folder, name, expanded=True) if expanded else model
    with ThreadPoolExecutor(1 + len(modes)) as pool:
        started = [pool.submit(serve, model, mode, folder / mode, {"CUTE_MOE": "1"}) for mode in modes]
        stock = serve(stock_model, "stock", folder / "stock", {})
        runs = [run.result() for run in started]
    assert stock.events == {"stock"}
    assert "cute-moe runs" not in stock.log
    for run in runs:
        assert ALL_OURS in run.log
        assert_agree(run.batch, stock.batch, checkpoints.SCHEMES[name].quantizes_input)
    return runs


@pytest.mark.parametrize("name", ["bf16", "fp8_block"])
def test_eager_calls_and_graphs_agree_with_stock(tmp_path, name):
    eager, graphs = compare(tmp_path, name, ["eager", "graphs"])
    assert eager.events == graphs.events == WITH_LOGITS


@pytest.mark.parametrize(
    "name", ["fp16", "fp8_tensor", "fp8_channel", "int8_sglang", "gpt_oss", "int4", "nvfp4_modelopt"]
)
def test_other_formats_agree_with_stock(tmp_path, name):
    (run,) = compare(tmp_path, name, ["graphs"], expanded=name in ("int4", "nvfp4_modelopt"))
    assert run.events == WITH_LOGITS


def test_a_shared_expert_and_a_scaling_factor_agree_with_stock(tmp_path):
    (run,) = compare(tmp_path, "shared_expert", ["graphs"])
    assert run.events in (WITH_LOGITS, WITH_IDS)  # the latter if the engine makes it one of the experts


def test_graphs_see_weights_that_are_loaded_later(tmp_path):
    (run,) = compare(tmp_path, "fp8_block", ["reloaded"])
    assert run.events == WITH_LOGITS


def test_the_engine_routes_when_it_returns_the_ids(tmp_path):
    (run,) = compare(tmp_path, "bf16", ["returns_ids"])
    assert run.events == WITH_IDS


def test_deterministic_inference_is_batch_invariant(tmp_path):
    (run,) = compare(tmp_path, "bf16", ["deterministic"])
    assert run.events == WITH_LOGITS
    assert run.alone == run.batch[0]


def test_prefill_can_be_captured(tmp_path):
    (run,) = compare(tmp_path, "bf16", ["prefill_graphs"])
    assert run.events == WITH_LOGITS


def test_the_model_can_be_compiled(tmp_path):
    """In bf16, SGLang's own rotary embedding fails to compile for this model."""
    (run,) = compare(tmp_path, "fp16", ["compiled"])
    assert not run.events
