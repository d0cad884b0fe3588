"""Inputs and comparisons for the GPU tests."""

import dataclasses
import os

import pytest
import torch

from cute_kernels.specs.gemm.traits import ARCHITECTURES
from launch import Experts, Tactic, Tile, fused_experts, reference, workspace_size
from launch.tuning.space import PORTABLE_TILES, TILES

DRY = False  # the tests are only listing their kernels: results hold nothing to compare
HALVES = [torch.bfloat16, torch.float16]
# Relative L2 error against float64. Rounding h, each expert's row and the sum gives half of this.
TOLERANCE = {torch.bfloat16: 6e-3, torch.float16: 8e-4}

if os.environ.get("CUTE_MOE_TEST_PORTABLE"):  # Hopper then has Blackwell's default mainloop
    ARCHITECTURES["sm_90a"] = ("mma", "wgmma")


def both(**tile):
    return Tactic(gemm1=Tile(**tile), gemm2=Tile(**tile))


CANDIDATES = list(dict.fromkeys([*TILES, *PORTABLE_TILES]))  # 16-bit, of either default mainloop
SMALL = both(tokens=16, channels=64)
DECODE = dataclasses.replace(SMALL, decode=True)
TOKENWISE = both(tokens=128, channels=256, schedule="tokenwise")
FAMILIES = [
    SMALL,
    both(tokens=48, channels=256, schedule="cooperative"),
    both(tokens=48, channels=128, depth=128, schedule="pingpong"),
    TOKENWISE,
]


def has_gpu():
    return torch.cuda.is_available() and torch.cuda.get_device_capability() in [(9, 0), (10, 0), (10, 3)]


def stop_if_dry():
    if DRY:
        pytest.skip("its kernels are listed; the rest needs a GPU")


def roomy_device():
    """For tensors too large to rehearse with on the host."""
    return "meta" if DRY else "cuda"


def make_experts(count=4, hidden=128, inter=128, dtype=torch.bfloat16, bias=None, **options):
    rows = inter * (2 if options.get("gated", True) else 1)
    w13, w2 = torch.randn(count, rows, hidden) / hidden**0.5, torch.randn(count, hidden, inter) / inter**0.5
    if bias:
        options |= {"b13": torch.randn(count, rows).to(bias), "b2": torch.randn(count, hidden).to(bias)}
    return Experts(w13.to(dtype), w2.to(dtype), **options)


def make_inputs(tokens, experts, top_k=2, count=None):
    x = torch.randn(tokens, experts.w2.shape[1]).to(experts.w2.dtype)
    weights, ids = torch.randn(tokens, count or len(experts.w2)).topk(top_k)
    return x, ids.int(), weights.softmax(-1)


def toy_experts(up=1.0, count=4, **options):
    """For x = 1, expert e gives silu(1) * up * (e + 1) = 0.7311 * up * (e + 1)."""
    eye = torch.eye(128, dtype=torch.bfloat16)
    w13 = torch.cat([eye, up * eye]).repeat(count, 1, 1)
    return Experts(w13, torch.stack([(e + 1) * eye for e in range(count)]), **options)


def poison(*shape, dtype=torch.uint8):
    tensor = torch.empty(shape, dtype=dtype)
    tensor.view(torch.uint8).fill_(0xFF)
    return tensor


def run_poisoned(x, ids, weights, experts, **options):
    """`fused_experts`, with NaN in all of the output and the scratch beforehand."""
    workspace = poison(workspace_size(len(x), experts, ids.shape[1]))
    return fused_experts(
        x, ids, weights, experts, out=poison(*x.shape, dtype=x.dtype), workspace=workspace, **options
    )


def assert_same(actual, expected):
    if not DRY:
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_near(actual, expected, rtol, atol=0.0):
    if not DRY:
        expected = torch.as_tensor(expected, dtype=torch.float64).expand(actual.shape)
        torch.testing.assert_close(actual.double(), expected, rtol=rtol, atol=atol)


def assert_accurate(actual, exact):
    assert actual.shape == exact.shape
    if not DRY and actual.numel():
        errors, norms = (actual.double() - exact).norm(dim=1), exact.norm(dim=1)
        assert errors.norm() <= TOLERANCE[actual.dtype] * norms.norm()
        assert (errors <= 2 * TOLERANCE[actual.dtype] * (norms + norms.mean())).all()


def check_layer(x, ids, weights, experts, tactic=SMALL, **options):
    actual = run_poisoned(x, ids, weights, experts, tactic=tactic, **options)
    if not DRY:
        assert_accurate(actual, reference.fused_experts(x.double(), ids, weights, experts, **options))
    return actual
