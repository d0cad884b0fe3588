"""Tensors that have a shape but no memory. A launch on one would end the process."""

import pytest
import torch
from torch import distributed
from torch.distributed import _functional_collectives as collectives
from torch.distributed.tensor import DeviceMesh, DTensor, Replicate

from launch import Experts, Norm, allreduce, fused_moe
from tests.integration.support import assert_same_bits, experts_on, inputs_on, router_on


@pytest.fixture
def group():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield distributed.group.WORLD
    distributed.destroy_process_group()


def test_the_result_of_a_functional_collective_is_awaited_and_used(device, group):
    (x, logits), layer = inputs_on(device, 9), (experts_on(device), router_on(device))
    for rows in [slice(None), slice(2, None)]:
        pending = [collectives.all_reduce(tensor, "sum", group)[rows] for tensor in (x, logits)]
        assert all(isinstance(tensor, collectives.AsyncCollectiveTensor) for tensor in pending)
        assert_same_bits(fused_moe(*pending, *layer), fused_moe(x[rows], logits[rows], *layer))
    actual = allreduce(x, None, Norm(residual=collectives.all_reduce(x, "sum", group)))
    assert_same_bits(actual, allreduce(x, None, Norm(residual=x)))


def test_a_dtensor_is_refused_by_name(device, group):
    x, logits = inputs_on(device, 9)
    spread = DTensor.from_local(x, DeviceMesh.from_group(group, device), [Replicate()], run_check=False)
    with pytest.raises(TypeError, match=r"x is a DTensor; pass this rank's part, x\.to_local\(\)"):
        fused_moe(spread, logits, experts_on(device), router_on(device))


@pytest.mark.parametrize("offset", [0, 4096])
def test_freed_weights_are_refused_until_they_are_back(device, offset):
    whole, inputs, router = experts_on(device), inputs_on(device, 9), router_on(device)
    flat = torch.cat([whole.w2.new_zeros(offset), whole.w2.flatten()])
    w2 = flat[offset:].view_as(whole.w2)
    flat.untyped_storage().resize_(0)
    experts = Experts(whole.w13, w2)
    with pytest.raises(ValueError, match=r"w2 has shape \[8, 256, 128\], but its storage has been freed"):
        fused_moe(*inputs, experts, router)
    flat.untyped_storage().resize_(flat.nbytes)
    w2.copy_(whole.w2)
    assert_same_bits(fused_moe(*inputs, experts, router), fused_moe(*inputs, whole, router))


def test_a_sparse_tensor_is_refused_by_name(device):
    x, logits = inputs_on(device, 9)
    with pytest.raises(TypeError, match="logits is not a dense tensor"):
        fused_moe(x, logits.to_sparse(), experts_on(device), router_on(device))
