"""Finds the format of a layer's experts in the description that a quantiser left."""

import fnmatch
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch

from launch.formats import FORMATS, mx
from launch.formats.recognize import recognize
from launch.weights.families import Config, Fields

_Rule = tuple[list[str], Callable[[], Fields]]  # patterns of modules, and what returns their format

_ALL = "*"
_EXPERT_CLASS = re.compile(r"Linear|[A-Z]\w*(?<!Shared)Experts")
_FP8 = torch.float8_e4m3fn
_METHOD_EXCLUSIONS = ("ignored_layers", "modules_to_not_convert")
_EXCLUSIONS = ("ignore", "exclude_modules", *_METHOD_EXCLUSIONS)
_PACKINGS = ("gemm", "gptq", "gptq_v2")  # the first is AWQ's
_FP4_BY_GROUP = {16: "nvfp4", 32: "mxfp4"}
_MODELOPT: dict[str | None, Fields] = {
    None: {},  # only the attention's cache is quantised
    "FP8": {"quant": "fp8_tensor", "static": True},
    "MXFP8": {"quant": "mxfp8"},
    "FP8_PER_CHANNEL_PER_TOKEN": {"quant": "fp8_channel"},
    **{name: {"quant": "fp8_block"} for name in ["FP8_PB_WO", "FP8_BLOCK_SCALES"]},
    **{name: {"quant": "nvfp4"} for name in ["NVFP4", "W4A16_NVFP4"]},
    **{name: {"quant": "mxfp4"} for name in ["MXFP4", "W4A16_MXFP4"]},
}


class _Modules:
    """Modules as quantisers list them: by a part of the dotted name, by a glob, or by "re:" and a regex."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._parts = set(patterns)
        regexes = [text.removeprefix("re:") for text in self._parts if text.startswith("re:")]
        globs = [text for text in self._parts if "*" in text and not text.startswith("re:")]
        regexes += [fnmatch.translate(glob + ending) for glob in globs for ending in ("", ".*")]
        try:
            self._regexes = [re.compile(regex) for regex in regexes]
        except re.error as error:
            raise ValueError(f"its pattern {error.pattern!r} is no regular expression: {error}") from None

    def has_any(self, names: Sequence[str]) -> bool:
        by_regex = (regex.match(name) for regex in self._regexes for name in names)
        return not self._parts.isdisjoint(_parts_of(names)) or any(by_regex)


def _parts_of(names: Sequence[str]) -> set[str]:
    """Returns every run of whole words in the dotted names."""
    return {
        ".".join(words[start:stop])
        for words in (name.split(".") for name in names)
        for start, stop in itertools.combinations(range(len(words) + 1), 2)
    }


def _int4(group_size: object, zero_points: object, reordered: object) -> Fields:
    if reordered and group_size != -1:
        raise ValueError("its groups are not consecutive (desc_act, or actorder by group)")
    return {"quant": "int4", "group_size": group_size, "zero_points": bool(zero_points)}


def _compressed_tensors(group: Config) -> Fields:
    weights, inputs = group.get("weights") or {}, group.get("input_activations")
    bits, kind, size = weights.get("num_bits"), weights.get("type"), weights.get("group_size")
    if not weights:
        return {}
    if (bits, kind) == (4, "int"):
        size = -1 if weights.get("strategy") == "channel" else size
        reordered = weights.get("actorder") in (True, "group", "dynamic")
        return _int4(size, not weights.get("symmetric", True), reordered)
    if bits == 4 and size in _FP4_BY_GROUP:
        return {"quant": _FP4_BY_GROUP[size]}
    if bits != 8:
        raise ValueError(f"its weights are {bits}-bit {kind}" + (f" in groups of {size}" if size else ""))
    if not weights.get("symmetric", True):
        raise ValueError("its 8-bit weights have zero points")
    if (kind, size) == ("float", mx.GROUP):
        return {"quant": "mxfp8"}
    dtype = torch.int8 if kind == "int" else _FP8
    quant = recognize(dtype, weights.get("strategy"), weights.get("block_structure"))
    if not inputs:
        return {"quant": quant, "input_quant": "none"}
    return {"quant": quant, "static": FORMATS[quant].takes_static_scales and not inputs.get("dynamic")}


def _modelopt(algorithm: str | None) -> Fields:
    if algorithm not in _MODELOPT:
        raise ValueError(f"its quant_algo is {algorithm!r}")
    return _MODELOPT[algorithm]


def _fp8(scheme: Config) -> Fields:
    if (block := scheme.get("weight_block_size")) == [1, mx.GROUP]:
        return {"quant": "mxfp8"}
    if block:
        return {"quant": recognize(_FP8, "block", block), "ue8m0": scheme.get("scale_fmt") == "ue8m0"}
    return {"quant": recognize(_FP8, "tensor"), "static": scheme.get("activation_scheme") == "static"}


def _packing(scheme: Config) -> str | None:
    """Returns how AWQ or GPTQ laid out the codes, or None for another method."""
    method = str(scheme.get("quant_method")).lower()
    if method == "awq":
        return str(scheme.get("version") or scheme.get("format") or "gemm").lower()
    if method == "gptq":
        return str(scheme.get("checkpoint_format") or scheme.get("format") or "gptq").lower()
    return None


def _awq_or_gptq(scheme: Config) -> Fields:
    if scheme.get("bits") != 4:
        raise ValueError(f"its weights are {scheme.get('bits')}-bit {scheme['quant_method']}")
    is_awq = scheme["quant_method"].lower() == "awq"
    if (packing := _packing(scheme)) not in _PACKINGS:
        raise ValueError(f"its {scheme['quant_method']} weights are packed for {packing!r}")
    zero_points = scheme.get("zero_point", True) if is_awq else not scheme.get("sym", True)
    return _int4(scheme.get("group_size"), zero_points, scheme.get("desc_act"))


_METHODS: dict[str, Callable[[Config], Fields]] = {
    "fp8": _fp8,
    "fbgemm_fp8": lambda _: {"quant": "fp8_channel"},
    "w8a8_int8": lambda _: {"quant": "int8_channel"},
    "blockwise_int8": lambda scheme: {
        "quant": recognize(torch.int8, "block", scheme.get("weight_block_size"))
    },
    "mxfp8": lambda _: {"quant": "mxfp8"},
    "mxfp4": lambda _: {"quant": "mxfp4"},
    "awq": _awq_or_gptq,
    "gptq": _awq_or_gptq,
}


def _by_method(scheme: Config) -> Fields:
    if (method := str(scheme.get("quant_method")).lower()) not in _METHODS:
        raise ValueError(f"its quant_method is {scheme.get('quant_method')!r}")
    return _METHODS[method](scheme)


def _method_rules(scheme: Config) -> Iterator[_Rule]:
    if scheme.get("expert_dtype") == "fp4":  # DeepSeek-V4's scheme describes its other weights
        yield ["experts"], lambda: {"quant": "mxfp4"}
    yield [_ALL], functools.partial(_by_method, scheme)


def _modelopt_rules(layers: Config) -> Iterator[_Rule]:
    for algorithm in dict.fromkeys(layer.get("quant_algo") for layer in layers.values()):
        names = [name for name, layer in layers.items() if layer.get("quant_algo") == algorithm]
        yield names, functools.partial(_modelopt, algorithm)


def _targets(group: Config) -> list[str]:
    return [_ALL if _EXPERT_CLASS.fullmatch(name) else name for name in group.get("targets", [_ALL])]


def _rotated() -> Fields:
    raise ValueError("its transform_config rotates the experts' activations as they run")


def _transform_rules(scheme: Config) -> Iterator[_Rule]:
    """Refuses compressed-tensors' rotations, but for those that are folded into the weights."""
    for group in ((scheme.get("transform_config") or {}).get("config_groups") or {}).values():
        for use in group.get("apply", []):
            if use.get("location") in ("input", "output"):
                yield _targets(use), _rotated


def _compressed_tensors_rules(groups: Iterable[Config]) -> list[_Rule]:
    """A group that names modules goes before one that names their class."""
    rules: list[_Rule] = [
        (_targets(group), functools.partial(_compressed_tensors, group)) for group in groups
    ]
    return sorted(rules, key=lambda rule: _ALL in rule[0])


def _rules(scheme: Config) -> Iterator[_Rule]:
    if not scheme:
        return
    is_mixed = scheme.get("quant_algo") == "MIXED_PRECISION"
    # ModelOpt can change a part of a quantised model. What it excludes then stays as it was published.
    is_requantized = is_mixed and scheme.get("quant_method") in _METHODS
    exclusions = _METHOD_EXCLUSIONS if is_requantized else _EXCLUSIONS
    yield [name for key in exclusions for name in scheme.get(key) or []], lambda: {}  # these have 16 bits
    yield from _transform_rules(scheme)
    if is_mixed:
        yield from _modelopt_rules(scheme.get("quantized_layers") or {})
        if is_requantized:
            yield from _method_rules(scheme)
    elif "quant_algo" in scheme:
        yield [_ALL], functools.partial(_modelopt, scheme["quant_algo"])
    elif "config_groups" in scheme or scheme.get("quant_method") == "compressed-tensors":
        yield from _compressed_tensors_rules((scheme.get("config_groups") or {}).values())
    else:
        yield from _method_rules(scheme)


class Scheme:
    """A `quantization_config`, as rules of which the first that names a module gives its format."""

    def __init__(self, scheme: Config) -> None:
        self._rules = [(_Modules(patterns), fields) for patterns, fields in _rules(scheme)]
        self.packing = _packing(scheme)

    def fields_of(self, names: Sequence[str]) -> Fields:
        """Returns the format of the matrix that has one of these names: no fields, if it has 16 bits.

        Raises:
            ValueError: It is in a format that the kernels lack.
        """
        return next((fields() for modules, fields in self._rules if modules.has_any(names)), {})
