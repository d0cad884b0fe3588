"""Finds a `FusedMoE`'s weights, with one reader for each way in which SGLang holds them.

The tensors are looked up at every call, because an update of the weights may replace the parameters.
"""

from typing import Any, Protocol

import torch
from sglang.srt.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsFusedMoEMethod,
)
from sglang.srt.layers.quantization.fp8 import Fp8MoEMethod
from sglang.srt.layers.quantization.modelopt_quant import ModelOptFp8MoEMethod, ModelOptNvFp4FusedMoEMethod
from sglang.srt.layers.quantization.moe_wna16 import MoeWNA16Method
from sglang.srt.layers.quantization.mxfp4 import Mxfp4MoEMethod
from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod
from sglang.srt.layers.quantization.w8a8_fp8 import W8A8FP8MoEMethod
from sglang.srt.layers.quantization.w8a8_int8 import W8A8Int8MoEMethod

from launch.arguments.names import Tensors
from launch.formats.recognize import check_blocks_are_unambiguous, recognize
from launch.problem.weights import ExpertOptions


class Reader(Protocol):
    runner: str  # the tensors must have been made for this one

    def with_format(self, layer: Any, options: ExpertOptions) -> ExpertOptions:
        """Returns the options with the weights' format filled in, or raises if it is not one of ours."""

    def tensors(self, layer: Any, options: ExpertOptions) -> Tensors:
        """Returns the layer's own tensors, under the names of the fields of `Experts`."""


def _codes_and_scales(layer: Any) -> Tensors:
    return {
        "w13": layer.w13_weight,
        "w2": layer.w2_weight,
        "w13_scale": layer.w13_weight_scale,
        "w2_scale": layer.w2_weight_scale,
    }


class _Described:
    """Reads the layers whose method describes its tensors, as it would for the Triton runner."""

    runner = "triton"

    def with_format(self, layer: Any, options: ExpertOptions) -> ExpertOptions:
        if layer.scheme is not None and not hasattr(layer.scheme, "get_triton_quant_info"):
            raise ValueError(f"the weights of {type(layer.scheme).__name__} cannot be read in place")
        held = layer.quant_method.get_triton_quant_info(layer)
        if held.w13_zp is not None or held.use_int8_w8a16:
            raise ValueError("GPTQ's and AWQ's zero points, and their 8-bit codes, cannot be read in place")
        if held.fuse_swiglu_interleaved:
            options = options._replace(layout="interleaved")
        if held.use_int4_w4a16:
            return options._replace(quant="int4")
        if held.w13_scale is None:
            return options
        dtype = held.w13_weight.dtype
        if held.use_fp8_w8a8 and dtype != torch.float8_e4m3fn:
            raise ValueError(f"its FP8 method holds the experts as {dtype}")
        if held.block_shape is None:
            return options._replace(quant=recognize(dtype, "channel" if held.per_channel_quant else "tensor"))
        if options.gated and options.layout != "interleaved":
            check_blocks_are_unambiguous(held.w13_weight.shape[1])
        recognize(dtype, "block", held.w2_block_shape)
        return options._replace(quant=recognize(dtype, "block", held.block_shape))

    def tensors(self, layer: Any, options: ExpertOptions) -> Tensors:
        held = layer.quant_method.get_triton_quant_info(layer)
        tensors = {"w13": held.w13_weight, "w2": held.w2_weight, "b13": held.b13, "b2": held.b2}
        tensors.update(w13_scale=held.w13_scale, w2_scale=held.w2_scale)
        if options.format.takes_static_scales:  # the engine finds the others' scales, whatever is given
            tensors.update(x_scale=held.a13_scale, h_scale=held.a2_scale)
        return tensors


class _ModelOptFp8:
    runner = "triton"

    def with_format(self, layer: Any, options: ExpertOptions) -> ExpertOptions:
        return options._replace(quant="fp8_tensor")

    def tensors(self, layer: Any, options: ExpertOptions) -> Tensors:
        return _codes_and_scales(layer) | {"x_scale": layer.w13_input_scale, "h_scale": layer.w2_input_scale}


class _Mxfp4:
    runner = "triton"

    def with_format(self, layer: Any, options: ExpertOptions) -> ExpertOptions:
        return options._replace(quant="mxfp4")

    def tensors(self, layer: Any, options: ExpertOptions) -> Tensors:
        return _codes_and_scales(layer) | {"b13": layer.w13_weight_bias, "b2": layer.w2_weight_bias}


class _ModelOptNvfp4:
    runner = "marlin"

    def with_format(self, layer: Any, options: ExpertOptions) -> ExpertOptions:
        is_interleaved = getattr(layer, "inference_moe_w13_interleaved", False)
        return options._replace(quant="nvfp4", layout="interleaved" if is_interleaved else "gate_up")

    def tensors(self, layer: Any, options: ExpertOptions) -> Tensors:
        scales = {"w13_global_scale": layer.w13_weight_scale_2, "w2_global_scale": layer.w2_weight_scale_2}
        return _codes_and_scales(layer) | scales


# By the exact class of the layer's `quant_method`, since a subclass may hold its tensors in another way.
READERS: dict[type, Reader] = {
    UnquantizedFusedMoEMethod: _Described(),
    Fp8MoEMethod: _Described(),
    W8A8FP8MoEMethod: _Described(),
    W8A8Int8MoEMethod: _Described(),
    MoeWNA16Method: _Described(),
    CompressedTensorsFusedMoEMethod: _Described(),
    ModelOptFp8MoEMethod: _ModelOptFp8(),
}
# These read the tensors as they are loaded, so the method must not be left to process them.
CHECKPOINT_READERS: dict[type, Reader] = {
    Mxfp4MoEMethod: _Mxfp4(),
    ModelOptNvFp4FusedMoEMethod: _ModelOptNvfp4(),
}
