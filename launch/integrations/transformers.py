"""Import this, and transformers' models accept `experts_implementation="cute_moe"`."""

import ctypes
import math
from typing import Any

import torch
from torch import Tensor, nn

from launch.api.layer import run_layer
from launch.arguments.operands import operands_of
from launch.formats.recognize import check_blocks_are_unambiguous, recognize
from launch.integrations.activations import identify
from launch.ops.autograd import without_backward
from launch.problem.weights import ExpertOptions, check_weights

try:
    from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
except ImportError as error:
    raise ImportError(f"{__name__} needs transformers 5.17 or later, the `transformers` extra") from error

__all__: list[str] = []
_KNOWN_FLAGS = ("has_gate", "has_bias")
_SUFFIXES = ("", "_bias", "_scale_inv")


def _first_name(module: Any) -> str:
    return "gate_up_proj" if module.has_gate else "up_proj"


def _tensors(module: Any, quant: str | None) -> dict[str, Tensor]:
    """Returns views of the module's own parameters, whichever they are now."""
    tensors = {}
    for number, name in [("13", _first_name(module)), ("2", "down_proj")]:
        weight = getattr(module, name)
        tensors["w" + number] = weight.mT if module.is_transposed else weight
        if module.has_bias:
            tensors["b" + number] = getattr(module, name + "_bias")
        if quant:
            scale = getattr(module, name + "_scale_inv")
            tensors[f"w{number}_scale"] = scale if quant == "fp8_block" else scale.flatten(1)
    return tensors


def _lay_out(module: Any) -> None:
    """Transposes the storage under each matrix, so that K is contiguous. Shapes and values stay."""
    for weight in [getattr(module, _first_name(module)), module.down_proj]:
        if weight.stride(1) != 1:
            _refuse_capture(weight)
            with torch.inference_mode(weight.is_inference()):
                weight.data = weight.data.mT.contiguous().mT


def _refuse_capture(weight: Tensor) -> None:
    if weight.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("cute_moe has to see these weights once before a CUDA graph is captured")


def _check_nothing_is_left_out(module: Any) -> None:
    if getattr(module, "activation_scheme", None) == "static":
        raise ValueError("it has a static activation scale for each expert")
    for name, value in vars(module).items():
        if name.startswith("has_") and value is True and name not in _KNOWN_FLAGS:
            raise ValueError(f"it has {name}=True")
    known = [name + suffix for name in [_first_name(module), "down_proj"] for suffix in _SUFFIXES]
    for name, tensor in module.named_parameters():
        if name not in known:
            raise ValueError(f"the kernels have no place for its parameter {name}")
        if type(tensor) not in (Tensor, nn.Parameter):
            raise ValueError(f"its {name} is a {type(tensor).__name__}, and not a plain tensor")


def _format(module: Any) -> str | None:
    first = getattr(module, _first_name(module))
    if first.dtype.itemsize > 1:
        return None
    if first.dtype != torch.float8_e4m3fn:
        raise ValueError(
            f"its weights are packed as {first.dtype}, as FP4's are; FP8 is the narrowest format"
        )
    if module.block_size is None:
        return recognize(first.dtype, "tensor")
    quant = recognize(first.dtype, "block", module.block_size)
    if module.has_gate:
        check_blocks_are_unambiguous(first.shape[1])
    return quant


def _activation(module: Any, w13: Tensor) -> ExpertOptions:
    function = module._apply_gate if module.has_gate else module.act_fn
    named = [getattr(module, name, None) for name in ["limit", "swiglu_limit"]]
    limits = [float(limit) for limit in named if limit is not None and 0 < limit < math.inf]
    options = identify(function, w13.shape[1], w13.device, module.has_gate, limits)
    if options is None:
        name = "_apply_gate" if module.has_gate else "act_fn"
        inner = f", with act_fn={module.act_fn}," if module.has_gate and hasattr(module, "act_fn") else ""
        raise ValueError(f"its {name}{inner} computes none of the activations that the kernels have")
    return options


@torch.compiler.assume_constant_result
def _prepare(module_id: int) -> None:
    """Leaves its `ExpertOptions` on the module. `torch.compile` runs this, and does not trace it."""
    module: Any = ctypes.cast(module_id, ctypes.py_object).value  # torch 2.11 cannot pass it a module
    if "_cute_moe" not in vars(module):
        _refuse_capture(module.down_proj)
        try:
            _check_nothing_is_left_out(module)
            quant = _format(module)
            tensors = _tensors(module, quant)
            options = _activation(module, tensors["w13"])._replace(quant=quant)
            shapes = {name: torch.empty(t.shape, dtype=t.dtype, device="meta") for name, t in tensors.items()}
            check_weights(operands_of(shapes), options)
        except (TypeError, ValueError) as reason:
            raise ValueError(f"cute_moe cannot run {type(module).__name__}: {reason}") from reason
        module._cute_moe = options
    if module.is_transposed:
        _lay_out(module)


def _forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    _prepare(id(module))
    options = module._cute_moe
    tensors = _tensors(module, options.quant) | {"topk_ids": top_k_index, "topk_weights": top_k_weights}
    return without_backward(run_layer(hidden_states, tensors, options), hidden_states, *tensors.values())


ALL_EXPERTS_FUNCTIONS.register("cute_moe", _forward)
ALL_FP8_EXPERTS_FUNCTIONS.register("cute_moe", _forward)
