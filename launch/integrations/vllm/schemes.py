"""Finds our format for each of vLLM's quantisation methods.

Methods are known by their exact class. A subclass may store or compute anything, so it stays vLLM's.
"""

from collections.abc import Callable
from typing import Any

import torch

from launch.formats import format_named
from launch.formats.int4 import INT4
from launch.formats.recognize import recognize

# The keywords of `quantize_experts` under which a format accepts the most sizes.
SMALLEST_GROUPS: dict[str, dict[str, Any]] = {"int4": {"group_size": min(INT4.group_sizes)}}


def _fp8(method: Any) -> str:
    granularity = "block" if method.block_quant else "tensor"
    return recognize(torch.float8_e4m3fn, granularity, method.weight_block_size)


def _compressed_fp8(method: Any) -> str:
    return recognize(torch.float8_e4m3fn, method.weight_quant.strategy, method.weight_block_size)


def _compressed_integers(method: Any) -> str:
    if method.num_bits != 4 or method.group_size not in INT4.group_sizes:
        raise ValueError(
            f"their weights have {method.num_bits} bits in groups of {method.group_size}, "
            "and only 4 bits in groups of 32, 64 or 128 are supported"
        )
    if method.weight_quant.actorder in ("group", "dynamic"):
        raise ValueError("their groups of weights are not consecutive (actorder)")
    return "int4"


_QUANTS: dict[str, str | Callable[[Any], str] | None] = {
    "UnquantizedFusedMoEMethod": None,
    "Fp8MoEMethod": _fp8,
    "Fp8PerTensorOnlineMoEMethod": _fp8,
    "Fp8PerBlockOnlineMoEMethod": _fp8,
    "Fp8PtpcOnlineMoEMethod": "fp8_channel",
    "ModelOptFp8MoEMethod": "fp8_tensor",
    "CompressedTensorsW8A8Fp8MoEMethod": _compressed_fp8,
    "CompressedTensorsW8A8Int8MoEMethod": "int8_channel",
    "Int8OnlineMoEMethod": "int8_channel",
    "GptOssMxfp4MoEMethod": "mxfp4",
    "Mxfp4MoEMethod": "mxfp4",
    "PackedMxfp4MoEMethod": "mxfp4",
    "CompressedTensorsW4A4Mxfp4MoEMethod": "mxfp4",
    "CompressedTensorsW4A8Mxfp4MoEMethod": "mxfp4",
    "ModelOptNvFp4FusedMoE": "nvfp4",
    "CompressedTensorsW4A4Nvfp4MoEMethod": "nvfp4",
    "CompressedTensorsWNA16MoEMethod": _compressed_integers,
}


def quant_of(method: Any) -> str | None:
    """Returns the `quant` of the weights that a method loads, or raises why they have none."""
    name = type(method).__name__
    if name not in _QUANTS:
        raise ValueError(f"the format of {name} is not supported")
    quant = _QUANTS[name]
    return quant(method) if callable(quant) else quant


def loses_input_quantization(method: Any, quant: str | None) -> bool:
    """Returns whether the checkpoint quantises activations that the kernels leave in 16 bits."""
    is_asked = getattr(method, "activation_key", None) is not None or not getattr(method, "use_a16", True)
    return is_asked and not format_named(quant).quantizes_input("auto")
