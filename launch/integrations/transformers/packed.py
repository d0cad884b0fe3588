"""Has transformers' loader put quantised experts into a model as their checkpoint holds them."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import (
    Concatenate,
    ConversionOps,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)

from launch.formats import FORMATS
from launch.formats.four_bit import FourBit
from launch.integrations.transformers import experts
from launch.integrations.transformers.experts import GLOBAL_SCALE, INPUT_SCALE, SCALE, ZERO_POINT
from launch.weights.schemes import Scheme

_END = r"(?!\w)"  # of a name. Not every release of transformers can reverse a pattern that has "$".
_Finish = Callable[[Tensor], Tensor]
# compressed-tensors' names for a matrix's tensors, with our suffix, and what is done to all the experts'.
_COMPRESSED: dict[str, tuple[str, _Finish | None]] = {
    "weight": ("", None),
    "weight_packed": ("", None),
    "weight_scale": (SCALE, None),
    "weight_zero_point": (ZERO_POINT, None),
    "weight_global_scale": (GLOBAL_SCALE, lambda divisors: 1 / divisors.float()),
    "input_scale": (INPUT_SCALE, lambda scales: scales.float().amax()),
}
_SUFFIXES = {suffix for suffix, _ in _COMPRESSED.values()}
# What a format may have no use for: the codes have a shape, and 4-bit weights take their input in 16 bits.
_UNUSED = rf"experts\..*(weight_shape|input_global_scale|{ZERO_POINT}|{INPUT_SCALE})$"


class FormatError(ValueError):
    """The experts' codes are in a format that the kernels lack."""


class _Stack(ConversionOps):
    """Makes `[E, rows, ...]` of each expert's tensors, with those of gate before those of up."""

    def __init__(self, finish: _Finish | None) -> None:
        self.finish = finish

    def convert(
        self, input_dict: dict[str, Any], source_patterns: list[str], target_patterns: list[str], **_: Any
    ) -> dict[str, Tensor]:
        parts = [torch.stack(input_dict.pop(pattern)) for pattern in source_patterns]
        whole = torch.cat([part[:, None] if part.dim() == 1 else part for part in parts], 1)
        return {target_patterns[0]: self.finish(whole) if self.finish else whole}


def stacks_experts(conversion: Any) -> bool:
    """Returns whether all that the conversion does is to stack a `weight` of each expert, or two."""
    steps = [(type(step), getattr(step, "dim", None)) for step in getattr(conversion, "operations", [])]
    return steps in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)]) and all(
        re.search(r"experts.*\.weight$", pattern) for pattern in conversion.source_patterns
    )


def compressed_conversions(stacking: Any) -> list[Any]:
    """Returns a conversion for each of compressed-tensors' tensors, in place of one that `stacks_experts`."""
    conversions = []
    for name, (suffix, finish) in _COMPRESSED.items():
        sources = [pattern.removesuffix("weight") + name + _END for pattern in stacking.source_patterns]
        conversion = WeightConverter(sources, stacking.target_patterns[0] + suffix, [_Stack(finish)])
        conversion.scope_prefix = stacking.scope_prefix
        conversion.base_model_prefix = stacking.base_model_prefix
        conversions.append(conversion)
    return conversions


def mxfp4_conversions() -> list[Any]:
    """Returns renamings for gpt-oss's tensors, which are stacked already."""
    return [
        WeightRenaming(f"experts.{matrix}{theirs}", f"experts.{matrix}{ours}{_END}")
        for matrix in ["gate_up_proj", "down_proj"]
        for theirs, ours in [("_blocks", ""), ("_scales", SCALE)]
    ]


@dataclass
class _Source:
    """The tensors of a checkpoint that make one parameter."""

    key: str  # of the first
    converter: Any
    tensors: dict[str | None, list[Tensor]] = field(default_factory=lambda: defaultdict(list))

    @property
    def is_quantized(self) -> bool:
        dtypes = {tensor.dtype for tensors in self.tensors.values() for tensor in tensors}
        return any(not dtype.is_floating_point or dtype.itemsize == 1 for dtype in dtypes)

    def parameter(self, count: int) -> nn.Parameter:
        """Returns an empty parameter with the shape and the type that the loader will deliver."""
        if (converter := self.converter) is None:
            return nn.Parameter(self.tensors[None][0], requires_grad=False)
        for pattern in converter.source_patterns:
            forms = [(tensor.shape, tensor.dtype) for tensor in self.tensors[pattern]]
            if len(forms) != count or len(set(forms)) != 1:
                name = pattern.removesuffix(_END).replace("\\", "")
                raise ValueError(
                    f"the checkpoint must have {count} tensors {name} of one shape and type, and has "
                    f"{len(forms)} of {len(set(forms))}"
                )
        patterns = converter.source_patterns, converter.target_patterns
        (whole,) = converter.operations[0].convert(dict(self.tensors), *patterns).values()
        return nn.Parameter(whole, requires_grad=False)


def _sources(
    model: Any, names: Iterable[str], checkpoint: Mapping[str, Tensor], conversions: list[Any]
) -> dict[str, _Source]:
    """Returns where the loader will find those of the named parameters that the checkpoint has."""
    renamings = [conversion for conversion in conversions if isinstance(conversion, WeightRenaming)]
    converters = [conversion for conversion in conversions if isinstance(conversion, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    wanted, sources = dict.fromkeys(names, True), dict[str, _Source]()
    for key, tensor in checkpoint.items():
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, wanted)
        if name in wanted:
            sources.setdefault(name, _Source(key, by_pattern.get(pattern))).tensors[pattern].append(tensor)
    return sources


def _source_of(sources: Mapping[str, _Source], name: str) -> _Source:
    if name not in sources:
        raise ValueError(f"the checkpoint has nothing for its {name}, in any layout that is known")
    return sources[name]


def _format_of(module: Any, sources: Mapping[str, _Source], scheme: Scheme) -> Mapping[str, Any]:
    """Returns the fields of the module's format, or none if the checkpoint has its matrices in 16 bits."""
    codes = [_source_of(sources, matrix) for matrix in experts.matrix_names(module)]
    if not any(source.is_quantized for source in codes):
        return {}
    first, second = (scheme.fields_of([source.key.rpartition(".")[0]]) for source in codes)
    if first != second or not first:
        stated = " and ".join(str(dict(fields) or "no format") for fields in (first, second))
        raise ValueError(f"its two matrices need one format, and the config gives them {stated}")
    is_four_bit = isinstance(FORMATS[first["quant"]], FourBit)
    is_packed = not codes[0].key.endswith(".weight")
    if is_four_bit and not is_packed:
        raise ValueError("its 4-bit weights take a byte each")
    if is_packed and not is_four_bit:
        raise ValueError("its 8-bit weights are packed four to an int32")
    return first


def _pack(module: Any, sources: Mapping[str, _Source], fields: Mapping[str, Any]) -> None:
    """Replaces the module's matrices with codes and scales. `sources` has its own names."""
    if not experts.is_ours(module):
        raise ValueError("its config selects another implementation, which could not read its codes")
    matrices, count = experts.matrix_names(module), len(module.down_proj)
    extras = {
        ZERO_POINT: fields.get("zero_points"),
        GLOBAL_SCALE: FORMATS[fields["quant"]].needs_global_scales,
        INPUT_SCALE: fields.get("static"),
    }
    suffixes = [SCALE, "", *(suffix for suffix, is_needed in extras.items() if is_needed)]
    for name in [matrix + suffix for suffix in suffixes for matrix in matrices]:
        module.register_parameter(name, _source_of(sources, name).parameter(count))
    module.is_transposed = False
    module._is_hf_initialized = True  # the model's initialiser would draw random numbers for the codes
    module._cute_moe_format = fields["quant"], fields.get("input_quant", "auto")


@contextmanager
def _naming(path: str, error: type[ValueError]) -> Iterator[None]:
    try:
        yield
    except ValueError as reason:
        raise error(f"{experts.NAME} cannot keep {path} packed: {reason}") from reason


def pack_experts(
    model: Any, checkpoint: Mapping[str, Tensor], conversions: list[Any], scheme: Scheme
) -> None:
    """Gives the experts of a model on the meta device the parameters that the `conversions` will fill.

    Args:
        checkpoint: Its tensors by name. Only their shapes and types are read.

    Raises:
        FormatError: Before the model is changed.
    """
    modules = {path: module for path, module in model.named_modules() if experts.has_hook(module)}
    names = {
        path: [matrix + suffix for matrix in experts.matrix_names(module) for suffix in _SUFFIXES]
        for path, module in modules.items()
    }
    wanted = [f"{path}.{name}" for path in modules for name in names[path]]
    sources = _sources(model, wanted, checkpoint, conversions)
    quantized = []
    for path, module in modules.items():
        own = {name: sources[f"{path}.{name}"] for name in names[path] if f"{path}.{name}" in sources}
        with _naming(path, FormatError):
            if fields := _format_of(module, own, scheme):
                quantized.append((path, own, fields))
    for path, own, fields in quantized:
        with _naming(path, ValueError):
            _pack(modules[path], own, fields)
    model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), _UNUSED}
