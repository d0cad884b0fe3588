"""The plug-in inside real vLLM engines. The package must be installed, for its entry point."""

import contextlib
import importlib.util
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request

import pytest

from tests.gpu.support import has_gpu
from tests.serving import checkpoints, vllm_engine
from tests.serving.agreement import NEW_TOKENS, PROMPTS, assert_agree
from tests.serving.vllm_engine import MODES, Job

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM"),
    pytest.mark.skipif(not has_gpu(), reason="needs a Hopper or Blackwell GPU"),
]

START_UP_LINE = "cute-moe runs 2 of 2 MoE layers: model.layers.{0-1}.mlp.experts."
FAMILIES = ["bf16", "fp16", "shared_expert", "fp8_block", "fp8_tensor", "fp8_channel", "int8"]
FAMILIES += ["int4", "nvfp4_modelopt", "gpt_oss"]
# Marlin is vLLM's choice for these, and not every build has it. For NVFP4 there is no other, so stock is
# given the checkpoint's values in bf16.
STOCK_OPTIONS = {"int4": {"moe_backend": "triton"}}
COMPARED_IN_BF16 = ["nvfp4_modelopt"]


def assert_served_by_us(result, fuses_gate=True):
    ours = {"experts": "CuteMoeExperts", "routes": True, "fuses_gate": fuses_gate}
    assert result["layers"] == [ours] * checkpoints.LAYERS
    at_start, at_end = result["kernels"]
    assert 0 < at_start == at_end, "our kernels are to be loaded before the first request"


@pytest.mark.parametrize("name", FAMILIES)
def test_it_agrees_with_stock_eagerly_with_graphs_and_compiled(tmp_path, name):
    model = str(checkpoints.write(tmp_path, name))
    stock_model = str(checkpoints.write(tmp_path, name, expanded=True)) if name in COMPARED_IN_BF16 else model
    (eager, graphs, compiled), log = vllm_engine.run(
        tmp_path, [Job(model, mode) for mode in MODES], CUTE_MOE="1"
    )
    stock_jobs = [Job(stock_model, mode, STOCK_OPTIONS.get(name)) for mode in ["eager", "compiled"]]
    (stock_eager, stock_compiled), stock_log = vllm_engine.run(tmp_path, stock_jobs)

    assert START_UP_LINE in log
    assert "cute-moe runs" not in stock_log
    assert stock_eager["kernels"] == [0, 0]
    print("stock:", stock_eager["layers"][0]["experts"])
    for ours, stock in [(eager, stock_eager), (graphs, stock_eager), (compiled, stock_compiled)]:
        assert_served_by_us(ours, fuses_gate=name != "shared_expert")  # GLM calls its gate itself
        assert_agree(ours["together"], stock["together"], checkpoints.SCHEMES[name].quantizes_input)


@pytest.mark.parametrize("name", ["fp8_block", "nvfp4"])
def test_sleeping_and_loading_in_place_change_nothing(tmp_path, name):
    model = str(checkpoints.write(tmp_path, name))
    jobs = [
        Job(model, "graphs"),
        Job(model, "graphs", {"load_format": "dummy"}, ("load_in_place",)),
        Job(model, "graphs", {"enable_sleep_mode": True}, ("sleep_and_wake", "discard_and_reload")),
    ]
    (plain, *others), _ = vllm_engine.run(tmp_path, jobs, CUTE_MOE="1")
    for result in others:
        assert_served_by_us(result)
        assert result["together"] == plain["together"]


def test_in_batch_invariant_mode_a_request_has_the_same_bits_alone(tmp_path):
    jobs = [Job(str(checkpoints.write(tmp_path, "bf16")), "eager")]
    (result,), _ = vllm_engine.run(tmp_path, jobs, CUTE_MOE="1", VLLM_BATCH_INVARIANT="1")
    assert_served_by_us(result)
    assert result["alone"] == result["together"][:1]


def test_weights_that_vllm_quantises_as_it_loads_are_served(tmp_path):
    online = {"moe": "fp8_per_block"}
    jobs = [
        Job(
            str(checkpoints.write(tmp_path, "bf16")),
            "eager",
            {"quantization": "online", "quantization_config": online},
        )
    ]
    (ours,), _ = vllm_engine.run(tmp_path, jobs, CUTE_MOE="1")
    (stock,), _ = vllm_engine.run(tmp_path, jobs)
    assert_served_by_us(ours)
    assert_agree(ours["together"], stock["together"], quantizes_input=True)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def server(model, log):
    """Yields the address of `vllm serve` on the loopback, once it answers."""
    port, options = free_port(), vllm_engine.SMALL | {"compilation_config": json.dumps(vllm_engine.GRAPHS)}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items() if value is not False]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, "--skip-tokenizer-init"]
    command += ["--host=127.0.0.1", f"--port={port}", *flags]
    environment = os.environ | vllm_engine.OFFLINE | {"CUTE_MOE": "1"}
    with log.open("w") as output:
        process = subprocess.Popen(
            command, env=environment, stdout=output, stderr=output, start_new_session=True
        )
    try:
        deadline = time.monotonic() + vllm_engine.TIMEOUT_SECONDS
        while "Application startup complete" not in log.read_text():
            assert process.poll() is None, log.read_text()[-6000:]
            assert time.monotonic() < deadline
            time.sleep(0.5)
        yield f"http://127.0.0.1:{port}"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def test_vllm_serve_answers_as_the_stock_engine_does(tmp_path):
    model, log = str(checkpoints.write(tmp_path, "bf16")), tmp_path / "server.log"
    body = {"prompt": PROMPTS, "max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True, "logprobs": 0}
    body |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
    with server(model, log) as address:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{address}/v1/completions", json.dumps(body).encode(), headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as reply:
            choices = json.load(reply)["choices"]
    assert START_UP_LINE in log.read_text()
    assert "CuteMoeExperts" in log.read_text()
    ours = [list(zip(c["token_ids"], c["logprobs"]["token_logprobs"], strict=True)) for c in choices]
    (stock,), _ = vllm_engine.run(tmp_path, [Job(model, "compiled")])
    assert_agree(ours, stock["together"], quantizes_input=False)
