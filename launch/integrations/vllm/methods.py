"""Turns one of vLLM's quantisation methods into one that computes with our kernels.

The method still creates and loads the parameters, so checkpoints load as they always do. A subclass is put
in front of it, which chooses our experts, and leaves the loaded tensors as they are.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig, FusedMoEQuantDesc
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
from vllm.model_executor.utils import move_parameter, replace_parameter

from cute_kernels.specs.base import round_up
from cute_kernels.specs.formats import SCALE_BLOCK
from launch.formats import format_named
from launch.formats.four_bit import FourBit
from launch.integrations.vllm import blocks
from launch.integrations.vllm.experts import CuteMoeBatchedExperts, CuteMoeExperts
from launch.integrations.vllm.routing import FusedRouting, fused_routing

_MATRICES = ("w13", "w2")


class Served(FusedMoEMethodBase):
    """For 16 and 8 bits, which vLLM leaves as they were loaded unless a back end asks otherwise."""

    quant: str | None
    _routing: FusedRouting | None = None

    def take_over(self) -> None:
        """Finishes what the constructor of vLLM's method began."""
        self.experts_cls = CuteMoeBatchedExperts if self.moe.activation_format.is_batched else CuteMoeExperts
        self.engine_config = get_current_vllm_config()
        if self.quant == "int8_channel":  # the back end under which INT8 weights are left alone
            self.int8_backend: Any = type(self.int8_backend).TRITON

    def maybe_roundup_sizes(self, hidden_size: int, intermediate_size_per_partition: int, *rest: Any) -> Any:
        hidden, intermediate = super().maybe_roundup_sizes(
            hidden_size, intermediate_size_per_partition, *rest
        )
        if self.uses_meta_device:  # it quantises as it loads, and would quantise the padding's stale bytes
            return hidden, intermediate
        return hidden, round_up(intermediate, format_named(self.quant).size_multiple)

    def create_weights(self, layer: Any, **sizes: Any) -> None:
        super().create_weights(layer=layer, **sizes)
        moe = self.moe
        unpadded = moe.hidden_dim_unpadded, moe.intermediate_size_per_partition_unpadded
        if (moe.hidden_dim, moe.intermediate_size_per_partition) != unpadded:  # no loader writes the padding
            for parameter in layer.parameters(recurse=False):
                if parameter.dim() == 3:
                    parameter.data.zero_()

    def process_weights_after_loading(self, layer: Any) -> None:
        self._build_kernel(layer)
        self._routing = fused_routing(layer, self.engine_config, self.moe_quant_config)

    def _build_kernel(self, layer: Any) -> None:
        super().process_weights_after_loading(layer)

    @property
    def is_monolithic(self) -> bool:
        """Returns whether vLLM is to hand over the logits, and not its own choices."""
        return self._routing is not None

    @property
    def fuses_gate(self) -> bool:
        """Returns whether the kernels also make the logits, so that vLLM need not."""
        return self._routing is not None and self._routing.gate is not None

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared: Any) -> Tensor:
        return self.moe_kernel.apply(
            x,
            layer.w13_weight,
            layer.w2_weight,
            topk_weights,
            topk_ids,
            activation=layer.activation,
            global_num_experts=layer.global_num_experts,
            expert_map=layer.expert_map,
            apply_router_weight_on_input=layer.apply_router_weight_on_input,
            **shared,
        )

    def apply_monolithic(
        self, layer: Any, x: Tensor, router_logits: Tensor | None, input_ids: Any = None
    ) -> Tensor:
        return self.moe_kernel.fused_experts.route_and_apply(layer, x, router_logits, self._routing)


class ServedSplitBlocks(Served):
    """For block FP8 whose intermediate size, on a rank, is not a whole number of blocks."""

    def take_over(self) -> None:
        super().take_over()
        if self.moe.has_bias and self.moe.tp_size > 1:
            raise ValueError("their shards split scale blocks, and they have biases")
        # vLLM allows ragged blocks only with scales that it repeats, so it is told to repeat them once.
        self.moe_block_shape, self.weight_scale_refine = [SCALE_BLOCK, SCALE_BLOCK], (1, 1)

    def maybe_roundup_sizes(self, hidden_size: int, intermediate_size_per_partition: int, *rest: Any) -> Any:
        widest = blocks.widest_share(self.moe.intermediate_size, self.moe.tp_size)
        return super().maybe_roundup_sizes(hidden_size, widest, *rest)

    def create_weights(self, layer: Any, **sizes: Any) -> None:
        super().create_weights(layer, **sizes)
        if self.moe.tp_size > 1:
            layer._load_model_weight_or_group_weight_scale = functools.partial(blocks.load_share, self.moe)


class ServedFourBit(Served):
    """For 4 bits, which each of vLLM's own back ends repacks."""

    supports_eplb = True

    def maybe_roundup_sizes(self, hidden_size: int, intermediate_size_per_partition: int, *rest: Any) -> Any:
        intermediate = round_up(intermediate_size_per_partition, format_named(self.quant).size_multiple)
        return FusedMoEMethodBase.maybe_roundup_sizes(self, hidden_size, intermediate, *rest)

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        def described(matrix: str) -> Any:
            return FusedMoEQuantDesc(
                self.quant,
                scale=getattr(layer, f"{matrix}_weight_scale"),
                alpha_or_gscale=getattr(layer, f"{matrix}_weight_scale_2", None),
                zp=getattr(layer, f"{matrix}_weight_zero_point", None),
                bias=getattr(layer, f"{matrix}_bias", None),
            )

        return FusedMoEQuantConfig(FusedMoEQuantDesc(), FusedMoEQuantDesc(), *map(described, _MATRICES))

    def _build_kernel(self, layer: Any) -> None:
        for matrix in _MATRICES:  # compressed-tensors has names of its own, and divides by its global scales
            if hasattr(layer, f"{matrix}_weight_packed"):
                move_parameter(layer, f"{matrix}_weight_packed", f"{matrix}_weight")
            if (divisors := getattr(layer, f"{matrix}_weight_global_scale", None)) is not None:
                replace_parameter(layer, f"{matrix}_weight_scale_2", torch.reciprocal(divisors))
        self.moe_quant_config = self.get_fused_moe_quant_config(layer)
        self.moe_kernel = make_moe_kernel(
            self.moe_quant_config, self.moe, self.experts_cls, layer._expert_routing_tables()
        )


@functools.cache
def _combined(ours: type, stock: type) -> type:
    return type(stock.__name__, (ours, stock), {})  # vLLM's loaders tell formats apart by this name


def adopt(method: Any, quant: str | None) -> Served:
    """Returns a `Served` method with the state of one of vLLM's, which has no back end yet."""
    ours = ServedFourBit if isinstance(format_named(quant), FourBit) else Served
    splits_blocks = quant == "fp8_block" and method.moe.intermediate_size_per_partition % SCALE_BLOCK
    if splits_blocks and hasattr(method, "weight_scale_refine"):
        ours = ServedSplitBlocks
    served: Served = object.__new__(_combined(ours, method.__class__))
    served.__dict__.update(vars(method), quant=quant)
    served.take_over()
    return served
