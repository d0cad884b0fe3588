"""A Hugging Face model generates text, with cute-moe as its experts.

python examples/generate.py [--model NAME_OR_FOLDER] [PROMPT]
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import launch.integrations.transformers  # noqa: F401

parser = argparse.ArgumentParser()
parser.add_argument("prompt", nargs="?", default="Why are mixtures of experts cheap to run?")
parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
parser.add_argument("--tokens", type=int, default=100, help="the most to generate")
arguments = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(arguments.model)
model = AutoModelForCausalLM.from_pretrained(
    arguments.model, dtype=torch.bfloat16, device_map="auto", experts_implementation="cute_moe"
)

chat = [{"role": "user", "content": arguments.prompt}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(model.device)
(output,) = model.generate(**inputs, max_new_tokens=arguments.tokens, do_sample=False)
print(tokenizer.decode(output[inputs.input_ids.shape[1] :], skip_special_tokens=True))
