"""Import this, and transformers' models accept `experts_implementation="cute_moe"`."""

from typing import Any

import torch

try:
    from transformers import PreTrainedModel
    from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
    from transformers.quantizers import HfQuantizer
except ImportError as error:
    raise ImportError(f"{__name__} needs transformers 5.17 or later, the `transformers` extra") from error

from launch.arguments.checks import expect_integer
from launch.arguments.operands import operands_of
from launch.integrations.transformers import experts, quantizers, switch
from launch.ops import coverage, flow

__all__ = ["warm_up"]
_PROBE_TOKENS = 8


def warm_up(model: Any, max_tokens: int, **inputs: Any) -> None:
    """Compiles and loads every kernel that the model's experts need for 1 to `max_tokens` tokens a call.

    The model is called once to see what its routers hand over, and its experts launch nothing.

    Args:
        inputs: The arguments of that call. By default they are a few `input_ids`.
    """
    expect_integer("max_tokens", max_tokens, 1)
    weights = [module.down_proj for module in model.modules() if experts.is_ours(module)]
    if not weights:
        raise ValueError(
            f'{type(model).__name__} has no experts with experts_implementation="{experts.NAME}"'
        )
    inputs = inputs or {"input_ids": torch.ones(1, _PROBE_TOKENS, dtype=torch.long, device=model.device)}
    for device, weight in {weight.device: weight for weight in weights}.items():
        gpu = flow.gpu_of(operands_of({"down_proj": weight}))
        with torch.no_grad():
            problems = set(flow.rehearse(gpu, lambda: model(**inputs)).problems)
        specs = [spec for problem in problems for spec in coverage.kernels(gpu, problem, max_tokens)]
        flow.load(specs, device)


ALL_EXPERTS_FUNCTIONS.register(experts.NAME, experts.forward)
ALL_FP8_EXPERTS_FUNCTIONS.register(experts.NAME, experts.forward)
switch.watch(PreTrainedModel, HfQuantizer)
quantizers.install()
