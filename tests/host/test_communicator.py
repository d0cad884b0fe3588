"""Builds rank 0's Communicator with no GPU. The other ranks, symmetric memory and NVML are mocks."""

import os
from dataclasses import replace
from types import SimpleNamespace

import pynvml
import pytest
import torch
from torch import distributed
from torch.distributed import _symmetric_memory

from launch import Communicator
from launch.arguments.operands import operands_of
from launch.comm import links, peers
from launch.ops import dispatch
from launch.problem.allreduce import AllreduceOptions, check_allreduce
from launch.problem.finalize import Finalize
from launch.problem.gpu import H100
from launch.runtime import driver
from launch.tuning.strategies import strategy_for
from tests.host.support import empty


@pytest.fixture
def build(monkeypatch, profiles):
    """Returns a function that builds it. Each rank's GPU is a letter, and `islands` are joined by NVLink."""

    def build(gpus, islands=(), backend="cuda:nccl", rendezvous_elsewhere=None):
        def rendezvous(buffer, group):
            assert rendezvous_elsewhere in (None, peers._rendezvous_made - 1), "this would hang"
            if os.environ.get(peers._ALLOW_OVERLAP) != "1":
                raise RuntimeError("detected allocations from overlapping devices")
            return SimpleNamespace(buffer_ptrs=[0] * len(gpus))

        def gather(group, value):
            if isinstance(value, tuple) and value[1] == gpus[0]:
                return [(value[0], gpu) for gpu in gpus]
            is_count = isinstance(value, int) and rendezvous_elsewhere is not None
            return [value] * (len(gpus) - 1) + [rendezvous_elsewhere if is_count else value]

        def status(first, second, capability):
            assert capability == pynvml.NVML_P2P_CAPS_INDEX_NVLINK
            joined = any({first, second} <= {f"GPU-{gpu}" for gpu in island} for island in islands)
            return pynvml.NVML_P2P_STATUS_OK if joined else pynvml.NVML_P2P_STATUS_NOT_SUPPORTED

        across_group, cpu = peers.across_group, torch.device("cpu")
        mocks = {
            distributed: {
                "is_initialized": lambda: True,
                "get_rank": lambda group: 0,
                "get_world_size": lambda group: len(gpus),
                "get_backend_config": lambda group: backend,
                "all_reduce": lambda total, group: None,
            },
            torch.cuda: {"current_device": lambda: 0, "synchronize": lambda device: None},
            _symmetric_memory: {"empty": torch.empty, "rendezvous": rendezvous},
            driver: {"describe_gpu": lambda index: H100},
            peers: {
                "gather": gather,
                "uuid_of": lambda index: gpus[0],
                "across_group": lambda group, size, device: across_group(group, size, cpu),
            },
            pynvml: {
                "nvmlInit": lambda: None,
                "nvmlShutdown": lambda: None,
                "nvmlDeviceGetHandleByUUID": str,
                "nvmlDeviceGetP2PStatus": status,
            },
        }
        for module, names in mocks.items():
            for name, mock in names.items():
                monkeypatch.setattr(module, name, mock)
        return Communicator("a group", max_tokens=8, hidden=64)

    monkeypatch.setattr(peers, "_rendezvous_made", 0)
    return build


@pytest.mark.parametrize(("gpus", "ranks_on_gpu"), [("abcd", 1), ("aabc", 2)])
def test_ranks_that_each_see_one_gpu_are_told_apart_by_uuid(build, gpus, ranks_on_gpu):
    assert build(gpus)._ranks.ranks_on_gpu == ranks_on_gpu
    assert peers._ALLOW_OVERLAP not in os.environ


@pytest.mark.parametrize(
    ("gpus", "options", "strategy"),
    [
        ("abcd", {"islands": ["abcd"]}, "one_shot"),
        ("ab", {}, "one_shot"),
        ("aabb", {}, "one_shot"),
        ("abc", {}, "group"),
        ("abcd", {"islands": ["ab", "cd"]}, "group"),
        ("abc", {"backend": "cuda:gloo"}, "one_shot"),
    ],
)
def test_more_than_two_gpus_on_pcie_use_nccl(build, gpus, options, strategy):
    assert build(gpus, **options).strategy(1) == strategy


def test_on_pcie_the_fused_sum_still_runs_if_it_is_named_measured_or_needed(build):
    ranks = build("abcd")._ranks
    assert strategy_for(Finalize(None, ranks, "two_shot"), 1, 64) == "two_shot"
    assert strategy_for(Finalize(None, replace(ranks, measured={1: "two_shot"})), 1, 64) == "two_shot"
    assert strategy_for(Finalize(None, ranks), 1, 64, batch_invariant=True) == "one_shot"


def test_a_call_on_pcie_says_why_it_uses_the_group(build):
    comm, x = build("abcd"), empty(1, 64)
    problem = check_allreduce(operands_of({"x": x}), AllreduceOptions(None, None, None), comm._ranks)
    group_sum = dispatch.plan(H100, problem, dispatch.select(H100, problem)).group_sum
    with pytest.warns(UserWarning, match="some of the 4 GPUs are joined only by PCIe"):
        comm._sum_by_group(x, group_sum.excuse)


def test_links_that_nvml_cannot_describe_count_as_slow(monkeypatch):
    def no_library():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", no_library)
    assert "NVML cannot tell" in links.why_slow("a", set("abc"))


def test_a_rendezvous_that_would_hang_is_not_started(build):
    assert build("ab").strategy(1) == "one_shot"
    with pytest.warns(UserWarning, match=r"different numbers of Communicators, \[1, 1, 0\]"):
        assert build("aab", rendezvous_elsewhere=0).strategy(1) == "group"
    assert build("aab", rendezvous_elsewhere=1).strategy(1) == "one_shot"
