"""Eight real experts, with their inputs and routing. `python -m tests.integration.granite` saves them.

They are from layer 5 of IBM's Granite 3.1 1B-A400M (Apache-2.0), which is downloaded for it.
"""

from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL, LAYER = "ibm-granite/granite-3.1-1b-a400m-instruct", 5
ROOT = Path(__file__).resolve().parents[2]
SAMPLE = ROOT / ".samples/granite.safetensors"


@torch.no_grad()
def main():
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16, experts_implementation="eager")
    module, seen = model.model.layers[LAYER].block_sparse_moe.experts, []
    module.register_forward_hook(lambda _, given, y: seen.extend([*given, y]))
    text = AutoTokenizer.from_pretrained(MODEL)((ROOT / "LICENSE").read_text().strip(), return_tensors="pt")
    del model.model.layers[LAYER + 1 :]
    model(text.input_ids[:, :512], use_cache=False)

    x, ids, weights, y = seen
    kept = ids[y.abs().amax(1).argmax()]  # by the token with the largest output
    local = torch.full((module.num_experts,), len(kept)).index_put((kept,), torch.arange(len(kept)))
    tensors = {name: weight[kept] for name, weight in module.named_parameters()}
    SAMPLE.parent.mkdir(exist_ok=True)
    save_file(tensors | {"x": x, "ids": local[ids], "weights": weights}, SAMPLE)


if __name__ == "__main__":
    main()
