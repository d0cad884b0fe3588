"""Each test runs on the GPU, and also on the host, where the reference stands in for the launches."""

import pytest
import torch

from launch.ops import flow
from launch.problem.gpu import H100
from launch.runtime import driver
from tests.gpu.support import has_gpu
from tests.integration.stand_in import StandIn


@pytest.fixture(params=["cpu", "cuda"])
def device(request, monkeypatch, wanted_kernels):
    torch.manual_seed(0)
    torch.compiler.reset()
    monkeypatch.setenv("USE_HUB_KERNELS", "0")  # or transformers 5.27 downloads kernels for other layers
    if request.param == "cpu":
        listed = wanted_kernels if request.config.getoption("--precompile") else []
        monkeypatch.setattr(flow, "execute", StandIn(listed))
        monkeypatch.setattr(driver, "current_gpu", lambda: H100)
    elif not has_gpu():
        pytest.skip("needs a Hopper or Blackwell GPU")
    return request.param
