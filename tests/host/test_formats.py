"""8-bit experts with no GPU: their checks, their helpers, their plans and their reference."""

import dataclasses

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from cute_kernels.specs.gemm.spec import GemmSpec
from cute_kernels.specs.quantize import QuantizeSpec
from launch import Experts, Quantized, fused_experts, quantize_experts, reference, shard_experts
from launch.formats import FORMATS, Format
from launch.formats.base import Stored
from launch.formats.scales import Granularity
from launch.problem.gpu import B200
from launch.reference.formats import matrix_of
from tests.gpu.formats import EIGHT_BIT, FOUR_BIT, VARIANTS, error_of, quantized_experts, uneven_inputs
from tests.gpu.support import TOKENWISE, assert_near, assert_same, both, make_experts
from tests.host.support import MODEL, empty, layer_plan
from tests.host.test_arguments import refused

FP8, SIZE = torch.float8_e4m3fn, torch.float32
LAYOUTS = [{}, {"layout": "up_gate"}, {"layout": "interleaved"}, {"gated": False}]


def meta_experts(quant="fp8_block", **fields):
    return dataclasses.replace(MODEL, quant=quant, **fields).make_experts("meta")


@pytest.mark.parametrize(
    ("quant", "changes", "message"),
    [
        ("fp8_block", {"quant": None}, "w2 is float8_e4m3fn, so quant must name its format"),
        ("fp8_block", {"quant": "int8_channel"}, "w2 is float8_e4m3fn; it must be int8"),
        ("fp8_block", {"quant": "fp4"}, "quant='fp4'"),
        ("fp8_block", {"w2_scale": None}, "w2_scale is None"),
        ("fp8_block", {"w2_scale": empty(8, 2, 1, dtype=torch.float64)}, "is float64; it must be float32"),
        ("fp8_block", {"w2_scale": empty(8, 1, 2, dtype=SIZE)}, "(rows / 128)=2, ceil(columns / 128)=1]"),
        ("fp8_block", {"w13_scale": empty(8, dtype=SIZE)}, "it must be [E=8, 2 * ceil(I / 128)=2, ceil("),
        ("fp8_block", {"x_scale": empty(1, dtype=SIZE)}, "takes no x_scale"),
        ("fp8_block", {"w2": empty(8, 256, 120, dtype=FP8)}, "I=120 must be a positive multiple of 16"),
        ("fp8_tensor", {"w13_scale": empty(8, 3, dtype=SIZE)}, "it must be [E=8, halves=2]"),
        ("fp8_tensor", {"w2_scale": empty(8, 2, dtype=SIZE)}, "it must be [E=8, halves=1]"),
        ("fp8_tensor", {"h_scale": empty(7, dtype=SIZE)}, "h_scale has shape [7]"),
        ("fp8_channel", {"w13_scale": empty(8, 128, dtype=SIZE)}, "it must be [E=8, rows=256]"),
        ("int8_channel", {"h_smooth": empty(256, dtype=SIZE)}, "it must be [I=128]"),
        (None, {"w2_scale": empty(8, dtype=SIZE)}, "w2_scale needs quant"),
        (None, {"input_quant": "fp8"}, "input_quant='fp8'"),
        ("int8_channel", {"input_quant": "fp8"}, "input_quant='fp8'"),
        ("fp8_tensor", {"input_quant": "none", "x_scale": empty(1, dtype=SIZE)}, "so it takes no x_scale"),
    ],
)  # fmt: skip
def test_bad_scales(quant, changes, message):
    refused(message, dataclasses.replace, meta_experts(quant), **changes)


def test_bad_inputs():
    codes, choices = empty(5, 256, dtype=FP8), (empty(5, 2, dtype=torch.int32), empty(5, 2))
    scales, block = empty(5, 2, dtype=SIZE), meta_experts()
    for x, experts, message in [
        (codes, block, "pass it with its scales, as a launch.Quantized"),
        (Quantized(codes), meta_experts("fp8_tensor"), "x has no scales"),
        (Quantized(codes, scales[:, :1]), block, "x.scales has shape [5, 1]; it must be [T=5, blocks=2]"),
        (Quantized(codes, scales, SIZE), block, "x.dtype=torch.float32"),
        (Quantized(codes, scales), meta_experts("int8_channel"), "x is float8_e4m3fn; it must be int8"),
        (Quantized(codes, scales), meta_experts(None), "x is Quantized, but the experts are not"),
        (Quantized(codes, scales), meta_experts(input_quant="none"), "the experts leave it in 16 bits"),
    ]:
        refused(message, fused_experts, x, *choices, experts)
    too_wide = both(tokens=160, channels=256, schedule="cooperative")
    refused("leaves no registers", fused_experts, empty(5, 256), *choices, block, tactic=too_wide)
    refused("fp8_block already", quantize_experts, block, "fp8_tensor")


@pytest.mark.parametrize("quant", EIGHT_BIT)
def test_weight_only_experts_quantise_nothing_and_refuse_tiles_that_cannot_convert_them(quant):
    model = dataclasses.replace(MODEL, quant=quant, input_quant="none")
    sort, *gemms, _ = (launch.spec for launch in layer_plan(5, model).launches)
    assert sort.quantize is None
    assert [(gemm.tile.mainloop, gemm.input.element) for gemm in gemms] == [("wgmma", "bfloat16")] * 2
    tensor_memory = both(tokens=16, channels=128, mainloop="tcgen05")
    refused("tcgen05 cannot convert", layer_plan, 5, model, choice=tensor_memory, gpu=B200)
    refused("a tokenwise tile cannot convert", layer_plan, 5, model, choice=TOKENWISE)


@pytest.mark.parametrize("quant", EIGHT_BIT)
def test_the_reference_of_weight_only_experts_is_that_of_their_values(quant):
    experts = quantized_experts(f"{quant} weight_only")
    values = (torch.stack([matrix_of(experts, name, e, SIZE) for e in range(4)]) for name in ["w13", "w2"])
    x, ids, weights = uneven_inputs(50, experts, dtype=torch.float16)
    plain = reference.fused_experts(x, ids, weights, Experts(*(matrices.half() for matrices in values)))
    assert error_of(reference.fused_experts(x, ids, weights, experts), plain) < 1e-3


@pytest.mark.parametrize("kind", [Format, Granularity])
def test_a_new_format_or_kind_of_scale_must_say_how_it_is_checked_and_planned(kind):
    with pytest.raises(TypeError, match=r"abstract.*check.*(extent|weight_format)"):
        type("Incomplete", (kind,), {})()


@pytest.mark.parametrize("tokens", [1, 5])
def test_codes_that_vectors_cannot_reach(tokens):
    wide, scales = empty(tokens, 512, dtype=FP8), empty(tokens, 2, dtype=SIZE)
    choices = empty(tokens, 2, dtype=torch.int32), empty(tokens, 2)
    for codes, message in [(wide[:, ::2], "must be contiguous"), (wide[:, 4:260], "starts 4 bytes past")]:
        refused(message, fused_experts, Quantized(codes, scales), *choices, meta_experts())


@pytest.mark.parametrize(
    ("quant", "static", "channels", "launches_for_h"),
    [
        ("fp8_block", False, 256, 0),
        ("fp8_block", False, 128, 1),
        ("fp8_tensor", True, 128, 0),
        ("int8_channel", False, 256, 1),
    ],
)
def test_x_is_quantised_by_the_sort_and_h_by_gemm1_if_it_can(quant, static, channels, launches_for_h):
    tactic = both(tokens=16, channels=channels, schedule="cooperative")
    model = dataclasses.replace(MODEL, quant=quant, static=static)
    sort, first, *rest = (launch.spec for launch in layer_plan(5, model, choice=tactic).launches)
    assert sort.quantize
    assert isinstance(first, GemmSpec)
    assert (
        sum(isinstance(spec, QuantizeSpec) for spec in rest)
        == launches_for_h
        == (first.converted_output is None)
    )


@pytest.mark.parametrize("options", LAYOUTS, ids=str)
@pytest.mark.parametrize("variant", VARIANTS)
def test_quantised_experts_approximate_the_originals(variant, options):
    torch.manual_seed(0)
    plain, (quant, *flags) = make_experts(3, 272, 208, **options), variant.split()
    smooth = torch.rand(208) + 0.5 if "smooth" in flags else None
    experts = quantize_experts(plain, quant, ue8m0="ue8m0" in flags, h_smooth=smooth)
    inputs = uneven_inputs(50, plain)
    error = error_of(reference.fused_experts(*inputs, experts), reference.fused_experts(*inputs, plain))
    assert 1e-3 < error < (0.03 if quant == "int8_channel" else 0.08)


def test_the_reference_reads_scales_by_hand():
    ones = torch.ones(1, 384, 144).to(FP8), torch.ones(1, 144, 192).to(FP8)

    def first_column(quant, scale, **options):
        w2_scale = torch.ones(1, 2, 2) if quant == "fp8_block" else torch.ones(1)
        experts = Experts(*ones, quant=quant, w13_scale=scale, w2_scale=w2_scale, **options)
        return matrix_of(experts, "w13", 0, SIZE)[[0, 127, 128, 191, 192, 255, 256, 320], -1]

    blocks = torch.arange(8.0).view(1, 4, 2)
    assert_near(first_column("fp8_block", blocks), [1, 1, 3, 3, 5, 5, 5, 7], rtol=0)
    assert_near(first_column("fp8_block", blocks[:, :3]), [1, 1, 3, 3, 3, 3, 5, 5], rtol=0)
    assert_near(first_column("fp8_block", blocks.byte() + 126), [1, 1, 4, 4, 16, 16, 16, 64], rtol=0)
    assert_near(first_column("fp8_tensor", torch.tensor([[2.0, 3]])), [2] * 4 + [3] * 4, rtol=0)
    by_turns = first_column("fp8_tensor", torch.tensor([[2.0, 3]]), layout="interleaved")
    assert_near(by_turns, [2, 3, 2, 3, 2, 3, 2, 2], rtol=0)


@example(9, 4, FORMATS["fp8_block"])
@given(st.integers(8, 200), st.integers(1, 8), st.sampled_from([FORMATS[name] for name in EIGHT_BIT]))
def test_ranks_get_every_column_once_and_only_their_last_block_is_cut(vectors, world, form):
    shares = [form.columns_of_rank(Stored(empty(1, 1, 16 * vectors)), rank, world) for rank in range(world)]
    assert sorted(column for spans in shares for span in spans for column in span) == list(
        range(16 * vectors)
    )
    for spans in shares:
        columns = [column for span in spans for column in span]
        assert len(columns) % 16 == 0
        if form.granularity.name == "block":
            assert all(column // 128 == columns[i // 128 * 128] // 128 for i, column in enumerate(columns))


@pytest.mark.parametrize("options", LAYOUTS, ids=str)
@pytest.mark.parametrize("variant", [*VARIANTS, *FOUR_BIT])
@pytest.mark.parametrize("world", [4, 8])
def test_shards_hold_exactly_the_weights_of_the_whole(variant, options, world):
    hidden, inter = (128, 1152) if variant in FOUR_BIT else (144, 768)
    whole = quantized_experts(variant, 2, hidden, inter, **options)
    for rank in range(world):
        shard = shard_experts(whole, rank, world)
        columns = torch.tensor(
            [
                c
                for span in whole._options.format.columns_of_rank(
                    Stored.among(whole._tensors, "w2"), rank, world
                )
                for c in span
            ]
        )
        rows = torch.cat([columns, columns + inter]) if whole.gated else columns
        rows = (
            torch.stack([2 * columns, 2 * columns + 1], 1).flatten()
            if whole.layout == "interleaved"
            else rows
        )
        assert_same(matrix_of(shard, "w13", 1, SIZE), matrix_of(whole, "w13", 1, SIZE)[rows])
        assert_same(matrix_of(shard, "w2", 1, SIZE), matrix_of(whole, "w2", 1, SIZE)[:, columns])
        assert whole.h_smooth is None or shard.h_smooth.equal(whole.h_smooth[:, columns])
