"""One engine of `benchmarks.serving`. It times every case once for each line that it reads."""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.configs import QWEN3_30B_LAYER

REPLY = "reply: "
PROMPT_TOKENS, DECODE_STEPS, PREFILL_TOKENS = 32, 48, 4096
BATCHES = {f"decode step, batch {batch}": batch for batch in (1, 16, 128)}
PREFILL = f"prefill of {PREFILL_TOKENS} tokens"
CASES = [*BATCHES, PREFILL]

QWEN3_30B = QWEN3_30B_LAYER | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_hidden_layers": 48,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
}
BLOCK_FP8 = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
    "modules_to_not_convert": ["lm_head", *(f"model.layers.{i}.mlp.gate" for i in range(48))],
}
GPT_OSS_20B = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "num_hidden_layers": 24,
    "hidden_size": 2880,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "intermediate_size": 2880,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "vocab_size": 201088,
    "quantization_config": {"quant_method": "mxfp4"},
}


class Model(NamedTuple):
    config: dict[str, Any]
    layer_gibibytes: float
    embedding_gibibytes: float

    def with_at_most(self, layers: int) -> "Model":
        layers = min(layers, self.config["num_hidden_layers"])
        return self._replace(config=self.config | {"num_hidden_layers": layers})

    @property
    def gibibytes(self) -> float:
        return self.embedding_gibibytes + self.config["num_hidden_layers"] * self.layer_gibibytes


MODELS = {
    "qwen3-30b-a3b": Model(QWEN3_30B, 1.16, 1.16),
    "qwen3-30b-a3b-fp8": Model(QWEN3_30B | {"quantization_config": BLOCK_FP8}, 0.58, 1.16),
    "gpt-oss-20b": Model(GPT_OSS_20B, 0.48, 2.16),
}

_TYPICAL_DEPTH = 2048
_OUTPUT_GAIN = 0.05
_MXFP4_SCALE_CODE = 127 - 7  # makes a random code about 1 / sqrt(_TYPICAL_DEPTH)
_MXFP4_OUTPUT_SCALE_CODE = _MXFP4_SCALE_CODE - 4


def randomize(name: str, parameter: torch.Tensor) -> None:
    """Makes each layer add little to the residual, so a token's routing follows from its own embedding.

    Random tokens then choose experts uniformly. With vLLM's dummy weights, all would choose the same.
    """
    is_output = "w2_" in name or "o_proj" in name
    size = _TYPICAL_DEPTH**-0.5 * (_OUTPUT_GAIN if is_output else 1)
    if "scale" in name and parameter.dtype == torch.uint8:
        parameter.fill_(_MXFP4_OUTPUT_SCALE_CODE if is_output else _MXFP4_SCALE_CODE)
    elif "scale" in name:
        parameter.fill_(size)
    elif parameter.dtype == torch.uint8:
        parameter.random_(256)
    elif parameter.dtype == torch.float8_e4m3fn:
        parameter.copy_(torch.randn_like(parameter, dtype=torch.bfloat16))
    elif "norm" in name:
        parameter.fill_(1)
    else:
        parameter.normal_(std=1 if "embed" in name else size)


def start(model: Model, folder: Path) -> Any:
    from vllm import LLM
    from vllm.model_executor.model_loader import register_model_loader
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    @register_model_loader("random")
    class RandomLoader(DummyModelLoader):
        def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
            for name, parameter in model.named_parameters():
                randomize(name, parameter.data)

    config = model.config | {"dtype": "bfloat16", "tie_word_embeddings": False}
    (folder / "config.json").write_text(json.dumps(config))
    return LLM(
        str(folder),
        load_format="random",
        skip_tokenizer_init=True,
        max_model_len=2 * PREFILL_TOKENS,
        max_num_batched_tokens=2 * PREFILL_TOKENS,
        max_num_seqs=max(BATCHES.values()),
        enable_prefix_caching=False,
        gpu_memory_utilization=0.01,  # which is only checked, since the cache's size is given
        kv_cache_memory_bytes=3 * 2**29,
        compilation_config={"cudagraph_capture_sizes": list(BATCHES.values())},
    )


def seconds(llm: Any, batch: int, prompt_tokens: int, new_tokens: int) -> float:
    from vllm import SamplingParams

    vocabulary = llm.llm_engine.model_config.get_vocab_size()
    prompts = [
        {"prompt_token_ids": row} for row in torch.randint(vocabulary, (batch, prompt_tokens)).tolist()
    ]
    greedy = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True)
    began = time.perf_counter()
    llm.generate(prompts, greedy, use_tqdm=False)
    return time.perf_counter() - began


def measure(llm: Any) -> dict[str, float]:
    """Returns each case's seconds. A decode step is the difference that more steps make to a whole run."""
    times = {PREFILL: seconds(llm, 1, PREFILL_TOKENS, 1)}
    for case, batch in BATCHES.items():
        short, long = (seconds(llm, batch, PROMPT_TOKENS, 2 + steps) for steps in (0, DECODE_STEPS))
        times[case] = (long - short) / DECODE_STEPS
    return times


def backend_of(model: torch.nn.Module) -> str:
    kernels = [
        getattr(getattr(module, "quant_method", None), "moe_kernel", None) for module in model.modules()
    ]
    return " and ".join({type(kernel.fused_experts).__name__ for kernel in kernels if kernel})


def main(name: str, layers: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        llm = start(MODELS[name].with_at_most(layers), Path(folder))
    measure(llm)  # which compiles whatever the engine left for its first requests
    print(REPLY + json.dumps(llm.apply_model(backend_of)[0]), flush=True)
    for _ in sys.stdin:
        print(REPLY + json.dumps(measure(llm)), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
