"""Decodes the prompts in a real SGLang engine: `python -m tests.serving.sglang_engine MODEL MODE FOLDER`.

It writes `outputs.json` into the folder, where the scheduler's process lists what it did in `events`.
"""

import functools
import json
import sys
from pathlib import Path

from sglang.srt.entrypoints.engine import Engine
from sglang.srt.layers.moe.moe_runner.runner import MoeRunner
from sglang.srt.managers.scheduler import Scheduler, run_scheduler_process

from launch.integrations.sglang import layer
from launch.ops.flow import is_dry
from launch.runtime import driver
from tests.serving.agreement import NEW_TOKENS, PROMPTS

SETTINGS = {
    "skip_tokenizer_init": True,
    "attention_backend": "triton",
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    "disable_radix_cache": True,
    "max_total_tokens": 4096,
    "chunked_prefill_size": 1024,
    "max_running_requests": 16,
    "mem_fraction_static": 0.9,  # the cap on tokens is what keeps an engine small
    "random_seed": 0,
    "log_level": "info",
}
EAGER = {"disable_cuda_graph": True}
GRAPHS = {"cuda_graph_bs_decode": [1, 4, 16], "disable_prefill_cuda_graph": True}
MODES = {
    "stock": EAGER | {"moe_runner_backend": "triton"},  # which needs no library of kernels beside SGLang's
    "eager": EAGER,
    "graphs": GRAPHS,
    "prefill_graphs": {"cuda_graph_bs_decode": [1, 4, 16], "cuda_graph_bs_prefill": [64, 1024]},
    "compiled": GRAPHS | {"enable_torch_compile": True, "cuda_graph_bs_decode": [1, 16]},
    "reloaded": GRAPHS | {"load_format": "dummy"},
    "deterministic": GRAPHS | {"enable_deterministic_inference": True},
    "returns_ids": GRAPHS | {"enable_return_routed_experts": True},
}


def run_watched_scheduler(events, is_compiled, *arguments, **keywords):
    """Runs the scheduler, and notes whose experts it calls, and whether it loads a kernel while serving."""

    @functools.cache
    def note(event):
        with events.open("a") as file:
            print(event, file=file)

    def before(owner, name, watcher):
        original = getattr(owner, name)

        def watched(*arguments, **keywords):
            watcher(*arguments, **keywords)
            return original(*arguments, **keywords)

        setattr(owner, name, watched)

    def on_call(x, tensors, *_):
        if not is_dry():
            note("ours with logits" if "logits" in tensors else "ours with ids")

    def on_load(device, specs):
        if not set(specs) <= device._functions.keys():
            note("late kernel")

    before(MoeRunner, "run", lambda *_, **__: note("stock"))
    before(Scheduler, "run_event_loop", lambda _: before(driver.Device, "functions", on_load))
    if not is_compiled:  # torch would trace the watcher; the absence of "stock" is the evidence there
        before(layer, "run_layer", on_call)
    run_scheduler_process(*arguments, **keywords)


def decode(engine, prompts):
    """Returns a list of (token, log-probability) for each prompt."""
    sampling = {"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
    replies = engine.generate(input_ids=prompts, sampling_params=sampling, return_logprob=True)
    return [
        [(token, logprob) for logprob, token, _ in reply["meta_info"]["output_token_logprobs"]]
        for reply in replies
    ]


def main(model, mode, folder):
    scheduler = functools.partial(run_watched_scheduler, Path(folder, "events"), mode == "compiled")
    Engine.run_scheduler_process_func = staticmethod(scheduler)
    engine = Engine(model_path=model, **SETTINGS, **MODES[mode])
    try:
        if mode == "reloaded":
            succeeded, message, *_ = engine.update_weights_from_disk(model, load_format="auto")
            assert succeeded, message
        outputs = {"batch": decode(engine, PROMPTS), "alone": decode(engine, PROMPTS[:1])[0]}
        Path(folder, "outputs.json").write_text(json.dumps(outputs))
    finally:
        engine.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
