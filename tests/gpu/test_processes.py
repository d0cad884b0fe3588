"""Ranks as processes: on a GPU each if there are enough, and else taking turns on one.

Run as a module under torchrun, this is a rank.
"""

import json
import os
import re
import socket
import sys
import warnings

import pytest
import torch
from torch import distributed

from examples import tensor_parallel
from examples.tensor_parallel import HIDDEN, TOKENS, make_blocks
from launch import (
    Communicator,
    Experts,
    MoeLayer,
    Norm,
    Router,
    allreduce,
    fused_moe,
    reference,
    shard_experts,
)
from launch.comm import peers
from launch.ops import flow
from launch.problem.gpu import H100
from launch.profiling import kernels, models
from launch.profiling.allreduce import torchrun_group
from launch.runtime import compiler
from tests.gpu import support
from tests.gpu.support import SMALL, assert_accurate, assert_same, make_experts, stop_if_dry
from tests.gpu.test_commands import python


def parallel_layers(comm):
    """All ranks draw the same numbers."""
    whole, router = make_experts(8, 256, 192, bias=torch.bfloat16), Router(3)
    held = slice(4 * comm.rank, 4 * comm.rank + 4)
    mask = torch.arange(8) // 4 == comm.rank
    by_expert = Experts(
        whole.w13[held], whole.w2[held], b13=whole.b13[held], b2=whole.b2[held], expert_mask=mask
    )
    results = []
    for experts in [shard_experts(whole, comm.rank, 2), by_expert]:
        for tokens in [1, 64]:
            (x, residual), logits = torch.randn(2, tokens, 256).bfloat16(), torch.randn(tokens, 8)
            exact, norm = (
                reference.fused_moe(x.double(), logits.double(), whole, router),
                Norm(residual=residual),
            )
            results.append(fused_moe(x, logits, experts, router, comm=comm, tactic=SMALL))
            assert_accurate(results[-1], exact)
            results.append(fused_moe(x, logits, experts, router, comm=comm, norm=norm, tactic=SMALL).out)
            assert_accurate(results[-1], reference.allreduce([exact], norm).out)
    return results


def check_compiled(comm, device, **how):
    share = shard_experts(make_experts(8, 256, 192, bias=torch.bfloat16), comm.rank, 2)
    layer = MoeLayer(share, Router(3)).to(device)

    def block(x, logits):
        return layer(x, logits, comm=comm, norm=Norm(residual=x), tactic=SMALL).out

    compiled = torch.compile(block, fullgraph=True, **how)
    for _ in range(5):
        inputs = torch.randn(64, 256).to(device, torch.bfloat16), torch.randn(64, 8).to(device)
        assert_same(compiled(*inputs), block(*inputs))
    return lambda: compiled(*inputs)


def assert_ranks_agree(results):
    first, second = peers.gather(None, [result.cpu() for result in results])
    assert_same(first, second)


def be_a_rank():
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "cute-moe")
        comm = Communicator(max_tokens=64, hidden=256, timeout=20)
        with torch.device("cuda"):
            assert_ranks_agree(parallel_layers(comm))
    comm.check()

    small = Communicator(max_tokens=63, hidden=256, timeout=20)
    with pytest.warns(UserWarning, match="64 x 256 does not fit") as said, torch.device("cuda"):
        results = parallel_layers(small)
    assert_ranks_agree(results)
    assert sum("cute-moe" in str(warning.message) for warning in said) == 1

    with pytest.raises(ValueError, match="different"):
        Communicator(max_tokens=8 + comm.rank, hidden=256)

    impatient = Communicator(max_tokens=8, hidden=256, timeout=0.2)
    if comm.rank == 0:
        assert allreduce(torch.ones(1, 256, device="cuda").bfloat16(), impatient).isnan().all()
        with pytest.raises(TimeoutError):
            impatient.check()
    distributed.barrier()

    socket.gethostname = lambda: f"host-{comm.rank}"
    with pytest.warns(UserWarning, match="several hosts"):
        distant = Communicator(max_tokens=64, hidden=256)
    assert distant.strategy(1) == "group"
    with pytest.raises(ValueError, match="needs peer memory, but on rank 0, the group spans several hosts"):
        allreduce(torch.ones(1, 256, device="cuda").bfloat16(), distant, strategy="one_shot")
    with torch.device("cuda"):
        results = parallel_layers(distant)
    assert_ranks_agree(results)


def be_a_compiled_rank():
    torch.manual_seed(0)
    comm = Communicator(max_tokens=64, hidden=256)
    replay = check_compiled(comm, "cuda", mode="reduce-overhead")
    del flow.execute  # a replay does not come back to Python
    assert replay().isfinite().all()
    comm.check()


def be_a_rank_of_three():
    """A Communicator of two ranks leaves the third behind in torch's count of rendezvous."""
    x, pair = torch.ones(1, 256, device="cuda").bfloat16(), distributed.new_group([0, 1])
    comms = [Communicator(max_tokens=8, hidden=256, timeout=20)]
    if distributed.get_rank() < 2:
        comms.append(Communicator(pair, max_tokens=8, hidden=256, timeout=20))
    with pytest.warns(UserWarning, match=r"different numbers of Communicators, \[2, 2, 1\]"):
        comms.append(Communicator(max_tokens=8, hidden=256))
    for comm in comms[:-1]:
        assert (allreduce(x, comm, strategy="one_shot") == comm.world_size).all()
    assert (allreduce(x, comms[-1]) == 3).all()


@pytest.fixture
def torchrun():
    def run(ranks, *arguments):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            place = ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
        return python("-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *place, "-m", *arguments)

    return run


def test_parallel_layers_equal_the_whole_with_and_without_peer_memory(torchrun):
    if support.DRY:
        for comm in Communicator.local(2, max_tokens=64, hidden=256, device="cpu"):
            parallel_layers(comm)
    stop_if_dry()
    assert torchrun(2, __name__).count("is done") == 2


def test_the_compiler_captures_a_sum_over_ranks(torchrun):
    if support.DRY:
        for comm in Communicator.local(2, max_tokens=64, hidden=256, device="cpu"):
            check_compiled(comm, "cpu", backend="aot_eager")
    stop_if_dry()
    assert torchrun(2, __name__, "compiled").count("is done") == 2


def test_all_ranks_after_some_do_not_hang(torchrun):
    if support.DRY:
        for world in [2, 3]:
            comm = Communicator.local(world, max_tokens=8, hidden=256, device="cpu")[0]
            allreduce(torch.ones(1, 256).bfloat16(), comm)
    stop_if_dry()
    assert torchrun(3, __name__, "three").count("is done") == 3


def as_its_docstring_says(example):
    command, *arguments = example.__doc__.strip().splitlines()[-1].split()
    assert command == "torchrun"
    return python("-m", "torch.distributed.run", *arguments)


def test_the_tensor_parallel_example():
    if support.DRY:
        for comm in Communicator.local(2, max_tokens=TOKENS, hidden=HIDDEN, device="meta"):
            x = torch.empty(TOKENS, HIDDEN, dtype=torch.bfloat16, device="meta")
            for block in make_blocks(comm, "meta"):
                block.warm_up(x)
    stop_if_dry()
    (error,) = re.findall(r"differs from one GPU's by (\S+)", as_its_docstring_says(tensor_parallel))
    assert 0 < float(error) < support.TOLERANCE[torch.bfloat16]


def compile_for_the_commands(world):
    compiler.binaries(kernels.for_allreduce(models.resolve(), kernels.Extras(ranks=world)), H100.arch)


def test_profiled_strategies_are_used(torchrun, profiles):
    compile_for_the_commands(2)
    stop_if_dry()
    assert "Saved in" in torchrun(2, "launch.profile", "--allreduce", "--buckets=1,32")
    (path,) = profiles.glob("*.json")
    (table,) = json.loads(path.read_text())["tables"]
    assert table["allreduce"] == {"world": 2, "hidden": 2048}
    printed = torchrun(2, "launch.bench", "--allreduce", "--tokens=1,20", "--json")
    results = json.loads(printed[printed.index("{") :])["results"]
    assert [r["strategy"] for r in results] == [bucket["tactic"]["strategy"] for bucket in table["buckets"]]


def test_the_benchmark_times_nccl_and_separate_steps(torchrun):
    compile_for_the_commands(torch.cuda.device_count() or 1)
    stop_if_dry()
    printed = torchrun(torch.cuda.device_count(), "launch.bench", "--allreduce", "--tokens=1", "--json")
    (result,) = json.loads(printed[printed.index("{") :])["results"]
    assert min(result["us"], result["separate_us"]) > 0


if __name__ == "__main__":
    if not sys.argv[1:]:  # as under Ray or SLURM, the rank sees only its own GPU
        visible = os.environ.get(
            "CUDA_VISIBLE_DEVICES", ",".join(map(str, range(torch.cuda.device_count())))
        ).split(",")
        os.environ["CUDA_VISIBLE_DEVICES"] = visible[int(os.environ["LOCAL_RANK"]) % len(visible)]
    with torchrun_group():
        {"": be_a_rank, "compiled": be_a_compiled_rank, "three": be_a_rank_of_three}["".join(sys.argv[1:])]()
    os.write(1, b"a rank is done\n")
