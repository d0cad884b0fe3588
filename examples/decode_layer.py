"""Loads one MoE layer of a checkpoint, and runs steps of decoding through it in a CUDA graph.

python examples/decode_layer.py [--model NAME_OR_FOLDER] [--layer 5] [--batch 4]
"""

import argparse

import torch

from launch import load_layer

STEPS = 16

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
parser.add_argument("--layer", type=int, default=5)
parser.add_argument("--batch", type=int, default=4, help="tokens in a step")
arguments = parser.parse_args()

layer = load_layer(arguments.model, arguments.layer)
print(layer)

# 16-bit weights need x in their own type. Quantised ones take either.
is_fp16 = any(tensor.dtype == torch.float16 for tensor in layer.parameters())
hidden = layer.router.weight.shape[1]
x = torch.zeros(arguments.batch, hidden, dtype=torch.float16 if is_fp16 else torch.bfloat16, device="cuda")

layer(x)  # compiles and loads the kernels
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    y = layer(x)

agree = True
for _ in range(STEPS):
    x.normal_()  # in a model, the step's hidden states
    graph.replay()
    agree &= torch.equal(y, layer(x))
print(f"{STEPS} replays equal the plain calls: {agree}")
