"""Input that cannot be served raises before any launch, and the message names it."""

import re

import pytest
import torch

import launch
from launch import Experts, Router, Tactic, Tile, fused_experts, fused_moe
from launch.ops.flow import dry_run
from launch.problem.gpu import Gpu
from tests.host.support import MODEL, empty

W13, W2 = empty(8, 256, 256), empty(8, 256, 128)
IDS = empty(5, 2, dtype=torch.int32)


def refused(message, call, *arguments, **options):
    with dry_run() as launched, pytest.raises((TypeError, ValueError), match=re.escape(message)):
        call(*arguments, **options)
    assert not launched


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"w13": None}, "w13 is None"),
        ({"w2": [1.0]}, "w2 is a list"),
        ({"w13": W13.float(), "w2": W2.float()}, "w2 is float32; it must be bfloat16 or float16"),
        ({"w13": W13.half()}, "w13 is float16; it must be bfloat16"),
        ({"w13": W13[:, :128]}, "w13 has shape [8, 128, 256]; it must be [E=8, 2I=256, H=256]"),
        ({"gated": False}, "it must be [E=8, I=128, H=256]"),
        ({"w2": W2[:, :, :100]}, "I=100 must be a positive multiple of 8"),
        ({"w13": W13.mT}, "w13 has strides [65536, 1, 256]; its last dimension must be contiguous"),
        ({"w2": empty(8, 256, 136)[:, :, 4:132]}, "starts 8 bytes past a multiple of 16"),
        ({"w2": W2[:1].expand(8, -1, -1)}, "no stride may be 0"),
        ({"w13": empty(1025, 16, 8), "w2": empty(1025, 8, 8)}, "E=1025; it must be from 1 to 1024"),
        ({"b2": empty(8, 128)}, "b2 has shape [8, 128]; it must be [E=8, H=256]"),
        ({"b2": torch.zeros(8, 256)}, "b2 is on cpu, but w13 is on meta"),
        ({"activation": "swish"}, "activation='swish'; it must be one of 'silu'"),
        ({"layout": "up"}, "layout='up'"),
        ({"limit": -1}, "limit=-1"),
        ({"gated": False, "w13": W13[:, :128], "limit": 3}, "limit=3 needs gated=True"),
        ({"expert_map": empty(16)}, "expert_map is bfloat16; it must be int32 or int64"),
        ({"expert_map": IDS[:, 0], "expert_mask": IDS[:, 0]}, "give one"),
    ],
)
def test_experts(changes, message):
    refused(message, Experts, **{"w13": W13, "w2": W2} | changes)


def test_a_mask_must_flag_as_many_experts_as_are_held():
    w13, w2 = torch.zeros(2, 16, 8).bfloat16(), torch.zeros(2, 8, 8).bfloat16()
    refused(
        "expert_mask flags 3 experts, but w2 holds 2",
        Experts,
        w13,
        w2,
        expert_mask=torch.tensor([1, 0, 1, 1]),
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_k": 0}, "top_k=0; it must be from 1 to 32"),
        ({"top_k": 2.0}, "top_k=2.0; it must be an int"),
        ({"scoring": "tanh"}, "scoring='tanh'"),
        ({"groups": 4}, "groups=4 needs top_groups"),
        ({"groups": 4, "top_groups": 5}, "top_groups=5; it must be from 1 to 4"),
        ({"groups": 3, "top_groups": 1}, "groups=3 must split 8 experts"),
        ({"groups": 4, "top_groups": 1, "top_k": 3}, "top_k=3, but only 2 experts can be chosen"),
        ({"group_scoring": "sum"}, "group_scoring='sum'; it must be one of 'top2', 'max'"),
        ({"top_k": 9}, "top_k=9, but only 8"),
        ({"scale": float("nan")}, "scale=nan"),
        ({"bias": empty(7)}, "bias has shape [7]; it must be [E=8]"),
    ],
)
def test_router(options, message):
    refused(message, lambda: launch.route(empty(5, 8), Router(**{"top_k": 2} | options)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": None}, "x is None"),
        ({"x": empty(1, 5, 256)}, "x has shape [1, 5, 256]; it must be [T, H=256]"),
        ({"x": empty(5, 256).half()}, "x is float16; it must be bfloat16"),
        ({"topk_ids": IDS[:4]}, "topk_ids has shape [4, 2]; it must be [T=5, top_k]"),
        ({"topk_ids": empty(5, 2)}, "topk_ids is bfloat16"),
        ({"topk_weights": empty(5, 3)}, "it must be [T=5, top_k=2]"),
        ({"topk_ids": empty(5, 33, dtype=torch.int32), "topk_weights": empty(5, 33)}, "top_k=33"),
        ({"experts": (W13, W2)}, "experts is a tuple; it must be a launch.Experts"),
        ({"out": empty(6, 256)}, "out has shape [6, 256]"),
        ({"out": empty(1, 256).expand(5, -1)}, "its elements must not overlap"),
        ({"shared": empty(5, 256).float()}, "shared is float32"),
        ({"num_tokens": 3}, "num_tokens is a int; it must be a torch.Tensor"),
        ({"num_tokens": IDS[0]}, "num_tokens has shape [2]"),
        ({"tactic": "fast"}, "tactic is a str; it must be a launch.Tactic"),
        ({"deterministic": "no"}, "deterministic='no'; it must be one of True, False"),
        ({"workspace": empty(100, dtype=torch.uint8)}, "workspace has 100 bytes, but this call needs"),
        ({"workspace": empty(10**6, dtype=torch.uint8)[1:]}, "workspace starts 1 bytes past"),
    ],
)
def test_fused_experts(changes, message):
    arguments = {
        "x": empty(5, 256),
        "topk_ids": IDS,
        "topk_weights": empty(5, 2),
        "experts": Experts(W13, W2),
    }
    refused(message, fused_experts, **arguments | changes)


def test_logits_must_cover_the_experts_of_all_ranks():
    experts = Experts(W13, W2, expert_map=empty(32, dtype=torch.int32))
    refused("it must be [T=5, E=32]", fused_moe, empty(5, 256), empty(5, 8), experts, Router(2))


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (empty(5, 2, dtype=torch.int64), "out_ids is int64; it must be int32"),
        (empty(5, 3, dtype=torch.int32), "it must be [T=5, top_k=2]"),
        (empty(5, 4, dtype=torch.int32)[:, :2], "out_ids has strides [4, 1]; it must be contiguous"),
    ],
)
def test_out_ids(ids, message):
    refused(message, fused_moe, empty(5, 256), empty(5, 8), Experts(W13, W2), Router(2), out_ids=ids)


def test_scales_beyond_32_bit_offsets():
    w13, w2 = (empty(*w.shape, dtype=torch.int8) for w in (W13, W2))
    near, far = empty(8, 256, dtype=torch.float32), empty(8, 2**29, dtype=torch.float32)[:, :256]
    message = "w2_scale has strides [536870912, 1]; it must span fewer than 2**31 elements"
    refused(message, Experts, w13, w2, quant="int8_channel", w13_scale=near, w2_scale=far)


def test_an_argument_inside_the_workspace():
    experts, workspace = MODEL.make_experts("cpu"), torch.empty(10**6, dtype=torch.uint8)
    x = workspace[512 : 512 + 5 * 512].view(torch.bfloat16).view(5, 256)
    with dry_run(), pytest.raises(ValueError, match="x lies inside"):
        fused_moe(x, torch.zeros(5, 8), experts, Router(2), workspace=workspace)


def test_steps():
    experts, offsets = Experts(W13, W2), empty(9, dtype=torch.int32)
    refused("it must be [E + 1=9]", launch.grouped_gemm1, empty(5, 256), offsets[1:], experts)
    refused("h has shape [5, 256]", launch.grouped_gemm2, empty(5, 256), offsets, experts)
    refused(
        "needs the SortedRows", launch.grouped_gemm2, empty(5, 128), offsets, experts, shared=empty(5, 256)
    )


def test_tiles():
    refused("tokens=24", Tile, tokens=24, channels=64)
    refused("channels=256 must be one of (64, 128)", Tile, tokens=16, channels=256)
    refused("needs 256 accumulators", Tile, tokens=256, channels=128)
    refused("mainloop='umma' must be one of", Tile, tokens=16, channels=64, mainloop="umma")
    refused("channels=64 must be one of (128,)", Tile, tokens=16, channels=64, mainloop="tcgen05")
    refused("schedule='pingpong'", Tile, tokens=16, channels=128, schedule="pingpong", mainloop="tcgen05")
    refused("gemm2 is a tuple", Tactic, gemm1=Tile(tokens=16, channels=64), gemm2=(16, 64))


def test_host_tensors_are_not_computed_on_the_host():
    with pytest.raises(ValueError, match="x is on cpu; it must be on a GPU"):
        fused_moe(torch.zeros(5, 256).bfloat16(), torch.zeros(5, 8), MODEL.make_experts("cpu"), Router(2))


def test_other_architectures_are_named():
    with (
        dry_run(Gpu("NVIDIA RTX 5090", "sm_120a", 170)),
        pytest.raises(RuntimeError, match=r"5090 is sm_120; .*sm_90 .*sm_100"),
    ):
        fused_moe(empty(5, 256), empty(5, 8), Experts(W13, W2), Router(2))
