"""What servers need beyond the public calls: padded batches for each expert, and flags for padding tokens."""

import pytest
import torch

from launch import Quantized, Router, reference
from launch.api.batches import run_batches
from launch.api.layer import run_layer
from launch.problem.layer import Constraints
from tests.gpu import support, test_quantized
from tests.gpu.formats import quantized_experts, uneven_inputs
from tests.gpu.support import DECODE, FAMILIES, SMALL, assert_same, make_experts, poison

COUNTS = [0, 600, 1, 17, 130]
CAPACITY, HIDDEN, INTER = 600, 288, 160


def experts_in(variant):
    if variant == "bfloat16":
        return make_experts(len(COUNTS), HIDDEN, INTER, bias=torch.float32)
    return quantized_experts(variant, len(COUNTS), HIDDEN, INTER)


def is_live(counts, capacity=CAPACITY):
    return torch.arange(capacity) < torch.tensor(counts)[:, None]


def padded_input(experts, counts=COUNTS, capacity=CAPACITY):
    x = uneven_inputs(len(counts) * capacity, experts)[0].view(len(counts), capacity, -1)
    return x.masked_fill(~is_live(counts, capacity)[..., None], torch.nan)


def run(x, counts, experts, tactic=None, tokens=64):
    out = poison(*(x.codes if isinstance(x, Quantized) else x).shape, dtype=torch.bfloat16)
    tensors = experts._tensors | {"counts": torch.tensor(counts, dtype=torch.int32), "out": out}
    run_batches(x, tensors, experts._options, tokens, 2, Constraints(tactic))
    return out


def check(out, rows, experts, counts=COUNTS):
    """`rows` are the batches' tokens without the padding, which must have stayed as it was."""
    support.stop_if_dry()
    live = is_live(counts, out.shape[1])
    ids = live.nonzero()[:, :1].int()
    expected = reference.fused_experts(rows, ids, torch.ones(ids.shape), experts)
    tolerance = experts._options.format.tolerance(torch.bfloat16, experts.input_quant)
    test_quantized.assert_within(tolerance / 2, out[live], expected)
    assert (out[~live].view(torch.int16) == -1).all()


@pytest.mark.parametrize("tokens", [8, 4096])
@pytest.mark.parametrize(
    "variant",
    ["bfloat16", "fp8_block", "fp8_tensor static", "int8_channel", "mxfp4", "nvfp4", "int4 g32 zero_points"],
)
def test_each_batch_meets_its_expert(variant, tokens):
    experts = experts_in(variant)
    x = padded_input(experts)
    check(run(x, COUNTS, experts, tokens=tokens), x[is_live(COUNTS)], experts)


@pytest.mark.parametrize("tactic", FAMILIES, ids=str)
def test_block_scales_may_lie_as_deepep_leaves_them(tactic):
    experts, live = experts_in("fp8_block"), is_live(COUNTS)
    codes = padded_input(experts).to(torch.float8_e4m3fn)
    by_column = (torch.rand(len(COUNTS), 3, CAPACITY) + 0.5).transpose(1, 2)
    out = run(Quantized(codes, by_column), COUNTS, experts, tactic)
    check(out, Quantized(codes.view(torch.uint8)[live].view(codes.dtype), by_column[live]), experts)


def test_counts_outside_the_batch_are_clamped():
    experts = experts_in("bfloat16")
    x = padded_input(experts, [0, 9, 0, 9, 3], capacity=9)
    clamped = run(x, [0, 9, 0, 9, 3], experts, SMALL).view(torch.int16)
    assert_same(run(x, [-4, 2**31 - 1, 0, 10, 3], experts, SMALL).view(torch.int16), clamped)


def test_more_experts_than_a_warp_has_lanes():
    counts = [i % 4 for i in range(70)]
    experts = make_experts(len(counts), 64, 64)
    x = padded_input(experts, counts, capacity=3)
    check(run(x, counts, experts, SMALL), x[is_live(counts, 3)], experts, counts)


@pytest.mark.parametrize(
    ("tokens", "tactic"), [(1, DECODE), (4, DECODE), (13, DECODE), (13, SMALL), (300, SMALL)]
)
def test_flagged_tokens_go_to_no_expert(tokens, tactic):
    experts, router = make_experts(64), Router(2)
    x, logits, padding = (
        torch.randn(tokens, 128).bfloat16(),
        torch.randn(tokens, 64),
        torch.arange(tokens) % 3 == 0,
    )

    def layer(**more):
        tensors = experts._tensors | {"logits": logits, "out": poison(*x.shape, dtype=x.dtype)} | more
        return run_layer(x, tensors, experts._options, router._options, Constraints(tactic))

    assert_same(layer(padding=padding), layer().masked_fill(padding[:, None], 0))
