"""Quantised experts whose every expert, block and row has a size of its own."""

import dataclasses

import torch

from launch import quantize_experts
from launch.formats import FORMATS
from launch.formats.eight_bit import EightBit
from tests.gpu.support import make_experts

VARIANTS = [
    "fp8_block",
    "fp8_block ue8m0",
    "fp8_tensor",
    "fp8_tensor static",
    "fp8_channel",
    "int8_block",
    "int8_channel",
    "int8_channel smooth",
]
EIGHT_BIT = [name for name, form in FORMATS.items() if isinstance(form, EightBit)]
WEIGHT_ONLY = [f"{quant} weight_only" for quant in EIGHT_BIT]
FOUR_BIT = [
    "mxfp4",
    "mxfp4 fp8",
    "nvfp4",
    "int4 g32",
    "int4 g32 zero_points",
    "int4 g64",
    "int4 g128 zero_points",
    "int4 g-1 zero_points",
]


def uneven(w):
    count, rows, columns = w.shape
    blocks = torch.rand(count, rows // 64 + 1, columns // 128 + 1) + torch.rand(count, 1, 1)
    sizes = blocks.repeat_interleave(64, 1).repeat_interleave(128, 2)[:, :rows, :columns]
    return (w * (2 * sizes + torch.rand(count, rows, 1) - 2.5).exp2()).to(w.dtype)


def quantized_experts(variant, count=4, hidden=272, inter=208, **options):
    (quant, *flags), plain = variant.split(), make_experts(count, hidden, inter, **options)
    extras = {"ue8m0": "ue8m0" in flags, "input_quant": "none" if "weight_only" in flags else "auto"}
    if "fp8" in flags:
        extras["input_quant"] = "fp8"
    if quant == "int4":
        extras |= {"group_size": int(flags[0].removeprefix("g")), "zero_points": "zero_points" in flags}
    if "static" in flags:
        extras |= {"x_scale": torch.tensor([0.3]), "h_scale": torch.tensor(0.7)}
    if "smooth" in flags:
        extras["h_smooth"] = torch.rand(count, inter) + 0.5
    uneven_experts = dataclasses.replace(plain, w13=uneven(plain.w13), w2=uneven(plain.w2))
    return quantize_experts(uneven_experts, quant, **extras)


def uneven_inputs(tokens, experts, top_k=2, dtype=torch.bfloat16):
    x = uneven(torch.randn(1, tokens, experts.w2.shape[1]))[0] * torch.rand(tokens, 1).exp2()
    weights, ids = torch.randn(tokens, len(experts.w2)).topk(top_k)
    return x.to(dtype), ids.int(), weights.softmax(-1)


def error_of(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())
