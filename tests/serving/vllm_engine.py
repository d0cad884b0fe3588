"""Runs real vLLM engines, one after another, in a process that has the switch on or off.

Run as a module, it reads a list of `Job`s and writes what each engine decoded.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from tests.serving.agreement import NEW_TOKENS, PROMPTS

# Nothing may leave this host.
OFFLINE = {"VLLM_HOST_IP": "127.0.0.1", "HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1"}
GRAPHS = {"cudagraph_capture_sizes": [1, 4, 16]}
MODES = {
    "eager": {"enforce_eager": True},
    "graphs": {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", **GRAPHS}},
    "compiled": {"compilation_config": GRAPHS},  # vLLM's default, with piecewise and full graphs
}
SMALL = {  # several engines may share the GPU
    "attention_backend": "TRITON_ATTN",
    "gpu_memory_utilization": 0.03,
    "kv_cache_memory_bytes": 2**27,
    "max_num_seqs": 16,
    "max_num_batched_tokens": 1024,
    "enable_prefix_caching": False,
}
TIMEOUT_SECONDS = 900


class Job(NamedTuple):
    model: str
    mode: str
    options: dict | None = None  # for `vllm.LLM`
    steps: tuple = ()  # names of the functions below, which run before it decodes


def sleep_and_wake(llm, job):
    llm.sleep(level=1)
    llm.wake_up()


def discard_and_reload(llm, job):
    llm.sleep(level=2)
    llm.wake_up()
    llm.collective_rpc("reload_weights")


def load_in_place(llm, job):
    """Replaces dummy weights by the checkpoint's, as a trainer does, after graphs have been captured."""
    from safetensors.torch import load_file

    weights = load_file(Path(job.model, "model.safetensors"))
    llm.collective_rpc(lambda worker: worker.reload_weights(iter(weights.items())))


def decode(llm, prompts):
    from vllm import SamplingParams

    greedy = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=0)
    requests = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], greedy, use_tqdm=False)
    outputs = [request.outputs[0] for request in requests]
    return [[(t, step[t].logprob) for t, step in zip(o.token_ids, o.logprobs, strict=True)] for o in outputs]


def describe_layers(model):
    methods = [module.quant_method for module in model.modules() if hasattr(module, "w13_weight")]
    return [
        {
            "experts": type(method.moe_kernel.fused_experts).__name__,
            "routes": method.is_monolithic,
            "fuses_gate": getattr(method, "fuses_gate", False),
        }
        for method in methods
    ]


def loaded_kernels():
    from launch.runtime import driver

    return len(driver.device(0)._functions)


def run_job(job):
    from vllm import LLM

    llm = LLM(job.model, skip_tokenizer_init=True, **SMALL | MODES[job.mode] | (job.options or {}))
    kernels_at_start = loaded_kernels()
    for step in job.steps:
        globals()[step](llm, job)
    result = {"together": decode(llm, PROMPTS), "alone": decode(llm, PROMPTS[:1])}
    result |= {"layers": llm.apply_model(describe_layers)[0], "kernels": [kernels_at_start, loaded_kernels()]}
    llm.llm_engine.engine_core.shutdown()
    return result


def run(folder, jobs, **variables):
    """Returns the result of each job, and all that the engines logged."""
    name = folder / ("ours" if variables.get("CUTE_MOE") else "stock")
    name.with_suffix(".jobs").write_text(json.dumps(jobs))
    environment = os.environ | OFFLINE | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "CUTE_MOE": ""} | variables
    with name.with_suffix(".log").open("w") as log:
        command = [sys.executable, "-m", __name__, name]
        process = subprocess.run(
            command, env=environment, stdout=log, stderr=log, timeout=TIMEOUT_SECONDS, check=False
        )
    output = name.with_suffix(".log").read_text()
    assert process.returncode == 0, output[-6000:]
    return json.loads(name.with_suffix(".json").read_text()), output


if __name__ == "__main__":
    path = Path(sys.argv[1])
    results = [run_job(Job(*job)) for job in json.loads(path.with_suffix(".jobs").read_text())]
    path.with_suffix(".json").write_text(json.dumps(results))
