"""4-bit experts with no GPU: their checks, their helpers, their plans and their reference."""

import dataclasses
import itertools

import pytest
import torch

import launch
from cute_kernels.specs.decode import DecodeLayout, longest_row, window_format
from cute_kernels.specs.formats import ActivationFormat, Scales, WeightFormat
from launch import Experts, MoeLayer, Quantized, Tactic, quantize_experts, reference, shard_experts
from launch.formats import e2m1
from launch.formats.four_bit import unpack
from launch.ops.flow import dry_run
from launch.profiling.models import resolve
from launch.reference.formats import matrix_of
from tests.gpu.formats import FOUR_BIT, error_of, quantized_experts, uneven_inputs
from tests.gpu.support import TOKENWISE, assert_near, assert_same, both, make_experts
from tests.host.support import MODEL, empty, layer_plan
from tests.host.test_arguments import refused
from tests.host.test_formats import LAYOUTS, meta_experts

BYTE, WORD, FLOAT = torch.uint8, torch.int32, torch.float32
VALUES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


@pytest.mark.parametrize(
    ("quant", "changes", "message"),
    [
        ("mxfp4", {"quant": None}, "w2 is uint8, so quant must name its format"),
        ("mxfp4", {"w2": empty(8, 256, 64)}, "w2 is bfloat16; it must be uint8 or"),
        ("mxfp4", {"w2": empty(8, 256, 56, dtype=BYTE)}, "I=112 must be a positive multiple of 32"),
        ("mxfp4", {"w2": empty(8, 256, dtype=BYTE)}, "it must be [E, rows, K / 2]"),
        ("mxfp4", {"w13": empty(8, 256, 256, dtype=BYTE)}, "it must be [E=8, 2I=256, H / 2=128]"),
        ("mxfp4", {"w2": empty(8, 256, 4, 32, dtype=BYTE)[..., :16]}, "each row must be contiguous"),
        ("mxfp4", {"w2_scale": empty(8, 256, 8, dtype=BYTE)}, "it must be [E=8, rows=256, K / 32=4]"),
        ("mxfp4", {"w2_scale": empty(8, 4, 256, dtype=BYTE).mT}, "its last dimension must be contiguous"),
        ("mxfp4", {"w2_scale": empty(8, 257, 5, dtype=BYTE)[:, 1:, 1:]}, "a multiple of 8 bytes apart"),
        ("mxfp4", {"w2_global_scale": empty(8, dtype=FLOAT)}, "quant='mxfp4' takes no w2_global_scale"),
        ("mxfp4", {"x_scale": empty(1, dtype=FLOAT)}, "takes no x_scale"),
        ("nvfp4", {"w13_global_scale": None}, "w13_global_scale is None"),
        ("nvfp4", {"w13_global_scale": empty(8, 3, dtype=FLOAT)}, "it must be [E=8, halves=2]"),
        ("nvfp4", {"input_quant": "fp8"}, "input_quant='fp8'"),
        ("nvfp4", {"w2_zero_point": empty(8, 32, 8, dtype=WORD)}, "takes no w2_zero_point"),
        ("int4", {"w2_scale": empty(8, 256, 8)}, "its group, which must be 32, 64 or 128"),
        ("int4", {"w2_scale": empty(8, 256, 4, dtype=FLOAT)}, "it must be bfloat16 or float16"),
        ("int4", {"w2_zero_point": empty(8, 128, 1, dtype=WORD)}, "it must be [E=8, rows / 8=32, groups=1]"),
        ("fp8_block", {"w2_zero_point": empty(8, 32, 1, dtype=WORD)}, "takes no w2_zero_point"),
    ],
)  # fmt: skip
def test_bad_tensors(quant, changes, message):
    refused(message, dataclasses.replace, meta_experts(quant), **changes)


def test_bad_calls():
    plain, choices = meta_experts(None), (empty(5, 2, dtype=WORD), empty(5, 2))
    codes = Quantized(empty(5, 256, dtype=torch.float8_e4m3fn), empty(5, 1, dtype=FLOAT))
    experts = meta_experts("mxfp4", input_quant="fp8")
    refused("4-bit experts take it in 16 bits", launch.fused_experts, codes, *choices, experts)
    refused(
        "a tokenwise tile cannot", launch.fused_experts, empty(5, 256), *choices, experts, tactic=TOKENWISE
    )
    refused("depth=32 is only for 4-bit", layer_plan, 5, choice=both(tokens=16, channels=64, depth=32))
    crowded = both(tokens=16, channels=128, schedule="cooperative", blocks_per_sm=2)
    refused("two cooperative blocks on an SM are only for 4-bit", layer_plan, 5, choice=crowded)
    refused("group_size=32 needs quant='int4'", quantize_experts, plain, "mxfp4", group_size=32)
    refused("group_size=48", quantize_experts, plain, "int4", group_size=48)
    refused("multiples of group_size=128, and 96", quantize_experts, make_experts(2, 96, 128), "int4")
    refused("H=48 must be a positive multiple of 32", quantize_experts, make_experts(2, 48, 128), "nvfp4")
    refused("too small to give each of 2 ranks 128 columns", shard_experts, meta_experts("int4"), 0, 2)


def test_e2m1_rounds_to_nearest_even_and_saturates():
    assert_near(e2m1.decode(torch.arange(16), FLOAT), VALUES + [-value for value in VALUES], rtol=0)
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 100, -0.26, -5.1])
    assert_near(e2m1.decode(e2m1.encode(ties), FLOAT), [0, 1, 1, 2, 2, 4, 4, 6, -0.5, -6], rtol=0)


def test_the_reference_reads_codes_and_scales_by_hand():
    """Each byte holds the code 5 and then the code 10."""
    w13, w2 = torch.full((1, 64, 32), 0xA5, dtype=BYTE), torch.full((1, 64, 16), 0xA5, dtype=BYTE)

    def corners(quant, scales, **fields):
        """Returns the first two weights of the first row, and the last two of the last."""
        w13_scale = scales.repeat(1, 64, 1)
        w2_scale = w13_scale[..., : max(1, len(scales) // 2)]
        experts = Experts(w13, w2, quant=quant, w13_scale=w13_scale, w2_scale=w2_scale, **fields)
        return matrix_of(experts, "w13", 0, FLOAT)[[0, 0, -1, -1], [0, 1, -2, -1]]

    assert_near(corners("mxfp4", torch.tensor([127, 129], dtype=BYTE)), [3, -1, 12, -4], rtol=0)
    global_scales = {"w13_global_scale": torch.tensor([[1.0, 10]]), "w2_global_scale": torch.ones(1)}
    scales = torch.tensor([0.5, 1, 1, 2]).to(torch.float8_e4m3fn)
    assert_near(corners("nvfp4", scales, **global_scales), [1.5, -0.5, 60, -20], rtol=0)
    assert_near(corners("int4", torch.tensor([1.0, 3]).half()), [-3, 2, -9, 6], rtol=0)
    zero_points = torch.full((1, 8, 2), 0x70000001, dtype=WORD)
    assert_near(
        corners("int4", torch.tensor([1.0, 3]).half(), w13_zero_point=zero_points), [4, 9, -6, 9], rtol=0
    )
    assert_near(corners("int4", torch.tensor([2.0]).bfloat16()), [-6, 4, -6, 4], rtol=0)


@pytest.mark.parametrize("options", LAYOUTS, ids=str)
@pytest.mark.parametrize(
    ("quant", "recipe"),
    [("mxfp4", {}), ("nvfp4", {}), ("int4", {}), ("int4", {"group_size": 32, "zero_points": True})],
    ids=str,
)
def test_quantised_experts_approximate_the_originals(quant, recipe, options):
    torch.manual_seed(0)
    plain = make_experts(3, 256, 128, **options)
    plain.w13[0, 0] = 0
    experts = quantize_experts(plain, quant, **recipe)
    for name in ["w13", "w2"]:
        assert 0.05 < error_of(matrix_of(experts, name, 0, FLOAT), getattr(plain, name)[0]) < 0.125


@pytest.mark.parametrize(
    ("variant", "view"),
    [
        ("mxfp4", lambda codes: codes.unflatten(2, (-1, 16))),  # gpt-oss
        ("mxfp4", lambda codes: codes.view(torch.int8)),  # DeepSeek-V4
        ("nvfp4", lambda codes: codes.view(torch.float4_e2m1fn_x2)),
        ("int4 g32", lambda codes: codes.view(WORD)),  # compressed-tensors
    ],
)
def test_a_checkpoints_own_view_of_the_codes_is_the_same_layer(variant, view):
    experts = quantized_experts(variant, 4, 128, 192)
    viewed = dataclasses.replace(experts, w13=view(experts.w13), w2=view(experts.w2))
    inputs, kernels = uneven_inputs(9, experts), []
    for given in [experts, viewed]:
        with dry_run() as specs:
            launch.fused_experts(*inputs, given)
            assert (
                launch.grouped_gemm1(inputs[0], launch.sort_by_expert(*inputs[1:], given), given).shape[1]
                == 192
            )
        kernels.append(specs)
    assert kernels[0] == kernels[1]
    assert_same(reference.fused_experts(*inputs, viewed), reference.fused_experts(*inputs, experts))
    assert_same(*(unpack(shard_experts(given, 1, 4).w2.flatten(2)) for given in [experts, viewed]))


@pytest.mark.parametrize(("world", "shares"), [(4, [736] * 2 + [704] * 2), (8, [384] * 2 + [352] * 6)])
def test_gpt_oss_is_sharded_by_whole_groups(world, shares):
    whole = resolve("gpt-oss-120b-mxfp4").make_experts("meta")
    assert [32 * shard_experts(whole, rank, world).w2_scale.shape[2] for rank in range(world)] == shares
    assert resolve("gpt-oss-120b-mxfp4", tp=world).intermediate == shares[0]


def test_fp8_input_refuses_scales_that_it_would_round_but_not_those_of_zeros():
    experts = quantized_experts("mxfp4 fp8", 4, 128, 64)
    layer, state = MoeLayer(experts), {name: t.clone() for name, t in experts._tensors.items()}
    for exponent in [-17, 11]:
        state["w2_scale"][2, 5, 1] = 127 + exponent
        with pytest.raises(ValueError, match=rf"w2_scale has 2\*\*{exponent} in expert 2"):
            dataclasses.replace(experts, **state)
        dataclasses.replace(experts, **state, input_quant="auto")
    with pytest.raises(ValueError, match="would be rounded again"):
        layer.load_state_dict(state)
    state["w2"][2, 5, 16:] = 0x80
    dataclasses.replace(experts, **state)


@pytest.mark.parametrize(("input_quant", "launches_for_h"), [("auto", 0), ("fp8", 1)])
def test_the_sort_interleaves_x_and_gemm1_h_unless_that_needs_a_scale(input_quant, launches_for_h):
    model = dataclasses.replace(MODEL, quant="mxfp4", input_quant=input_quant)
    sort, first, *rest = (launch.spec for launch in layer_plan(5, model).launches)
    assert sort.quantize.target.interleaved
    assert len(rest) - 2 == launches_for_h == (first.converted_output is None)


@pytest.mark.parametrize(
    ("options", "key"),
    [({}, "mxfp4"), ({"input_quant": "none"}, "mxfp4"), ({"input_quant": "fp8"}, "mxfp4_fp8")],
)
def test_a_tables_key_names_the_input(options, key):
    shape = resolve("gpt-oss-120b-mxfp4", **options).shape
    assert (shape.dtype, shape.operands.input.is_quantized) == (key, "fp8" in key)


@pytest.mark.parametrize("variant", FOUR_BIT)
def test_the_workspace_size_serves_both_paths(variant):
    experts, tile = quantized_experts(variant, 4, 256, 128), launch.Tile(tokens=16, channels=64)
    workspace = torch.empty(launch.workspace_size(50, experts, 2), dtype=BYTE)
    with dry_run() as specs:
        for decode in [False, True]:
            tactic = Tactic(gemm1=tile, gemm2=tile, decode=decode)
            launch.fused_experts(*uneven_inputs(50, experts), experts, workspace=workspace, tactic=tactic)
    assert len(specs) >= 6


def test_a_window_holds_the_longest_row_beside_the_largest_scales():
    weights = WeightFormat("int4", Scales(1, 32, "float16"), zero_points=True)
    inputs = [
        ActivationFormat("float16", interleaved=True),
        window_format(weights, ActivationFormat("e4m3", "token", interleaved=True)),
    ]
    for single_token, given in itertools.product([False, True], inputs):
        layout = DecodeLayout(weights=weights, input=given, out_dtype="float16", single_token=single_token)
        assert layout.window(longest_row(weights) // 2 // layout.input_ratio).rows >= 1
