"""The exchange between ranks, with ranks as streams."""

import itertools
import random

import pytest
import torch
from cuda.bindings import driver as cu

from cute_kernels.specs.comm import STRATEGIES
from launch import ExpertOutputs, Norm, Router, allreduce, fused_moe, reference, shard_experts
from launch.ops import flow
from launch.problem.gpu import H100
from launch.runtime import driver, program
from launch.runtime.driver import checked
from tests.gpu import support
from tests.gpu.ranks import Ranks, randn
from tests.gpu.support import (
    HALVES,
    SMALL,
    assert_accurate,
    assert_near,
    assert_same,
    make_experts,
    stop_if_dry,
)
from tests.gpu.test_norm import as_bytes, assert_normed, check_quantized
from tests.host.test_exchange_grid import exchange_launch

TOKENS = [2**power for power in range(12)]


def assert_all_same(results):
    for result in results[1:]:
        for actual, expected in zip(result, results[0], strict=True):
            if expected is not None:
                assert_same(as_bytes(actual), as_bytes(expected))


def constant(value, dtype=torch.bfloat16, tokens=3, hidden=64):
    return torch.full((tokens, hidden), value, dtype=dtype, device=support.roomy_device())


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("world", range(2, 9))
def test_every_strategy_gives_the_sum_in_rank_order(world, dtype):
    ranks = Ranks(world, 70, 2880)
    for (tokens, hidden), strategy in itertools.product([(1, 8), (70, 2880), (0, 64), (5, 7168)], STRATEGIES):
        inputs = [randn(tokens, hidden, dtype=dtype) * 10 ** (rank % 3) for rank in range(world)]
        for total in ranks.run(lambda rank, comm: allreduce(inputs[rank], comm, strategy=strategy)):
            assert_same(total, reference.allreduce(inputs))


@pytest.mark.parametrize("world", [2, 3, 8])
def test_two_shot_in_place_as_its_pipeline_fills_and_drains(world):
    """Clusters have from one token to many, with every number of tokens left over after the last `world`."""
    ranks, counts = Ranks(world, 203, 7168), [203, *range(1, 18), 33, 34, 64, 2, 203]
    for tokens, strategy in zip(counts, itertools.cycle(["two_shot", "two_shot", "two_shot_pull"])):
        inputs, residuals = randn(world, tokens, 7168), randn(tokens, 7168).repeat(world, 1, 1)
        expected = allreduce(reference.allreduce(list(inputs)), None, Norm(residual=residuals[0]))

        def in_place(rank, comm):
            norm = Norm(residual=residuals[rank], residual_out=residuals[rank])
            return allreduce(inputs[rank], comm, norm, out=inputs[rank], strategy=strategy)

        assert_all_same([expected, *ranks.run(in_place)])


@pytest.mark.parametrize("hidden", [64, 2048, 3072, 4096, 5120, 6144, 7168, 8192, 12288, 16384, 20480, 32768])
def test_the_driver_can_hold_all_the_clusters_of_a_rank_with_its_own_gpu(hidden):
    launch = exchange_launch(H100 if support.DRY else driver.current_gpu(), 4096, hidden)
    flow.load([launch.spec], torch.device("cuda", 0))
    stop_if_dry()
    (function,) = driver.device(0).functions([launch.spec])
    config = program._configure(program._Kernel(launch.spec, False, launch.cluster))
    config.gridDimX = launch.blocks
    assert launch.blocks <= launch.cluster * checked(cu.cuOccupancyMaxActiveClusters(function, config))


@pytest.mark.parametrize("world", [2, 4, 8])
@pytest.mark.parametrize(("bias", "weight"), list(itertools.product([False, True], repeat=2)))
@pytest.mark.parametrize("pre_norm", [False, True])
def test_sweep_of_sum_residual_and_norm(world, bias, weight, pre_norm):
    ranks, strategies = Ranks(world, 1000, 8192), itertools.cycle([*STRATEGIES, None])
    for tokens, hidden in itertools.product([1, 2, 4, 8, 10, 16, 1000], [1024, 2048, 4096, 7168, 8192]):
        strategy = next(strategies)
        strategy = strategy.replace("one_shot", "two_shot") if strategy and tokens > 16 else strategy
        *inputs, residual = randn(world + 1, tokens, hidden, dtype=torch.float16)
        sides = randn(3, hidden, dtype=torch.float16)
        norm = Norm(
            residual=residual,
            bias=sides[0] if bias else None,
            weight=sides[1] if weight else None,
            pre_norm=pre_norm,
            pre_weight=sides[2] if weight and pre_norm else None,
        )
        results = ranks.run(lambda rank, comm: allreduce(inputs[rank], comm, norm, strategy=strategy))
        assert_all_same(results)
        exact = reference.allreduce([reference.allreduce(inputs).double()], norm)
        assert_normed(results[0], exact, norm)


@pytest.mark.parametrize("world", [2, 4, 8])
@pytest.mark.parametrize("dtype", HALVES)
def test_sweep_of_experts_sum_norm_and_nvfp4(world, dtype):
    ranks, device = Ranks(world, 2048, 7168), support.roomy_device()
    for tokens, active in itertools.product(TOKENS, [8, 12, 16]):
        count = torch.tensor([active], dtype=torch.int32, device=device)
        sources = [
            ExpertOutputs(
                randn(16, tokens, 7168, dtype=dtype),
                randn(32, tokens, dtype=torch.float32),
                torch.randperm(32, device=device)[:16].int(),
                count,
                randn(tokens, 7168, dtype=dtype),
            )
            for _ in range(world)
        ]
        residual, weight = randn(tokens, 7168, dtype=dtype), randn(7168, dtype=dtype)
        scale = torch.tensor([5.0], device=device)
        norm = Norm(residual=residual, weight=weight, eps=1e-3, quant="nvfp4_swizzled", quant_scale=scale)
        results = ranks.run(lambda rank, comm: allreduce(sources[rank], comm, norm))
        assert_all_same(results)
        exact = reference.allreduce(
            [sum(reference.allreduce([s._replace(rows=s.rows.double())]) for s in sources)], norm
        )
        assert_accurate(results[0].out, exact.out)
        assert_accurate(results[0].residual, exact.residual)
        check_quantized(results[0], norm)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(
    ("dtype", "values", "expected"),
    [
        (torch.float16, [40000, 40000, -40000, -40000], 0),
        (torch.bfloat16, [2**26, 1, -(2**26), 1], 1),
        (torch.float16, [-0.0] * 4, 0),
        (torch.float16, [-(2**-24), -0.0, 0, -(2**-24)], -(2**-23)),
        (torch.bfloat16, [-(2**-133), -0.0, -0.0, -0.0], -(2**-133)),
    ],
    ids=["past fp16", "rank order", "sentinels", "fp16 subnormals", "bf16 subnormals"],
)
def test_awkward_values(dtype, values, expected, strategy):
    inputs = [constant(value, dtype) for value in values]
    for total in Ranks(4, 3, 64).run(lambda rank, comm: allreduce(inputs[rank], comm, strategy=strategy)):
        assert_same(as_bytes(total), as_bytes(constant(expected, dtype)))


def test_products_that_round_to_the_sentinel():
    source = ExpertOutputs(constant(-(2**-20), torch.float16)[None], constant(2**-20, torch.float32, 1, 3))
    for total in Ranks(2, 3, 64).run(lambda rank, comm: allreduce(source, comm)):
        assert_near(total, 0, rtol=0)


def test_shared_terms_are_added_for_each_rank_and_the_rest_once():
    ones = constant(1, torch.float32, 1, 3)
    sources = [ExpertOutputs(constant(part)[None], ones, shared=constant(4 * part)) for part in (1, 2)]
    norm = Norm(bias=constant(16)[0], residual=constant(32))
    for result in Ranks(2, 3, 64).run(lambda rank, comm: allreduce(sources[rank], comm, norm)):
        assert_near(result.residual, 63, rtol=0)


def test_a_tensor_parallel_layer():
    whole, router, ranks = make_experts(8, 256, 192), Router(2), Ranks(4, 300, 256)
    device = support.roomy_device()
    whole = type(whole)(whole.w13.to(device), whole.w2.to(device))
    shards = [shard_experts(whole, rank, 4) for rank in range(4)]
    for tokens in [1, 300]:
        (x, residual), logits = randn(2, tokens, 256), randn(tokens, 8, dtype=torch.float32)
        norm = Norm(residual=residual)
        parts = [fused_moe(x, logits, shard, router, tactic=SMALL) for shard in shards]
        results = ranks.run(
            lambda rank, comm: fused_moe(x, logits, shards[rank], router, comm=comm, norm=norm, tactic=SMALL)
        )
        assert_all_same([*results, allreduce(reference.allreduce(parts), None, norm)])
        exact = reference.allreduce([reference.fused_moe(x.double(), logits.double(), whole, router)], norm)
        assert_accurate(results[0].out, exact.out)


def replay_exactly(sizes, strategies, replays, world=4, hidden=1024):
    """Each rank replays a graph of these calls, on new integers every time, with delays of its own."""
    ranks, rng = Ranks(world, 64, hidden), random.Random(0)
    terms = [randn(world, tokens, hidden).mul(4).round().clamp(-8, 8) for tokens in sizes]
    sums = [term.sum(0) for term in terms]
    steps, wrong = constant(0, tokens=world, hidden=1), constant(0, torch.int64, world, 1)

    def calls(rank, comm):
        for term, total, strategy in zip(terms, sums, strategies, strict=True):
            if not support.DRY and rng.random() < 0.3:
                torch.cuda._sleep(rng.randrange(30_000))
            actual = allreduce(term[rank] + steps[rank], comm, strategy=strategy)
            wrong[rank] += (actual != total + world * steps[rank]).sum()
        steps[rank] = (steps[rank] + 1) % 13

    calls(0, None)  # loads torch's kernels while no rank is waiting
    steps.zero_(), wrong.zero_()
    for name in STRATEGIES:
        ranks.run(lambda rank, comm: allreduce(terms[0][rank], comm, strategy=name))
    stop_if_dry()
    graphs = [torch.cuda.CUDAGraph() for _ in range(world)]
    for rank, graph in enumerate(graphs):
        with torch.cuda.graph(graph, stream=ranks.streams[rank]):
            calls(rank, ranks.comms[rank])
        # The first replay would do this, and might wait for a rank that is waiting.
        checked(cu.cuGraphUpload(graph.raw_cuda_graph_exec(), ranks.streams[rank].cuda_stream))

    def replay(rank, comm):
        torch.cuda._sleep(rng.randrange(200_000))
        graphs[rank].replay()

    for _ in range(replays):
        ranks.run(replay, rng.sample(range(world), world))
        for comm in ranks.comms:
            comm.check()
    assert wrong.flatten().tolist() == [0] * world
    assert steps.flatten().tolist() == [replays % 13] * world


@pytest.mark.parametrize("length", [1, 2, 4, 8])
def test_graphs_of_any_length_rotate_the_buffers(length):
    replay_exactly([64, 1, 1, 1, 64, 3, 0, 64][:length], (2 * STRATEGIES)[:length], replays=20)


def test_100_000_mixed_calls_give_exact_sums():
    rng = random.Random(1)
    replay_exactly(rng.choices([1, 2, 3, 17, 64], k=50), rng.choices(STRATEGIES, k=50), replays=2000)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_missing_rank_gives_nan_and_errors_everywhere(strategy):
    ranks, x = Ranks(3, 3, 64, timeout=0.5), constant(1)

    def twice(rank, comm):
        return allreduce(x, comm, strategy=strategy), allreduce(x, comm, Norm(), strategy=strategy).out

    for norm in [None, Norm()]:
        ranks.run(lambda rank, comm: allreduce(x, comm, norm, strategy=strategy))
    stop_if_dry()
    for results in ranks.run(twice, ranks=[0, 2]):
        assert all(result.isnan().all() for result in results)
    ((late, later),) = ranks.run(twice, ranks=[1])
    assert (late.isnan() | (late == 3)).all()  # the others may have sent their part before they gave up
    assert later.isnan().all()
    for comm in ranks.comms:
        with pytest.raises(TimeoutError, match=f"rank {comm.rank} of 3"):
            comm.check()
        with pytest.raises(TimeoutError):
            allreduce(x, comm)
