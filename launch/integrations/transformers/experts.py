"""Runs one of transformers' experts modules, or says why it cannot."""

import contextlib
import ctypes
import math
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from launch.api.layer import run_layer
from launch.arguments.operands import operands_of
from launch.formats import mx
from launch.formats.recognize import check_blocks_are_unambiguous, recognize
from launch.integrations.activations import identify
from launch.ops.autograd import without_backward
from launch.problem.weights import ExpertOptions, check_weights

NAME = "cute_moe"
_KNOWN_FLAGS = ("has_gate", "has_bias")
# What follows a matrix's name in those of its other parameters.
SCALE, ZERO_POINT, GLOBAL_SCALE = "_scale_inv", "_zero_point", "_global_scale"
INPUT_SCALE = "_activation_scale"
_OPTIONAL = {  # with the fields of `Experts` for the first matrix and for the second
    ZERO_POINT: ("w13_zero_point", "w2_zero_point"),
    GLOBAL_SCALE: ("w13_global_scale", "w2_global_scale"),
    INPUT_SCALE: ("x_scale", "h_scale"),
}
_SUFFIXES = ("", "_bias", SCALE, *_OPTIONAL)
_tracked: weakref.WeakSet[Any] = weakref.WeakSet()


def matrix_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def _tensors(module: Any, quant: str | None) -> dict[str, Tensor]:
    """Returns views of the module's own parameters, whichever they are now."""
    tensors = {}
    for index, name in enumerate(matrix_names(module)):
        weight, number = getattr(module, name), ("13", "2")[index]
        tensors["w" + number] = weight.mT if module.is_transposed else weight
        if module.has_bias:
            tensors["b" + number] = getattr(module, name + "_bias")
        if quant:
            scale = getattr(module, name + SCALE)
            tensors[f"w{number}_scale"] = scale.flatten(1) if quant == "fp8_tensor" else scale
            for suffix, fields in _OPTIONAL.items():
                if name + suffix in module._parameters:
                    tensors[fields[index]] = module._parameters[name + suffix]
    return tensors


def _lay_out(module: Any) -> None:
    """Transposes the storage under each matrix, so that K is contiguous. Shapes and values stay."""
    if not module.is_transposed:
        return
    for name in matrix_names(module):
        if (weight := getattr(module, name)).stride(1) != 1:
            _refuse_capture(weight)
            with torch.inference_mode(weight.is_inference()):
                weight.data = weight.data.mT.contiguous().mT


def _refuse_capture(weight: Tensor) -> None:
    if weight.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("cute_moe has to see these weights once before a CUDA graph is captured")


def _check_nothing_is_left_out(module: Any) -> None:
    for name, value in vars(module).items():
        if name.startswith("has_") and value is True and name not in _KNOWN_FLAGS:
            raise ValueError(f"it has {name}=True")
    known = [name + suffix for name in matrix_names(module) for suffix in _SUFFIXES]
    for name, tensor in module.named_parameters():
        if name.removeprefix("parametrizations.").partition(".")[0] not in known:  # as a LoRA renames them
            raise ValueError(f"the kernels have no place for its parameter {name}")
        if type(tensor) not in (Tensor, nn.Parameter):
            raise ValueError(f"its {name} is a {type(tensor).__name__}, and not a plain tensor")


def _format(module: Any) -> str | None:
    """Returns the `quant` of a module that transformers has loaded by itself."""
    first = getattr(module, matrix_names(module)[0])
    if first.dtype.itemsize > 1:
        return None
    if first.dtype == torch.int8 and 2 * first.shape[2] == module.down_proj.shape[1]:  # DeepSeek-V4's
        return "mxfp4"
    if first.dtype != torch.float8_e4m3fn:
        raise ValueError(f"its weights are packed as {first.dtype}, and are neither FP8 nor FP4")
    if module.block_size is None:
        return recognize(first.dtype, "tensor")
    if tuple(module.block_size) == (1, mx.GROUP):
        return "mxfp8"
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


def _examine(module: Any) -> ExpertOptions:
    _refuse_capture(module.down_proj)
    try:
        _check_nothing_is_left_out(module)
        quant, input_quant = module._cute_moe_format if is_packed(module) else (_format(module), "auto")
        tensors = _tensors(module, quant)
        options = _activation(module, tensors["w13"])._replace(quant=quant, input_quant=input_quant)
        shapes = {name: torch.empty(t.shape, dtype=t.dtype, device="meta") for name, t in tensors.items()}
        check_weights(operands_of(shapes), options)
    except (TypeError, ValueError) as reason:
        raise ValueError(f"cute_moe cannot run {type(module).__name__}: {reason}") from reason
    return options._replace(weight_on_input=getattr(module, "weight_on_input", False))


def _prepare(module: Any) -> ExpertOptions:
    """Examines the module once, and lays out its weights whenever they have been replaced."""
    if "_cute_moe" not in vars(module):
        module._cute_moe = _examine(module)
        track(module)
    _lay_out(module)
    return module._cute_moe


def track(model: nn.Module) -> None:
    """Has the model's experts prepared together when `torch.compile` first traces any of them."""
    _tracked.add(model)


def has_hook(module: nn.Module) -> bool:
    """Returns whether it is an experts module that calls the implementation that its config names."""
    return "has_gate" in vars(module)


def is_packed(module: nn.Module) -> bool:
    """Returns whether it was loaded with codes that no other implementation can read."""
    return "_cute_moe_format" in vars(module)


def is_ours(module: Any) -> bool:
    """Returns whether it is an experts module whose config selects "cute_moe"."""
    return has_hook(module) and module.config._experts_implementation == NAME


# `torch.compile` runs the next two functions while it traces, and does not put them in the graph.


@torch.compiler.assume_constant_result
def _prepare_tracked() -> None:
    """Prepares every tracked module. Given one as an argument, the graph would serve that one alone."""
    for module in {m for model in list(_tracked) for m in model.modules() if is_ours(m)}:
        if not module.down_proj.is_meta:
            with contextlib.suppress(ValueError):  # its own call raises it
                _prepare(module)


@torch.compiler.assume_constant_result
def _examine_untracked(module_id: int) -> tuple[Any, ...]:
    """Returns the module's options without storing them, which would break the graph's guards on it."""
    module: Any = ctypes.cast(module_id, ctypes.py_object).value  # torch 2.11 cannot pass it a module
    options = _examine(module)
    _lay_out(module)
    return tuple(options)


def _options_of(module: Any) -> ExpertOptions:
    if not torch.compiler.is_compiling():
        return _prepare(module)
    _prepare_tracked()
    return (
        module._cute_moe if hasattr(module, "_cute_moe") else ExpertOptions(*_examine_untracked(id(module)))
    )


def forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    options = _options_of(module)
    tensors = _tensors(module, options.quant) | {"topk_ids": top_k_index, "topk_weights": top_k_weights}
    x = hidden_states
    if options.quant is None:  # under autocast, a norm may hand over another type than the weights'
        x = x.to(tensors["w2"].dtype)
    elif x.dtype == torch.float32:
        x = x.bfloat16()
    return without_backward(run_layer(x, tensors, options), x, *tensors.values()).to(hidden_states.dtype)
