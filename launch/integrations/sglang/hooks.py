"""The three moments at which SGLang calls the plug-in: choosing a runner, loading weights, and warming up."""

import logging
from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_parallel, get_schedule, get_spec

from launch.integrations.serving.report import summary
from launch.integrations.sglang.layer import ServedLayer, adopt
from launch.integrations.sglang.routing import routing_of
from launch.integrations.sglang.runners import choose_runner
from launch.integrations.sglang.weights import CHECKPOINT_READERS, READERS

logger = logging.getLogger(__name__)
logger.setLevel(logging.INFO)  # whoever set the switch sees the start-up line, whatever the engine's level


def keep_checkpoint_layout(repack: Callable[..., None], method: Any, layer: Any) -> None:
    """Lets the engine repack 4-bit weights that it has loaded, but only if it is to run them itself."""
    if not isinstance(adopt(layer, CHECKPOINT_READERS), ServedLayer):
        repack(method, layer)


def take_over(model: Any, max_tokens: int) -> str:
    """Serves each MoE layer that it can, with its kernels loaded, and returns the start-up line."""
    outcomes: dict[str, str | None] = {}
    fused = 0
    for name, layer in model.named_modules():
        if not isinstance(layer, FusedMoE):
            continue
        served = adopt(layer, READERS)
        if isinstance(served, str):
            outcomes[name] = served
            continue
        outcomes[name] = None
        if routing := routing_of(model.get_submodule(name.rpartition(".")[0]), layer):
            served.fuse(routing)
            fused += 1
        served.warm_up(max_tokens)
    return f"{summary(outcomes)} Routing is fused in {fused}."


def _max_tokens(runner: Any) -> int:
    """Returns a bound on the tokens in one call: a whole prefill, mixed with every request's decoding."""
    schedule = get_schedule()
    prefill = schedule.chunked_prefill_size or 0
    if prefill <= 0 or schedule.enable_dynamic_chunking:
        prefill = max(prefill, schedule.max_prefill_tokens, runner.model_config.context_len)
    decode = runner.max_running_requests * (get_spec().speculative_num_draft_tokens or 1)
    return int((prefill + decode) * get_parallel().attn_dp_size)


def _before_capture(runner: Any, *_arguments: Any, **_keywords: Any) -> None:
    """Runs when the model is complete and has not been called yet, even if graphs are disabled."""
    logger.info(take_over(runner.model, _max_tokens(runner)))


def register() -> None:
    register_resolution_hook("handle_model_specific_adjustments")(choose_runner)
    for method in CHECKPOINT_READERS:
        target = f"{method.__module__}.{method.__name__}.process_weights_after_loading"
        HookRegistry.register(target, keep_checkpoint_layout, HookType.AROUND)
    target = "sglang.srt.model_executor.model_runner.ModelRunner.init_cuda_graphs"
    HookRegistry.register(target, _before_capture, HookType.BEFORE)
