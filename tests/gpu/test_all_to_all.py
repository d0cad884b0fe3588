"""The all-to-all: its kernels alone, and ranks as processes, on a GPU each if there are enough.

Run as a module under torchrun, this is a rank.
"""

import gc
import json
import os
import re
import sys

import pytest
import torch
from torch import distributed

from benchmarks import all_to_all as benchmark
from examples import expert_parallel
from launch import MoeLayer, Quantized, Router, reference
from launch.api.quantized import with_input
from launch.ops import flow
from launch.problem.all_to_all import Capacity, PackOptions, SumOptions, check_pack, check_replies
from launch.problem.layer import Constraints, LayerOptions
from launch.profiling import models
from launch.profiling.allreduce import torchrun_group
from launch.reference.formats import quantize_rows
from tests.gpu import parallel_experts, support
from tests.gpu.formats import quantized_experts, uneven
from tests.gpu.parallel_experts import MAX_TOKENS, TOP_K, Place
from tests.gpu.support import SMALL, assert_same, make_experts, poison, stop_if_dry
from tests.gpu.test_processes import as_its_docstring_says, torchrun  # noqa: F401
from tests.integration.messages import packed

GROUP_SIZES = (2, 3, 4)


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize(
    ("variant", "hidden", "world", "top_k"),
    [
        (None, 264, 1, 1),
        (None, 7168, 8, 8),
        (None, 32768, 2, 3),
        ("fp8_block", 1296, 256, 32),
        ("fp8_block", 7168, 8, 8),
        ("fp8_block given", 2320, 3, 4),
        ("fp8_channel", 7168, 8, 8),
        ("int8_channel", 272, 32, 6),
        ("int8_channel given", 272, 32, 6),
    ],
)
def test_every_byte_of_the_messages_and_of_their_sum(variant, hidden, world, top_k, exact):
    """The tally has from no part to over 16 of the longest. In one case half of the tokens are padding."""
    experts = quantized_experts(variant, 1, hidden, 16) if variant else make_experts(1, hidden, 16)
    owners = torch.randint(world, [256], dtype=torch.int32)
    layer_tensors = experts._tensors | {"expert_map": owners.clamp(max=1) - 1, "owners": owners}
    for tokens, live in [(0, 0), (1, 1), (77, 40), (700, 700), (17000, 17000)]:
        tokens = min(tokens, 2**25 // hidden // (min(world, top_k) if exact else world))
        capacity, num_tokens = Capacity(world, tokens + 3, exact), torch.tensor([live])
        x = uneven(torch.randn(1, tokens, hidden + 8))[0].bfloat16()[:, :hidden]
        if variant and "given" in variant:
            codes, scales = quantize_rows(x, experts._weights().w13.input_format)
            x = Quantized(codes, scales.T.contiguous().T)
        ids, weights = torch.randint(-9, 265, [top_k, tokens]).T, torch.rand(tokens, top_k).bfloat16()
        expected = packed(x, ids, weights, experts, owners, capacity, num_tokens)

        outputs = {name: poison(*tensor.shape, dtype=tensor.dtype) for name, tensor in expected.items()}
        given = {"topk_ids": ids, "topk_weights": weights, "num_tokens": num_tokens}
        tensors, quantized_from = with_input("x", x, given | layer_tensors | outputs)
        layer = LayerOptions(experts._options, None, quantized_from, None, None, Constraints())
        flow.execute(check_pack, tensors, PackOptions(layer, capacity))
        assert_same(outputs, expected)

        row_of_slot = expected["row_of_slot"]
        replies = torch.randn(len(expected["messages"]), 264).bfloat16()
        y = flow.execute(check_replies, {"replies": replies, "row_of_slot": row_of_slot}, SumOptions(None))
        terms = torch.where(row_of_slot[:, :, None] >= 0, replies[row_of_slot], 0).float().unbind(1)
        assert_same(y["out"], sum(terms).bfloat16())


def be_one_of_four_ranks():
    for place in parallel_experts.places_in_groups(GROUP_SIZES):
        with torch.device("cuda"):
            parallel_experts.check_cases(place)


def check_graph(place):
    """One graph serves any count, by `num_tokens`. Each replay has new tokens."""
    shares = parallel_experts.shares_of(parallel_experts.whole_experts("fp8_block"), place.world)
    layer, (x, logits) = MoeLayer(shares[place.rank], Router(TOP_K)), place.own([MAX_TOKENS] * place.world)
    num_tokens, fixed, exact = torch.tensor([1]), place.all_to_all(False), place.all_to_all(True)

    def call(all_to_all):
        return layer(x, logits, num_tokens=num_tokens, all_to_all=all_to_all, tactic=SMALL)

    layer.warm_up(MAX_TOKENS, x, logits, num_tokens=num_tokens, all_to_all=exact, tactic=SMALL)
    call(fixed)
    if support.DRY:
        return
    graph, unread = torch.cuda.CUDAGraph(), place.all_to_all(False)
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        y = call(fixed)
        for refused, reason in [(exact, "exact=True, which waits"), (unread, "one call outside the graph")]:
            with pytest.raises(RuntimeError, match=reason):
                call(refused)
    for count in (MAX_TOKENS, 5, 0, 33):
        x.normal_(), logits.normal_(), num_tokens.fill_(count)
        graph.replay()
        choices = reference.route(logits[:count], layer.router)
        parallel_experts.assert_matches(y[:count], x[:count], *choices, shares)
        assert not y[count:].any()
        assert_same(call(exact), y)
    torch.cuda.set_sync_debug_mode("error")
    call(fixed)
    torch.cuda.set_sync_debug_mode("default")


def be_a_rank_with_nccl():
    assert distributed.get_backend() == "nccl"
    torch.manual_seed(0)
    place = Place(distributed.get_rank(), distributed.get_world_size())
    with torch.device("cuda"):
        check_graph(place)
    parallel_experts.check_compiled(place, False, [[9] * place.world] * 4, "cuda", mode="reduce-overhead")
    torch.compiler.reset()
    gc.collect()  # NCCL cannot shut down while a graph uses it


def test_two_three_and_four_ranks_match_the_reference(torchrun):  # noqa: F811
    if support.DRY:
        for place in [Place(rank, world) for world in GROUP_SIZES for rank in range(world)]:
            parallel_experts.check_cases(place)
    stop_if_dry()
    assert torchrun(max(GROUP_SIZES), __name__).count("is done") == max(GROUP_SIZES)


def test_nccl_in_a_graph_and_under_the_compiler(torchrun):  # noqa: F811
    world = max(1, min(4, torch.cuda.device_count()))
    if support.DRY:
        check_graph(Place(0, world))
        parallel_experts.check_compiled(Place(0, world), False, [[9] * world], "cpu", backend="aot_eager")
    stop_if_dry()
    assert torchrun(world, __name__, "nccl").count("is done") == world


def test_the_expert_parallel_example():
    if support.DRY:
        x = torch.empty(2, expert_parallel.HIDDEN, dtype=torch.bfloat16, device="meta")
        layer, whole = expert_parallel.make_layers(0, 2, "meta")
        whole.warm_up(expert_parallel.PREFILL_TOKENS, x)
        for exact, tokens in [(True, expert_parallel.PREFILL_TOKENS), (False, expert_parallel.DECODE_TOKENS)]:
            layer.warm_up(tokens, x, all_to_all=Place(0, 2).all_to_all(exact, tokens))
    stop_if_dry()
    errors = re.findall(r"differs from one GPU's by ([\d.]+e-\d\d)", as_its_docstring_says(expert_parallel))
    assert len(errors) == 4
    assert all(0 < float(error) < support.TOLERANCE[torch.bfloat16] for error in errors)


def test_the_command_times_both_modes_beside_an_all_gather(torchrun):  # noqa: F811
    world, preset = 2 if torch.cuda.device_count() > 1 else 1, "granite-3.1-1b-a400m"
    if support.DRY:
        model = models.resolve(preset, ep=world)
        layer = MoeLayer(model.make_experts("meta"), model.make_router("meta"))
        x = torch.empty(2, model.hidden, dtype=torch.bfloat16, device="meta")
        for all_to_all in [None, *(Place(0, world).all_to_all(exact, 8) for exact in (False, True))]:
            layer.warm_up(8, x, torch.empty(2, model.experts, device="meta"), all_to_all=all_to_all)
    stop_if_dry()
    printed = torchrun(world, "launch.bench", preset, "--all-to-all", "--tokens=8", "--json")
    (result,) = json.loads(printed[printed.index("{") :])["results"]
    assert len(result) == 5
    assert min(result.values()) > 0


def test_the_benchmarks_calls_run():
    device = support.roomy_device()
    for layer in benchmark.LAYERS:
        for tokens in benchmark.TOKENS if support.DRY else benchmark.TOKENS[:1]:
            for exact in (False, True):
                results, _ = benchmark.packing(benchmark.make_model(*layer), tokens, exact, device)
                y = benchmark.summing(results)()["out"]
                assert support.DRY or y.float().std() > 1


if __name__ == "__main__":
    with torchrun_group():
        be_a_rank_with_nccl() if sys.argv[1:] else be_one_of_four_ranks()
    os.write(1, b"a rank is done\n")
