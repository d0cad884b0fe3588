"""What each rank of an all-to-all checks. It runs on the GPU, and on the host with the reference's kernels.

All ranks draw the same numbers, and take their own part of them.
"""

import dataclasses

import pytest
import torch
from torch import distributed

from launch import (
    AllToAll,
    MoeLayer,
    Norm,
    Quantized,
    Router,
    fused_experts,
    fused_moe,
    reference,
    workspace_size,
)
from launch.problem.all_to_all import Capacity
from launch.reference.formats import quantize_rows
from tests.gpu import support
from tests.gpu.formats import quantized_experts
from tests.gpu.support import DECODE, SMALL, assert_accurate, assert_near, assert_same, make_experts, poison
from tests.gpu.test_quantized import LAYER_TOLERANCE, assert_within

EXPERTS, TOP_K, HIDDEN, MAX_TOKENS = 12, 3, 256, 70
VARIANTS = ["bfloat16", "float16", "fp8_block", "int8_channel", "fp8_tensor static", "mxfp4", "int4 g32"]
# Each rank's tokens: uneven, only on one rank, and on none.
LOADS = [(37, 0, MAX_TOKENS, 1), (0, 1, 0, 0), (0, 0, 0, 0)]


@dataclasses.dataclass
class Place:
    rank: int
    world: int
    group: object = None

    def all_to_all(self, exact, max_tokens=MAX_TOKENS):
        if support.DRY:
            return AllToAll._for_rehearsal(Capacity(self.world, max_tokens, exact))
        return AllToAll(self.group, max_tokens=max_tokens, exact=exact)

    def own(self, load):
        """Returns this rank's x and logits."""
        x, logits = torch.randn(self.world, MAX_TOKENS, HIDDEN), torch.randn(self.world, MAX_TOKENS, EXPERTS)
        return x[self.rank, : load[self.rank]].bfloat16(), logits[self.rank, : load[self.rank]]


def whole_experts(variant, count=EXPERTS):
    if "float" in variant:
        return make_experts(count, HIDDEN, 128, getattr(torch, variant), bias=torch.float32)
    return quantized_experts(variant, count, HIDDEN, 128)


def share_of(whole, held):
    """Returns the experts with these ids, in this order."""
    stacked = {name: t for name, t in whole._tensors.items() if t.shape[:1] == (EXPERTS,)}
    tensors = {name: torch.cat([t[e : e + 1] for e in held]) for name, t in stacked.items()}
    expert_map = torch.tensor([held.index(e) if e in held else -1 for e in range(EXPERTS)])
    return dataclasses.replace(whole, **tensors, expert_map=expert_map)


def shares_of(whole, world):
    """Deals the experts out in no order. Of several ranks, the first gets more than the last."""
    scattered = [5 * e % EXPERTS for e in range(EXPERTS)]
    starts = [0, *range(EXPERTS // world + 1, EXPERTS, EXPERTS // world), EXPERTS]
    return [share_of(whole, scattered[starts[rank] : starts[rank + 1]]) for rank in range(world)]


def assert_matches(y, x, ids, weights, shares, **keywords):
    if support.DRY:
        return
    if not shares[0]._options.format.quantizes_input(shares[0].input_quant):
        assert_accurate(y, reference.all_to_all(x.double(), ids, weights, shares, **keywords))
    elif len(y):
        assert_within(LAYER_TOLERANCE, y, reference.all_to_all(x, ids, weights, shares, **keywords))
    assert y.shape == (len(ids), HIDDEN)


def warmed(layer, *inputs, **keywords):
    """Makes a call. A dry one also lists the kernels for any number of messages."""
    if support.DRY:
        layer.warm_up(MAX_TOKENS, *inputs, **keywords)
    return layer(*inputs, **keywords)


def check_formats(place, variants, tactic=SMALL):
    """One `AllToAll` of each mode serves all the layers."""
    modes = [place.all_to_all(exact) for exact in (False, True)]
    for variant in variants:
        shares = shares_of(whole_experts(variant), place.world)
        layer = MoeLayer(shares[place.rank], Router(TOP_K))
        for load in LOADS:
            x, logits = place.own(load)
            x = x.half() if variant == "float16" else x
            for mode in modes:
                y = warmed(layer, x, logits, all_to_all=mode, tactic=tactic)
                assert_matches(y, x, *reference.route(logits, layer.router), shares)


def check_given_choices(place):
    """Every token goes to rank 0 alone or nowhere, so its capacity is used up and the others get nothing."""
    shares = shares_of(whole_experts("fp8_block"), place.world)
    x = place.own([MAX_TOKENS] * place.world)[0]
    ids, weights = torch.tensor([5, -1, 5]).repeat(MAX_TOKENS, 1), torch.rand(MAX_TOKENS, TOP_K).half()
    ids[3], ids[4, 1] = -7, 2**32 + 5
    codes = Quantized(*quantize_rows(x, shares[0]._weights().w13.input_format))
    for exact in (False, True):
        layer, keywords = (
            MoeLayer(shares[place.rank]),
            {"all_to_all": place.all_to_all(exact), "tactic": SMALL},
        )
        y = warmed(layer, x, ids, weights, **keywords)
        assert_matches(y, x, ids, weights, shares)
        assert_same(y[3], torch.zeros_like(y[3]))
        assert_same(warmed(layer, codes, ids, weights, **keywords), y)


def check_whole_block(place):
    """With every keyword that is not refused."""
    shares, one = shares_of(whole_experts("bfloat16"), place.world), whole_experts("bfloat16", 1)
    router = Router(TOP_K, weight=torch.randn(EXPERTS, HIDDEN).bfloat16() / 16, round_logits=False)
    block = {"shared_expert": one, "shared_gate": torch.randn(HIDDEN).bfloat16() / 16}
    layer, x = MoeLayer(shares[place.rank], router, **block), place.own(LOADS[0])[0]
    shared, residual = (place.own(LOADS[0])[0] for _ in range(2))
    size = workspace_size(place.world * MAX_TOKENS, layer.experts, TOP_K, router=router, shared_expert=one)
    for exact in (False, True):
        ids, weights = poison(len(x), TOP_K, dtype=torch.int32), poison(len(x), TOP_K, dtype=torch.float32)
        load, expected_load = torch.ones(2, EXPERTS, dtype=torch.int32)
        terms = {"shared": shared, "num_tokens": torch.tensor([30])}
        keywords = terms | {"all_to_all": place.all_to_all(exact), "tactic": SMALL, "workspace": poison(size)}
        layer.warm_up(MAX_TOKENS, x, **keywords)
        y = warmed(layer, x, out_ids=ids, out_weights=weights, expert_load=load, **keywords)
        assert_matches(y, x, ids, weights, shares, expert_load=expected_load, **terms, **block)
        expected_ids, expected_weights = reference.route(x.float() @ router.weight.float().T, router)
        assert_same([ids, load], [expected_ids, expected_load])
        assert_near(weights, expected_weights, rtol=1e-3)

        view = x.clone().T.contiguous().T
        assert_same(warmed(layer, view, out=view, **keywords), y)
        assert_same(view, y)
        assert_matches(
            warmed(layer, x, deterministic=False, **keywords), x, ids, weights, shares, **terms, **block
        )
        normed = warmed(layer, x, norm=Norm(residual=residual), **keywords)
        if not support.DRY:
            assert_same(normed.residual, y + residual)
            assert_accurate(normed.out, reference.allreduce([y.double()], Norm(residual=residual)).out)


def check_bits(place):
    """A token has the bits of the ranks' own sums, added in rank order, in either mode and in any batch."""
    shares, router = shares_of(whole_experts("fp8_block"), place.world), Router(TOP_K)
    x, logits = place.own([MAX_TOKENS] * place.world)
    parts = [fused_moe(x, logits, share, router, batch_invariant=True).float() for share in shares]
    layer = MoeLayer(shares[place.rank], router)
    for exact in (False, True):
        keywords = {"all_to_all": place.all_to_all(exact), "batch_invariant": True}
        for count in (MAX_TOKENS, 1 + place.rank):
            y = warmed(layer, x[-count:], logits[-count:], **keywords)
            assert_same(y, sum(parts)[-count:].bfloat16())


def check_compiled(place, exact, loads, device, **how):
    share = shares_of(whole_experts("bfloat16"), place.world)[place.rank]
    layer, all_to_all = MoeLayer(share, Router(TOP_K)).to(device), place.all_to_all(exact)

    def block(x, logits):
        return layer(x, logits, all_to_all=all_to_all, tactic=SMALL)

    compiled = torch.compile(block, fullgraph=True, **how)
    with torch.no_grad():
        for load in loads:
            inputs = [tensor.to(device, copy=True) for tensor in place.own(load)]
            assert_same(compiled(*inputs), block(*inputs))


def check_refusals(place):
    """Every rank raises, and nothing is left half sent."""
    whole, (x, logits) = whole_experts("bfloat16"), place.own([8] * place.world)
    shares, choices = shares_of(whole, place.world), reference.route(logits, Router(TOP_K))
    own, all_to_all = shares[place.rank], place.all_to_all(False)

    def call(experts, all_to_all=all_to_all):
        return fused_experts(x, *choices, experts, all_to_all=all_to_all, tactic=SMALL)

    if support.DRY:
        call(own)
        return
    without_five = torch.where(torch.arange(EXPERTS) == 5, -1, own.expert_map)
    with pytest.raises(ValueError, match="no rank's expert_map holds expert 5"):
        call(dataclasses.replace(own, expert_map=without_five))
    with pytest.raises(ValueError, match=r"ranks \[0, 1.*all hold expert 0"):
        call(whole)
    with pytest.raises(ValueError, match=r"max_tokens=8, .* on rank 0, but max_tokens=9, .* on rank 1"):
        call(own, place.all_to_all(False, 8 + place.rank))
    with pytest.raises(ValueError, match="x has 8 tokens, but all_to_all has max_tokens=7"):
        call(own, place.all_to_all(True, 7))
    assert_matches(call(own), x, *choices, shares)
    with pytest.raises(ValueError, match="an AllToAll for each placement"):
        call(shares[place.rank - 1])
    own.expert_map.copy_(shares[place.rank - 1].expert_map)
    with pytest.raises(ValueError, match="an AllToAll for each placement"):
        call(own)


def check_cases(place):
    """Each size of group takes some of the cases, to save compiling."""
    check_refusals(place)
    if place.world == 2:
        check_formats(place, VARIANTS)
        check_formats(place, ["bfloat16", "fp8_block"], DECODE)
        check_bits(place)
    elif place.world == 3:
        check_whole_block(place)
        check_given_choices(place)
    else:
        check_formats(place, ["bfloat16", "fp8_block", "mxfp4"])


def places_in_groups(sizes):
    """Yields this process's place in a group of each size, made of the last ranks."""
    world = distributed.get_world_size()
    for group in [distributed.new_group(range(world - size, world)) for size in sizes]:
        if (rank := distributed.get_rank(group)) >= 0:
            torch.manual_seed(0)
            yield Place(rank, distributed.get_world_size(group), group)
