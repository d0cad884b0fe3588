"""`python -m benchmarks.transformers_layers`: four layers of Qwen3-30B-A3B's size, in transformers."""

import itertools
import statistics
import time
from collections import defaultdict
from typing import Any

import torch
import transformers

import launch.integrations.transformers  # noqa: F401
from benchmarks.configs import QWEN3_30B_LAYER

CASES = [(1, 512), (1, 4096), (16, 512)]  # sequences, and tokens in each prompt
STEPS, ROUNDS = 16, 7
SIZES = QWEN3_30B_LAYER | {"num_hidden_layers": 4, "pad_token_id": 0}


class Clock(transformers.generation.BaseStreamer):
    """`generate` hands it the prompt, and then each new token, once that is on the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: Any) -> None:
        self.times.append(1e3 * time.perf_counter())

    def end(self) -> None:
        pass


@torch.no_grad()
def prefill_ms(model: Any, prompts: torch.Tensor) -> float:
    start = time.perf_counter()
    model(prompts, logits_to_keep=1).logits.argmax(-1).cpu()
    return 1e3 * (time.perf_counter() - start)


def decode_ms(model: Any, prompts: torch.Tensor) -> float:
    """Returns the ms of a step of `generate`, which swaps the default experts for faster ones."""
    clock, mask = Clock(), torch.ones_like(prompts)
    model.generate(prompts, attention_mask=mask, max_new_tokens=1 + STEPS, do_sample=False, streamer=clock)
    return statistics.median(end - start for start, end in itertools.pairwise(clock.times[1:]))


def main(device: str = "cuda", **changes: int) -> None:
    torch.manual_seed(0)
    with torch.device(device):
        config = transformers.Qwen3MoeConfig(**SIZES | changes)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    torch.nn.init.normal_(model.model.embed_tokens.weight)  # or else all tokens would choose alike
    names = [model.config._experts_implementation, "cute_moe"]
    print(f"transformers {transformers.__version__}, whose default is {names[0]}; ms\n")
    print("| Prompts | Prefill, default | cute-moe | Decode step, default | cute-moe |\n" + "|---" * 5 + "|")
    for case in CASES:
        prompts, times = torch.randint(1, config.vocab_size, case, device=device), defaultdict(list)
        for name in names * (1 + ROUNDS):
            model.set_experts_implementation(name)
            times[name].append((prefill_ms(model, prompts), decode_ms(model, prompts)))
        cells = [statistics.median(t[phase] for t in times[name][1:]) for phase in (0, 1) for name in names]
        print(f"| {case[0]} x {case[1]} | {' | '.join(f'{cell:.2f}' for cell in cells)} |", flush=True)


if __name__ == "__main__":
    main()
