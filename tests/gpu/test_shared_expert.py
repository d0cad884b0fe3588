"""The shared expert: in the routed experts' launches, and in its own."""

import dataclasses
import functools

import pytest
import torch

from launch import (
    Experts,
    MoeLayer,
    Norm,
    Quantized,
    Router,
    allreduce,
    fused_experts,
    fused_moe,
    reference,
    shard_experts,
    workspace_size,
)
from launch.ops import flow
from launch.problem.gpu import H100
from launch.reference.formats import quantize_rows
from tests.gpu import support
from tests.gpu.formats import error_of, quantized_experts, uneven_inputs
from tests.gpu.support import (
    DECODE,
    FAMILIES,
    SMALL,
    TOKENWISE,
    assert_accurate,
    assert_same,
    make_experts,
    make_inputs,
    poison,
)

PATHS = [(1, DECODE), (3, DECODE), (9, DECODE), (50, DECODE), (5, SMALL), (300, SMALL)]


def make_gate(hidden, dtype=torch.bfloat16):
    return (2 * torch.randn(hidden) / hidden**0.5).to(dtype)


def run(x, ids, weights, experts, shared_expert, is_joined, **options):
    """`fused_experts` on poisoned memory, after checking in whose launches the shared expert runs."""
    size = workspace_size(len(x), experts, ids.shape[1], shared_expert=shared_expert)
    options |= {"out": poison(*x.shape, dtype=x.dtype), "workspace": poison(size)}
    call = functools.partial(fused_experts, x, ids, weights, experts, shared_expert=shared_expert, **options)
    (problem,) = flow.rehearse(H100, call).problems
    assert problem.shape.shared_expert == is_joined
    return call()


def check(x, ids, weights, experts, shared_expert, is_joined, tactic, **options):
    actual = run(x, ids, weights, experts, shared_expert, is_joined, tactic=tactic, **options)
    if not support.DRY:
        exact = reference.fused_experts(
            x.double(), ids, weights, experts, shared_expert=shared_expert, **options
        )
        assert_accurate(actual, exact)


@pytest.mark.parametrize("inter", [88, 176], ids=["as wide", "twice as wide"])
@pytest.mark.parametrize("gate_dtype", [None, torch.bfloat16], ids=["plain", "gated"])
def test_a_shared_expert_is_added_for_every_token(inter, gate_dtype):
    experts, shared = make_experts(40, 264, 88), make_experts(1, 264, inter)
    for tokens, tactic in [*PATHS, (3000, SMALL)]:
        x, ids, weights = make_inputs(tokens, experts, 3)
        ids[0], gate = -1, gate_dtype and make_gate(264, gate_dtype)
        check(x, ids, weights, experts, shared, inter == 88, tactic, shared_gate=gate)


@pytest.mark.parametrize("tactic", [DECODE, *FAMILIES], ids=str)
def test_it_has_its_own_biases_and_is_read_in_place(tactic):
    options = {"layout": "interleaved", "activation": "swiglu_oai", "bias": torch.float16}
    experts, pair = (make_experts(count, 264, 200, torch.float16, **options) for count in (5, 2))
    shared = dataclasses.replace(pair, **{name: tensor[1:] for name, tensor in pair._tensors.items()})
    for tokens in [1, 60]:
        x, ids, weights = make_inputs(tokens, experts, 3)
        gate = make_gate(264, torch.float32)[None]
        check(x, ids, weights, experts, shared, True, tactic, shared=torch.randn_like(x), shared_gate=gate)


@pytest.mark.parametrize("gated", [False, True])
def test_llama_4_weighs_only_the_routed_experts_input(gated):
    experts, shared = make_experts(8, weight_on_input=True), make_experts(1)
    for tokens, tactic in [(1, DECODE), (20, DECODE), (20, SMALL)]:
        x, ids, _ = make_inputs(tokens, experts, 1)
        gate = make_gate(128) if gated else None
        check(x, ids, torch.rand(tokens, 1), experts, shared, not gated, tactic, shared_gate=gate)


def test_32_choices_leave_it_no_slot():
    experts, shared = make_experts(32), make_experts(1)
    for top_k in [31, 32]:
        for tokens, tactic in [(1, DECODE), (8, DECODE), (40, SMALL)]:
            check(*make_inputs(tokens, experts, top_k), experts, shared, top_k == 31, tactic)


@pytest.mark.parametrize(
    ("variant", "shared_variant", "is_joined"),
    [
        *(
            (variant, variant, True)
            for variant in ["fp8_block", "fp8_block ue8m0", "fp8_tensor", "int8_channel smooth"]
        ),
        *((variant, variant, True) for variant in ["mxfp4", "nvfp4", "int4 g32 zero_points"]),
        ("fp8_tensor static", "fp8_tensor static", False),
        ("int4 g32", None, False),
        ("mxfp4", "fp8_block", False),
    ],
)
def test_formats(variant, shared_variant, is_joined):
    """Among few values of h, one that is near a tie can outweigh all else. So many calls make up the rows."""
    experts = quantized_experts(variant, 6, 1312, 352)
    shared = quantized_experts(shared_variant, 1, 1312, 352) if shared_variant else make_experts(1, 1312, 352)
    x, ids, weights = uneven_inputs(300, experts)
    parts = [
        *((slice(i, i + 1), DECODE) for i in range(20)),
        (slice(20, 40), DECODE),
        (slice(40, 300), SMALL),
    ]
    parts += [(slice(40, 300), TOKENWISE)] if variant == "fp8_block" else []
    expected = reference.fused_experts(x, ids, weights, experts, shared_expert=shared)
    actual = [run(x[p], ids[p], weights[p], experts, shared, is_joined, tactic=tactic) for p, tactic in parts]
    if not support.DRY:
        assert error_of(torch.cat(actual[:20]), expected[:20]) <= 1e-2
        assert all(
            error_of(rows, expected[p]) <= 1e-2 for rows, (p, _) in zip(actual[20:], parts[20:], strict=True)
        )


@pytest.mark.parametrize("inter", [208, 416])
def test_quantised_input_gives_the_same_bits(inter):
    experts, shared = quantized_experts("fp8_block"), quantized_experts("fp8_block", 1, inter=inter)
    x, ids, weights = uneven_inputs(40, experts)
    given = Quantized(*quantize_rows(x, experts._weights().w13.input_format))
    call = functools.partial(fused_experts, experts=experts, shared_expert=shared, tactic=SMALL)
    assert_same(call(given, ids, weights), call(x, ids, weights))


def expert_parallel(experts, rank, ranks):
    count = len(experts.w2)
    held = slice(rank * count // ranks, (rank + 1) * count // ranks)
    expert_map = torch.full((count,), -1, dtype=torch.int32)
    expert_map[held] = torch.arange(count // ranks, dtype=torch.int32)
    return Experts(experts.w13[held], experts.w2[held], expert_map=expert_map)


@pytest.mark.parametrize("inter", [96, 192], ids=["as wide", "twice as wide"])
def test_it_is_counted_once_under_tensor_and_expert_parallelism(inter):
    experts, shared, gate = make_experts(6, 136, 96), make_experts(1, 136, inter), make_gate(136)
    ranks = [
        (expert_parallel(shard_experts(experts, tp, 2), ep, 3), shard_experts(shared, tp, 2))
        for tp in range(2)
        for ep in range(3)
    ]
    for tokens, tactic in [(1, DECODE), *PATHS]:
        (x, ids, weights), logits = make_inputs(tokens, experts), torch.randn(tokens, 6)
        ids[-1, 0] = -1
        options = {"shared_gate": gate, "num_tokens": torch.tensor(tokens - tokens // 3, dtype=torch.int32)}
        for rank_sum, whole in [
            (
                [
                    fused_experts(x, ids, weights, e, shared_expert=s, tactic=tactic, **options)
                    for e, s in ranks
                ],
                reference.fused_experts(x.double(), ids, weights, experts, shared_expert=shared, **options),
            ),
            (
                [
                    fused_moe(x, logits, e, Router(2), shared_expert=s, tactic=tactic, **options)
                    for e, s in ranks
                ],
                reference.fused_moe(x.double(), logits, experts, Router(2), shared_expert=shared, **options),
            ),
        ]:
            assert (
                support.DRY
                or error_of(sum(part.double() for part in rank_sum), whole) <= support.TOLERANCE[x.dtype]
            )


@pytest.mark.parametrize("inter", [88, 176], ids=["as wide", "twice as wide"])
def test_a_layer_runs_the_whole_block_into_a_norm_and_with_atomic_sums(inter):
    router = Router(3, weight=torch.randint(-2, 3, (8, 264)).bfloat16() / 8, round_logits=False)
    block = {"shared_expert": make_experts(1, 264, inter), "shared_gate": make_gate(264)}
    layer = MoeLayer(make_experts(8, 264, 88), router, **block)
    for tokens, tactic in [(1, DECODE), (9, DECODE), (300, SMALL)]:
        x = torch.randint(-2, 3, (tokens, 264)).bfloat16()  # so that the logits are exact
        actual, exact = (
            layer(x, tactic=tactic),
            reference.fused_moe(x.double(), None, layer.experts, router, **block),
        )
        assert_accurate(actual, exact)
        assert_accurate(layer(x, tactic=tactic, deterministic=False), exact)
        assert_same(
            layer(x, tactic=tactic, norm=Norm(residual=x)).out, allreduce(actual, None, Norm(residual=x)).out
        )
        assert_same(layer(x, tactic=tactic, out=x), actual)


@pytest.mark.parametrize("inter", [88, 176], ids=["as wide", "twice as wide"])
def test_a_batch_invariant_block_gives_a_token_the_same_bits(inter):
    router = Router(3, weight=torch.randn(8, 1096).bfloat16() / 32)
    block = {"shared_expert": make_experts(1, 1096, inter), "shared_gate": make_gate(1096)}
    layer, x = MoeLayer(make_experts(8, 1096, 88), router, **block), torch.randn(5000, 1096).bfloat16()
    whole = layer(x, batch_invariant=True)
    for rows in [slice(7, 8), slice(3, 20), slice(100, 1400)]:
        assert_same(layer(x[rows], batch_invariant=True), whole[rows])
