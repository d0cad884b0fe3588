"""Runs the experts of one `FusedMoE`, between its dispatcher's two steps."""

from collections.abc import Mapping
from typing import Any

import torch
from sglang.srt.distributed.device_communicators.pynccl_allocator import use_symmetric_memory
from sglang.srt.layers.dp_attention import is_allocation_symmetric
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput
from sglang.srt.layers.moe.topk import BypassedTopKOutput, TopKOutputFormat
from sglang.srt.layers.moe.utils import get_moe_a2a_backend
from sglang.srt.runtime_context import get_exec, get_lora, get_parallel
from torch import Tensor

from launch.api.layer import run_layer
from launch.arguments.names import Tensors
from launch.integrations.serving import warming
from launch.integrations.sglang.activations import activation_of
from launch.integrations.sglang.routing import Routing, output_scale
from launch.integrations.sglang.weights import Reader
from launch.ops.flow import rehearse
from launch.problem.layer import Constraints
from launch.problem.routing import RouterOptions
from launch.runtime import driver


class ServedLayer:
    """Stands in for a layer's `run_moe_core`. It holds no tensor, so the engine may move or restore any."""

    def __init__(self, layer: Any, reader: Reader) -> None:
        """Raises if the kernels cannot compute the layer. It changes nothing, and compiles nothing."""
        self.layer = layer
        self.reader = reader
        self.options = reader.with_format(layer, activation_of(layer.moe_runner_config))
        self.scale = output_scale(layer)
        self.constraints = Constraints(
            batch_invariant=get_exec().deterministic.enable_deterministic_inference
        )
        self.routing: Routing | None = None
        if self.options.weight_on_input and (layer.with_bias or self.scale != 1.0):
            raise ValueError("it weights the experts' input, and also has biases or a routed_scaling_factor")
        rehearse(driver.current_gpu(), self._sample_call_with_ids)

    def fuse(self, routing: Routing) -> None:
        """Makes the block's router hand over its logits, in place of choosing the experts."""
        self.routing = routing
        routing.config.output_format = TopKOutputFormat.BYPASSED

    def run(self, dispatch_output: Any) -> Any:
        """Returns the weighted sum of each token's experts, as the dispatcher's `combine` takes it."""
        x, choice = dispatch_output.hidden_states, dispatch_output.topk_output
        if x.shape[0] == 0:  # a rank of data-parallel attention is idle
            return StandardCombineInput(x)
        # The output goes where the engine's all-reduce expects it, and x stays whole for a shared expert.
        with use_symmetric_memory(get_parallel().tp_group, disabled=not is_allocation_symmetric()):
            out = torch.empty_like(x)
        if not isinstance(choice, BypassedTopKOutput):
            self._with_ids(x, choice, out)
        elif self.routing is None:
            self._with_ids(x, choice.to_standard(), out)
        else:
            self._with_logits(x, choice.router_logits, choice.num_token_non_padded, self.routing, out)
        return StandardCombineInput(out)

    def warm_up(self, max_tokens: int) -> None:
        """Compiles and loads the kernels for calls with up to `max_tokens` tokens."""
        if self.routing is None or get_exec().graph.enable_torch_compile:  # which routes one token itself
            warming.warm_up(self._sample_call_with_ids, max_tokens)
        if self.routing is not None:
            warming.warm_up(self._sample_calls_with_logits, max_tokens)

    def _launch(self, x: Tensor, tensors: Tensors, router: RouterOptions | None = None) -> None:
        tensors |= self.reader.tensors(self.layer, self.options)
        run_layer(x, tensors, self.options, router, self.constraints)

    def _with_ids(self, x: Tensor, choice: Any, out: Tensor) -> None:
        """Takes local ids, in which the dispatcher has marked padding and other ranks' experts with -1."""
        weights = choice.topk_weights if self.scale == 1.0 else choice.topk_weights * self.scale
        self._launch(x, {"topk_ids": choice.topk_ids, "topk_weights": weights, "out": out})

    def _with_logits(
        self, x: Tensor, logits: Tensor, num_tokens: Tensor | None, routing: Routing, out: Tensor | None
    ) -> None:
        bias = routing.config.correction_bias
        tensors = {"logits": logits, "bias": bias, "num_tokens": num_tokens, "out": out}
        self._launch(x, tensors, routing.router._options)

    def _sample(self, columns: int, dtype: torch.dtype) -> Tensor:
        """Returns one token's row, uninitialised, for a call that launches nothing."""
        return torch.empty(1, columns, dtype=dtype, device=next(self.layer.parameters()).device)

    def _sample_call_with_ids(self) -> None:
        x = self._sample(self.layer.hidden_size, self.layer.params_dtype)
        ids, weights = (self._sample(self.layer.top_k, dtype) for dtype in (torch.int32, torch.float32))
        self._launch(x, {"topk_ids": ids, "topk_weights": weights})

    def _sample_calls_with_logits(self) -> None:
        assert self.routing is not None
        x = self._sample(self.layer.hidden_size, self.layer.params_dtype)
        for dtype in self.routing.logit_dtypes:
            self._with_logits(x, self._sample(self.layer.num_experts, dtype), None, self.routing, None)


def _reader_for(layer: Any, readers: Mapping[type, Reader]) -> Reader:
    """Returns the reader of the layer's weights, or raises if the engine does more with it than we do."""
    method, all_to_all = type(layer.quant_method), get_moe_a2a_backend()
    if get_lora().enable_lora or get_lora().lora_paths:
        raise ValueError("LoRA is enabled")
    if not all_to_all.is_none():
        raise ValueError(f"its tokens are exchanged by {all_to_all.value}")
    if get_parallel().dwdp_size > 1:
        raise ValueError("its weights are fetched from other ranks")
    if type(layer) is not FusedMoE:
        raise ValueError(f"{type(layer).__name__} has its own way to run experts")
    if layer.moe_runner_config.no_combine:
        raise ValueError("the model sums the experts' outputs itself")
    if method not in readers:
        raise ValueError(f"the weights of {method.__name__} cannot be read in place")
    runner = getattr(layer.runner_backend, "value", "a kernel of their own")
    if runner != readers[method].runner:
        raise ValueError(f"its weights are laid out for {runner}, and not for {readers[method].runner}")
    return readers[method]


def adopt(layer: Any, readers: Mapping[type, Reader]) -> ServedLayer | str:
    """Takes a layer over if it can, and otherwise returns why not. The first answer for a layer stands."""
    if not hasattr(layer, "cute_moe"):
        try:
            layer.cute_moe = ServedLayer(layer, _reader_for(layer, readers))
        except (TypeError, ValueError, RuntimeError) as reason:
            layer.cute_moe = str(reason)
        else:
            layer.run_moe_core = layer.cute_moe.run
    outcome: ServedLayer | str = layer.cute_moe
    return outcome
