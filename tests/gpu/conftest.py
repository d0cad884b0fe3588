"""GPU tests skip where there is no GPU for them. With --precompile they run dry, to list their kernels."""

import pytest
import torch

from launch.ops.flow import dry_run
from tests.gpu import support


@pytest.fixture(autouse=True)
def gpu(request, monkeypatch, wanted_kernels):
    torch.manual_seed(0)
    if request.config.getoption("--precompile"):
        monkeypatch.setattr(support, "DRY", True)
        with dry_run() as specs:
            yield
        wanted_kernels += specs
    elif support.has_gpu():
        with torch.device("cuda"):
            yield
        torch.cuda.empty_cache()  # other test processes may share the GPU
    else:
        pytest.skip("needs a Hopper or Blackwell GPU")
