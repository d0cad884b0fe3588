"""Sources and epilogues, on one rank."""

import dataclasses
import math

import pytest
import torch

from cute_kernels.specs.comm import QUANTS
from launch import ExpertOutputs, Norm, Router, allreduce, fused_moe, reference
from tests.gpu.support import HALVES, SMALL, assert_near, assert_same, make_experts, poison
from tests.gpu.test_streams import check_waits_for

ROUNDING = {torch.bfloat16: 2**-8, torch.float16: 2**-11}


def assert_rounded(actual, exact):
    assert_near(actual, exact, rtol=1.01 * ROUNDING[actual.dtype], atol=1e-5)


def assert_normed(actual, exact, norm):
    """The residual is the exact one, rounded, and `out` is the norm of that rounded residual."""
    assert_rounded(actual.residual, exact.residual)
    last_step = Norm(weight=norm.weight, weight_offset=norm.weight_offset, eps=norm.eps)
    assert_rounded(actual.out, reference.allreduce([actual.residual.double()], last_step).out)


def as_bytes(tensor):
    return tensor.view(torch.uint8)


def scale_for(quant, value=5.0):
    return None if quant in ("fp8_token", "fp8_block") else torch.tensor([value])


def check_quantized(result, norm):
    codes, scales = reference.quantize(result.out, norm.quant, norm.quant_scale)
    assert (result.quant.dtype, result.quant.shape) == (codes.dtype, codes.shape)
    assert_same(as_bytes(result.quant), as_bytes(codes))
    if scales is None:
        assert result.scales is None
    else:
        assert result.scales.dtype == scales.dtype
        assert_same(as_bytes(result.scales), as_bytes(scales))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("side", [None, "same", torch.float32])
@pytest.mark.parametrize(("pre_norm", "offset"), [(False, 0.0), (False, 1.0), (True, 0.0), (True, 1.0)])
def test_norms_against_float64(pre_norm, offset, side, dtype):
    for tokens, hidden in [(1, 8), (3, 1032), (200, 2880), (5, 7168)]:
        x, residual = torch.randn(2, tokens, hidden).to(dtype)
        weight, bias, first = (
            torch.randn(3, hidden).to(dtype if side == "same" else side) if side else [None] * 3
        )
        first = first if pre_norm else None
        norm = Norm(
            weight=weight,
            bias=bias,
            residual=residual,
            weight_offset=offset,
            pre_norm=pre_norm,
            pre_weight=first,
            eps=1e-3,
        )
        actual, exact = allreduce(x, None, norm), reference.allreduce([x.double()], norm)
        assert_normed(actual, exact, norm)


@pytest.mark.parametrize("dtype", HALVES)
def test_the_fused_steps_give_the_bits_of_an_addition_and_then_a_norm(dtype):
    x, residual = torch.randn(2, 200, 2880).to(dtype)
    fused = allreduce(x, None, Norm(residual=residual))
    assert_same(fused.residual, x + residual)
    assert_same(fused.out, allreduce(x + residual, None, Norm()).out)


@pytest.mark.parametrize("hidden", [8, 64, 2880, 8448, 16392, 32768])
@pytest.mark.parametrize("value", [1.0, 300.0])
def test_partial_warps_and_squares_past_fp16(hidden, value):
    assert_near(allreduce(torch.full((3, hidden), value).half(), None, Norm()).out, 1.0, rtol=0)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("quant", QUANTS)
def test_codes_match_the_reference(quant, dtype):
    for tokens, hidden, scale in [
        (1, 7168, 5.0),
        (128, 16, 0.01),
        (131, 2896, 448 * 6 / 4),
        (300, 1024, 1.0),
    ]:
        x, weight = torch.randn(tokens, hidden).to(dtype), torch.randn(hidden).exp().square()
        x[1::7], weight[32:48] = 0, 0
        norm = Norm(weight=weight, quant=quant, quant_scale=scale_for(quant, scale))
        poison(2**20)  # is what the outputs are then allocated over
        result = allreduce(x, None, norm)
        check_quantized(result, norm)
        alone = allreduce(x, None, dataclasses.replace(norm, outputs=["quant"]))
        assert alone.out is alone.residual is None
        assert_same(as_bytes(alone.quant), as_bytes(result.quant))


def normed_to(values, quant, scale):
    """A row of ones is its own norm, so the weight sets the values to quantise."""
    weight = torch.tensor(values + [0.0] * (16 - len(values)))
    return allreduce(
        torch.ones(1, 16).bfloat16(), None, Norm(weight=weight, eps=0, quant=quant, quant_scale=scale)
    )


def test_nvfp4_by_hand():
    result = normed_to([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -0.5, -3], "nvfp4", torch.tensor(1.0))
    assert_same(result.quant, torch.tensor([[0x07, 0x22, 0x44, 0x66, 0xD9, 0, 0, 0]], dtype=torch.uint8))
    assert_near(result.scales.float(), 1.0, rtol=0)


def test_fp8_saturates_and_scales_stay_finite():
    assert_near(
        normed_to([480, 1e4, -1e4], "fp8_static", torch.tensor(1.0)).quant.float()[0, :3], [448, 448, -448], 0
    )
    for values in [[0.0], [6e-38]]:
        for quant in ["fp8_token", "fp8_block"]:
            result = normed_to(values, quant, None)
            assert_near(result.quant.float(), 0.0, rtol=0)
            assert_near(result.scales, 1e-10 / 448, rtol=1e-6)


@pytest.mark.parametrize("quant", ["fp8_token", "nvfp4"])
def test_nan_stays_in_its_row(quant):
    x, norm = torch.randn(9, 2048).bfloat16(), Norm(quant=quant, quant_scale=scale_for(quant))
    clean = allreduce(x, None, norm)
    x[::2, 5] = math.nan
    result = allreduce(x, None, norm)
    assert_near(result.scales[::2].float().isnan(), 1, rtol=0)
    for name in ["out", "quant", "scales"]:
        assert_same(as_bytes(getattr(result, name))[1::2], as_bytes(getattr(clean, name))[1::2])


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("active", [-1, 0, 1, 16, 17, 37, 99])
def test_the_dense_source_reads_only_the_slots_in_use(active, dtype):
    rows, weights = torch.randn(37, 5, 1040).to(dtype)[:, :, 8:], torch.randn(5, 50).T
    ids = torch.randperm(50)[:37].int()
    ids[3], ids[20], ids[max(active, 0) :] = -1, 50, 2**30
    rows[3], rows[20], rows[max(active, 0) :] = math.nan, math.nan, math.nan
    source = ExpertOutputs(
        rows, weights, ids, torch.tensor(active, dtype=torch.int32), torch.randn(5, 1032).to(dtype)
    )
    assert_rounded(allreduce(source, None), reference.allreduce([source._replace(rows=rows.double())]))


def test_the_dense_source_with_only_rows_and_weights():
    source = ExpertOutputs(torch.randn(3, 9, 64).bfloat16(), torch.randn(3, 9).bfloat16())
    assert_rounded(allreduce(source, None), reference.allreduce([source._replace(rows=source.rows.double())]))


@pytest.mark.parametrize(
    "view", [lambda t: t[:40, 8:136], lambda t: t[:128, :40].T], ids=["slice", "transposed"]
)
def test_in_place_on_views(view):
    x, residual = (view(torch.randn(128, 256).bfloat16()) for _ in range(2))
    expected = allreduce(x.contiguous(), None, Norm(residual=residual.contiguous()))
    result = allreduce(x, None, Norm(residual=residual, residual_out=residual), out=x)
    assert result.out is x
    assert result.residual is residual
    assert_same(x, expected.out)
    assert_same(residual, expected.residual)


@pytest.mark.parametrize("top_k", [1, 3])
def test_a_layer_with_a_norm_equals_the_two_apart(top_k):
    experts, router = (
        make_experts(expert_map=torch.tensor([0, -1, 1, 2, 3], dtype=torch.int32)),
        Router(top_k),
    )
    for tokens in [0, 1, 70]:
        (x, shared, residual), logits = torch.randn(3, tokens, 128).bfloat16(), torch.randn(tokens, 5)
        norm = Norm(residual=residual, quant="fp8_block")
        fused = fused_moe(x, logits, experts, router, shared=shared, norm=norm, tactic=SMALL)
        apart = allreduce(fused_moe(x, logits, experts, router, shared=shared, tactic=SMALL), None, norm)
        for actual, expected in zip(fused, apart, strict=True):
            assert_same(actual.float(), expected.float())


def test_no_input_is_read_before_its_producer_has_finished():
    rows, (shared, residual), sides = (
        torch.randn(4, 3, 256).bfloat16(),
        torch.randn(2, 3, 256).bfloat16(),
        torch.randn(3, 256),
    )
    source = ExpertOutputs(rows, torch.randn(4, 3), torch.tensor([3, 1, 0, 2]), torch.tensor([3]), shared)
    scale = torch.tensor([5.0])
    norm = Norm(
        residual=residual,
        weight=sides[0],
        bias=sides[1],
        pre_norm=True,
        pre_weight=sides[2],
        quant="nvfp4",
        quant_scale=scale,
    )
    check_waits_for(lambda: allreduce(source, None, norm).quant, [*source, residual, *sides, scale])
