"""Everything is drawn on the host, so that both devices see the same numbers."""

import dataclasses

import pytest
import torch
from torch.utils import _pytree as pytree

from launch import Experts, Router, quantize_experts, reference
from tests.gpu.support import make_experts

COUNT, HIDDEN, TOP_K = 8, 256, 2


def needs_gpu(device):
    if device != "cuda":
        pytest.skip("the rest needs a GPU")


def randn(device, *shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(device, dtype)


def experts_on(device, quant=None, **options):
    experts = make_experts(COUNT, HIDDEN, 128, **options)
    experts = quantize_experts(experts, quant) if quant else experts
    tensors = {name: tensor.to(device) for name, tensor in experts._tensors.items()}
    return Experts(**tensors, **experts._options._asdict())


def router_on(device):
    return Router(TOP_K, scoring="sigmoid", bias=randn(device, COUNT, dtype=torch.float32), scale=2.5)


def inputs_on(device, tokens):
    return randn(device, tokens, HIDDEN), randn(device, tokens, COUNT, dtype=torch.float32)


def choices_on(device, tokens, count=COUNT):
    weights, ids = torch.randn(tokens, count).topk(TOP_K)
    return ids.to(device), weights.softmax(-1).to(device)


def in_fp32(layer, x):
    """Returns what a layer's tensors and options give if no activation or logit is rounded."""

    def weight_only(experts):
        return experts and dataclasses.replace(experts, input_quant="none", x_scale=None, h_scale=None)

    router = dataclasses.replace(layer.router, round_logits=False)
    shared = {
        "shared_expert": weight_only(layer.shared_expert),
        "shared_gate": getattr(layer, "shared_gate", None),
    }
    return reference.fused_moe(x.float(), None, weight_only(layer.experts), router, **shared)


def assert_same_bits(actual, expected):
    for ours, wanted in zip(pytree.tree_leaves(actual), pytree.tree_leaves(expected), strict=True):
        if wanted is None:
            assert ours is None
        else:
            assert (ours.shape, ours.dtype) == (wanted.shape, wanted.dtype)
            assert torch.equal(*(t.detach().contiguous().view(torch.uint8) for t in (ours, wanted)))
