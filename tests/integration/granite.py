"""Eight real experts, with their inputs and routing. `python -m tests.integration.granite` saves them.

They are from layer 5 of IBM's Granite 3.1 1B-A400M (Apache-2.0), which is downloaded for it. The experts
are saved as a checkpoint of their own, with the names that they have in the download.
"""

import json
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL, LAYER = "ibm-granite/granite-3.1-1b-a400m-instruct", 5
ROOT = Path(__file__).resolve().parents[2]
SAMPLE = ROOT / ".samples/granite"
INPUTS = SAMPLE / "inputs.safetensors"


def save_experts(kept):
    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
    (SAMPLE / "config.json").write_text(json.dumps(config | {"num_local_experts": len(kept)}))
    with safe_open(hf_hub_download(MODEL, "model.safetensors"), "pt") as file:
        names = [name for name in file.offset_keys() if f"layers.{LAYER}.block_sparse_moe." in name]
        save_file({name: file.get_tensor(name)[kept] for name in names}, SAMPLE / "model.safetensors")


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
    SAMPLE.mkdir(parents=True, exist_ok=True)
    save_experts(kept)
    save_file({"x": x, "ids": local[ids], "weights": weights, "y": y}, INPUTS)


if __name__ == "__main__":
    main()
