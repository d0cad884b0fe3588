"""The grid of a sum over ranks."""

import math

import pytest

from cute_kernels.specs.comm import MAX_WORLD
from launch import Norm
from launch.arguments.operands import operands_of
from launch.ops import dispatch
from launch.problem.allreduce import AllreduceOptions, check_allreduce
from launch.problem.finalize import Ranks
from launch.problem.gpu import H100
from tests.host.support import empty

GPC_SMS = [8, 16, 16, 16, 16, 16, 18, 18]  # these give the driver's occupancy of clusters on an H200


def exchange_launch(gpu, tokens, hidden, world=MAX_WORLD, **facts):
    """The launch of a two-shot sum and a norm, for a rank that by default has its own GPU."""
    ranks = Ranks(world=world, max_tokens=tokens, hidden=hidden, buffer_bytes=2**32, **facts)
    options = AllreduceOptions(Norm()._options, None, "two_shot")
    problem = check_allreduce(operands_of({"x": empty(tokens, hidden)}), options, ranks)
    (launch,) = dispatch.plan(gpu, problem, dispatch.select(gpu, problem)).launches
    return launch


@pytest.mark.parametrize("world", range(2, MAX_WORLD + 1))
def test_clusters_fit_the_gpcs_and_share_the_relaying(world):
    for hidden in [8, *range(1024, 32769, 1024)]:
        launch = exchange_launch(H100, 4096, hidden, world)
        clusters = launch.blocks // launch.cluster
        room = sum(sms * launch.spec.blocks_per_sm // launch.cluster for sms in GPC_SMS)
        assert room // 2 < clusters <= room
        assert math.gcd(clusters, world) == 1


def test_few_tokens_have_a_cluster_each():
    launch = exchange_launch(H100, 48, 7168)
    assert launch.blocks == 48 * launch.cluster


def test_ranks_that_share_a_gpu_leave_some_sms_free():
    assert 8 * exchange_launch(H100, 4096, 4096, ranks_on_gpu=8).blocks < H100.sms


def test_ranks_with_different_gpus_launch_the_same_grid():
    small = H100._replace(sms=78)
    grids = {exchange_launch(gpu, 4096, 7168, fewest_sms=small.sms).blocks for gpu in [H100, small]}
    assert grids == {exchange_launch(small, 4096, 7168).blocks}
