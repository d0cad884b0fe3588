"""Builds and loads one of vLLM's MoE layers as an engine would, for any rank of a larger deployment."""

import contextlib
from unittest import mock

import torch
from vllm.config import CompilationConfig, KernelConfig, ParallelConfig, SchedulerConfig, VllmConfig
from vllm.config import set_current_vllm_config as current_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import config as moe_config
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM

from launch import Experts
from tests.serving import checkpoints

EXPERTS, TOP_K, HIDDEN, MOST_TOKENS = 8, 2, 256, 128
PREFIX = "model.layers.0.mlp.experts"


def engine_config(parallel=None, kernel=None, **fields):
    return VllmConfig(
        parallel_config=ParallelConfig(**parallel or {}),
        kernel_config=KernelConfig(**kernel or {}),
        compilation_config=CompilationConfig(mode=0),
        scheduler_config=SchedulerConfig(
            max_num_batched_tokens=MOST_TOKENS,
            max_num_seqs=1,
            max_model_len=MOST_TOKENS,
            is_encoder_decoder=False,
        ),
        **fields,
    )


def quant_config_of(scheme):
    if scheme.quantization is None:
        return None
    method = scheme.quantization["quant_method"]
    if (method, scheme.quant) == ("modelopt", "nvfp4"):
        method = "modelopt_fp4"
    config = get_quantization_config(method).from_config(dict(scheme.quantization))
    config.packed_modules_mapping = Qwen3MoeForCausalLM.packed_modules_mapping
    return config


class Checkpoint:
    """The experts of one layer, as tensors to load and as an `Experts` for the reference."""

    def __init__(self, name, intermediate=256, gated=True):
        self.scheme, self.intermediate, self.gated = checkpoints.SCHEMES[name], intermediate, gated
        with torch.device("cpu"):
            self.matrices = checkpoints.expert_matrices(self.scheme, intermediate, EXPERTS, HIDDEN)
            if not gated:
                del self.matrices["gate_proj"]
            self.tensors = checkpoints.expert_tensors(self.matrices, self.scheme)

    def experts(self, **options):
        """Returns its values in bf16."""
        with torch.device("cpu"):
            *first, w2 = (self._values(stored) for stored in self.matrices.values())
        options = {"activation": "silu" if self.gated else "relu2"} | options
        return Experts(torch.cat(first, 1).cuda(), w2.cuda(), gated=self.gated, **options)

    def _values(self, stored):
        return checkpoints.dequantized(stored, self.scheme).bfloat16()


class Layer:
    def __init__(self, checkpoint, config=None, rank=0, world=1, **options):
        self.config = config or engine_config()
        if not checkpoint.gated:
            options |= {"activation": "relu2_no_mul", "ckpt_names": ("up_proj", "down_proj", None)}
        sizes = {"num_experts": EXPERTS, "top_k": TOP_K, "hidden_size": HIDDEN, "tp_size": world}
        with (
            current_config(self.config),
            mock.patch.object(moe_config, "get_tensor_model_parallel_rank", return_value=rank),
        ):
            self.runner = FusedMoEFactory(
                intermediate_size=checkpoint.intermediate,
                params_dtype=torch.bfloat16,
                quant_config=quant_config_of(checkpoint.scheme),
                prefix=PREFIX,
                **sizes | options,
            )
            self.experts = self.runner.routed_experts
            self.method = self.experts.quant_method
            assert list(self.runner.load_weights(checkpoint.tensors.items()))
            self.loaded_addresses = {tensor.data_ptr() for tensor in self.experts.parameters()}
            self.method.process_weights_after_loading(self.experts)

    @contextlib.contextmanager
    def running(self, is_padding=None):
        with current_config(self.config), set_forward_context(None, self.config, is_padding=is_padding):
            yield

    def __call__(self, x, logits, is_padding=None):
        """Returns this rank's part of the result, before any sum over ranks."""
        with self.running(is_padding):
            return self.runner._forward_impl(x, logits, None)
