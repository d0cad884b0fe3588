"""Lets the kernels compute a router's linear layer, which vLLM calls the gate, in place of its own GEMM."""

import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from launch.integrations.vllm.methods import Served

_GPT_OSS_BLOCK = "vllm.model_executor.models.gpt_oss", "MLPBlock"


class _WithoutGate:
    """A view of a runner that has no gate. The runner itself keeps it, since some models call it there."""

    gate = None

    def __init__(self, runner: Any) -> None:
        self._runner = runner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runner, name)


def run_runner(
    stock: Callable[..., Any],
    runner: Any,
    hidden_states: Tensor,
    router_logits: Tensor | None,
    *arguments: Any,
    **keywords: Any,
) -> Any:
    """Stands in for `MoERunner._forward_impl`, which is `stock`. A fused gate's experts get no logits."""
    method = runner.routed_experts.quant_method
    if isinstance(method, Served) and method.fuses_gate:
        runner, router_logits = _WithoutGate(runner), None
    return stock(runner, hidden_states, router_logits, *arguments, **keywords)


def _leave_gate_to_runner(block: Any, x: Tensor) -> Tensor:
    out: Tensor = block.experts(hidden_states=x, router_logits=x)  # a runner with a gate ignores these logits
    return out


def hand_over_gates(model: torch.nn.Module) -> None:
    """Gives each of gpt-oss's gates to its runner, as most models do themselves, if the experts are ours."""
    for block in list[Any](model.modules()):
        if (type(block).__module__, type(block).__name__) != _GPT_OSS_BLOCK:
            continue
        runner, method = block.experts, block.experts.routed_experts.quant_method
        is_input_unchanged = (
            not block.is_sequence_parallel and runner.moe_config.hidden_dim == block.hidden_size
        )
        if isinstance(method, Served) and is_input_unchanged and not method.engine_config.lora_config:
            block.router.return_bias = True  # a runner expects a pair from it
            vars(runner)["gate"] = block.router  # not as a submodule, which would name its weights twice
            block.forward = types.MethodType(_leave_gate_to_runner, block)
