"""Our kernels as the experts of vLLM's modular kernel, for each of its two formats of activations."""

import copy
import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.forward_context import get_forward_context, is_forward_context_available
from vllm.model_executor.layers.fused_moe.modular_kernel import (
    FusedMoEActivationFormat,
    FusedMoEExpertsModular,
)
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)
from vllm.v1.worker.workspace import current_workspace_manager

from cute_kernels.specs.base import ceil_div
from launch.api.batches import run_batches
from launch.api.layer import run_layer
from launch.api.quantized import Quantized
from launch.arguments.names import Tensors
from launch.arguments.operands import operands_of
from launch.integrations.serving.warming import warm_up
from launch.integrations.vllm.arguments import activation_constants, translate
from launch.integrations.vllm.routing import FusedRouting
from launch.ops.workspace import most_batch_scratch, most_block_scratch
from launch.problem.layer import Constraints
from launch.problem.weights import ExpertOptions, Weights, check_weights
from launch.runtime.constants import int32_constant

_FLOAT_ONE = 0x3F800000  # the bits of 1.0
_WORKSPACE_ELEMENT_BYTES = 2  # vLLM counts a workspace in elements of the activations' type


def _as_input(x: Tensor, scales: Tensor | None, dtype: torch.dtype) -> Tensor | Quantized:
    """Returns the rows that a prepare step delivered, with one scale for all of them repeated for each."""
    if x.dtype == dtype:
        return x
    if scales is not None:
        scales = scales if scales.dim() == x.dim() else scales.reshape([1] * x.dim())
        scales = scales.expand(*x.shape[:-1], -1)
    return Quantized(x, scales, dtype)


def _is_true(*_: Any) -> bool:
    return True


class _Experts(FusedMoEExpertsModular):
    # These answer vLLM's own choice of a back end, but `selection` has decided already.
    _supports_current_device = _supports_no_act_and_mul = _supports_activation = staticmethod(_is_true)
    _supports_quant_scheme = _supports_parallel_config = _supports_batch_invariance = staticmethod(_is_true)

    def __init__(
        self, moe_config: Any, quant_config: Any, max_num_tokens: Any = None, num_dispatchers: Any = None
    ) -> None:
        super().__init__(moe_config, quant_config, max_num_tokens, num_dispatchers)
        self._config = copy.copy(quant_config)  # some methods leave the activation's constants out of theirs
        for name, value in activation_constants(moe_config).items():
            if getattr(quant_config, name) is None:
                setattr(self._config, name, value)
        self._constraints = Constraints(batch_invariant=bool(envs.VLLM_BATCH_INVARIANT))
        self._most_tokens = moe_config.max_num_tokens * moe_config.dp_size * moe_config.pcp_size
        self._scratch_bytes = 0
        self._warm: set[Hashable] = set()

    def _translate(
        self, w1: Tensor, w2: Tensor, expert_map: Tensor | None = None, weights_input: bool = False
    ) -> tuple[Tensors, ExpertOptions]:
        return translate(w1, w2, self.moe_config.activation, weights_input, -1, expert_map, self._config)

    def _weights(self, w1: Tensor, w2: Tensor, expert_map: Tensor | None = None) -> Weights:
        tensors, options = self._translate(w1, w2, expert_map)
        return check_weights(operands_of(tensors), options)

    def _warm_up(self, kind: Hashable, call: Callable[[], object], most_tokens: int) -> None:
        """Loads the kernels for all token counts at the first call of a kind, which is a dummy run's."""
        if kind not in self._warm:
            warm_up(call, most_tokens)
            self._warm.add(kind)

    def _workspace_shape(self) -> tuple[int]:
        return (ceil_div(self._scratch_bytes, _WORKSPACE_ELEMENT_BYTES),)


class CuteMoeExperts(_Experts):
    """Takes rows of tokens, and returns their weighted sums. An id of -1 marks padding."""

    _sized_for = 0, 0, False  # the `top_k`, `tokens` and `makes_logits` that `_scratch_bytes` serves

    @staticmethod
    def activation_format() -> Any:
        return FusedMoEActivationFormat.PaddedStandard

    @property
    def expects_unquantized_inputs(self) -> bool:
        """Returns whether the kernels quantise x. Before an all-to-all vLLM does, to send fewer bytes."""
        return not self.moe_config.moe_parallel_config.use_all2all_kernels

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def _size_workspace(
        self,
        w1: Tensor,
        w2: Tensor,
        tokens: int,
        top_k: int,
        expert_map: Tensor | None = None,
        makes_logits: bool = False,
    ) -> None:
        """Asks for the largest call's scratch from the start, since vLLM locks its workspace's size."""
        wanted = top_k, max(tokens, self._most_tokens), makes_logits
        if wanted != self._sized_for:
            self._scratch_bytes = most_block_scratch(self._weights(w1, w2, expert_map), *wanted, shared=None)
            self._sized_for = wanted

    def moe_problem_size(self, a1: Tensor, w1: Tensor, w2: Tensor, topk_ids: Tensor) -> Any:
        self._size_workspace(w1, w2, *topk_ids.shape)  # `workspace_shapes` follows, and sees no tensors
        return super().moe_problem_size(a1, w1, w2, topk_ids)

    def workspace_shapes(self, M: int, N: int, K: int, *_: Any) -> Any:
        return (0,), self._workspace_shape(), (M, K)  # the first may share its memory with the output

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        a1q_scale: Tensor | None,
        workspace2: Tensor,
        apply_router_weight_on_input: bool,
        **_: Any,
    ) -> None:
        if apply_router_weight_on_input:  # the prepare step has applied them
            one = int32_constant((_FLOAT_ONE,), output.device).view(torch.float32)
            topk_weights = one.expand(topk_ids.shape)
        x = _as_input(hidden_states, a1q_scale, output.dtype)
        tensors, options = self._translate(w1, w2, expert_map)
        tensors.update(topk_ids=topk_ids, topk_weights=topk_weights, out=output)
        tensors.update(workspace=workspace2.view(torch.uint8))
        call = functools.partial(run_layer, x, tensors, options, None, self._constraints)
        top_k = topk_ids.shape[1]  # it is 1 if the all-to-all delivers a row for each choice
        most_rows = self._most_tokens * self.moe_config.experts_per_token
        self._warm_up((topk_ids.dtype, top_k), call, ceil_div(most_rows, top_k))
        call()

    def route_and_apply(self, layer: Any, x: Tensor, logits: Tensor | None, routing: FusedRouting) -> Tensor:
        """Runs the whole layer, with no prepare or finalize step. Without logits, it makes them too."""
        w1, w2, makes_logits = layer.w13_weight, layer.w2_weight, logits is None
        self._size_workspace(w1, w2, len(x), routing.options.top_k, layer.expert_map, makes_logits)
        (workspace,) = current_workspace_manager().get_simultaneous(((self._scratch_bytes,), torch.uint8))
        tensors, options = self._translate(w1, w2, layer.expert_map, layer.apply_router_weight_on_input)
        tensors.update(routing.tensors(logits), workspace=workspace)

        def call(padding: Tensor | None) -> Tensor:
            return run_layer(x, tensors | {"padding": padding}, options, routing.options, self._constraints)

        padding = get_moe_padding_mask(len(x))
        self._warm_up(("one token", makes_logits), lambda: call(None), 1)
        self._warm_up(("any count", makes_logits, padding is None), lambda: call(padding), self._most_tokens)
        return call(padding if len(x) > 1 else None)  # one token starts sooner without, and is not padded


class CuteMoeBatchedExperts(_Experts):
    """Takes `[E, most tokens, H]` with counts on the device, and leaves the weights to the finalize step."""

    _sized_for = -1  # the capacity that `_scratch_bytes` serves

    @staticmethod
    def activation_format() -> Any:
        return FusedMoEActivationFormat.BatchedExperts

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceDelegate()

    def moe_problem_size(self, a1: Tensor, w1: Tensor, w2: Tensor, topk_ids: Tensor) -> Any:
        if (capacity := a1.shape[1]) != self._sized_for:
            self._scratch_bytes = most_batch_scratch(self._weights(w1, w2), capacity)
            self._sized_for = capacity
        return super().moe_problem_size(a1, w1, w2, topk_ids)

    def workspace_shapes(self, M: int, N: int, K: int, topk: int, experts: int, local: int, *_: Any) -> Any:
        return (0,), self._workspace_shape(), (local, M, K)

    def _all_tokens(self, own_tokens: int) -> int:
        """Returns how many tokens all ranks have together, as far as the host knows."""
        ranks = get_forward_context().dp_metadata if is_forward_context_available() else None
        return (
            own_tokens * self.num_dispatchers if ranks is None else int(ranks.num_tokens_across_dp_cpu.sum())
        )

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        a1q_scale: Tensor | None,
        workspace2: Tensor,
        expert_tokens_meta: Any,
        **_: Any,
    ) -> None:
        x = _as_input(hidden_states, a1q_scale, output.dtype)
        tensors, options = self._translate(w1, w2, expert_map)
        counts = expert_tokens_meta.expert_num_tokens[: len(w1)]
        tensors.update(counts=counts, out=output, workspace=workspace2.view(torch.uint8))
        tokens, top_k = max(1, self._all_tokens(len(topk_ids))), topk_ids.shape[1]
        call = functools.partial(run_batches, x, tensors, options, tokens, top_k, self._constraints)
        self._warm_up("batches", call, self._most_tokens)
        call()
