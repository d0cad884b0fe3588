"""Finds the tensors of one MoE block by their names, and the part that each plays."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from launch.weights.families import BLOCK_NAMES

_PROJECTIONS = {
    "gate_up": "gate_up_proj|input_linear|fc1",
    "gate": "gate_proj|w1|linear_gate",  # the last is how transformers saves HY-V4's shared expert
    "up": "up_proj|w3|v1",
    "down": "down_proj|w2|output_linear|fc2",
}
# What follows a projection's name. The first four are the fields of a `Stored`.
_ENDINGS = {
    "data": "|weight|weight_packed|blocks|qweight",
    "scales": "(weight_)?scale(_inv)?|scales",
    "zero_points": "weight_zero_point|qzeros",
    "global_scales": "weight_scale_2",
    "inverse_global_scales": "weight_global_scale",
    "bias": "bias",
    "input_scale": "input_scale|activation_scale",
    "group_of_column": "(weight_)?g_idx",
}
# A packed matrix's shape, and the quantisation of activations that we leave wider or scale as they come.
_UNUSED_ENDINGS = ("weight_shape", "input_global_scale", "input_zero_point")
_ROUTER = r"(gate|router)(\.(layer|gate|wg|classifier))?"
_LOOSE = {
    "router_weight": rf"{_ROUTER}\.weight",
    "selection_bias": r"gate\.bias|(\w+\.)*(e_score_correction|expert|router)_bias",  # the first is V4's
    "router_weight_bias": rf"{_ROUTER}\.bias",
    "shared_gate": r"shared_expert_gate\.weight",
}
_MATRIX = rf"(?P<projection>{'|'.join(_PROJECTIONS.values())})([._](?P<ending>.+))?"
_SHARED_NAME = r"shared?_(experts?|mlp)"
_SHARED = re.compile(rf"{_SHARED_NAME}\.{_MATRIX}")
# Granite and Step have no module "experts". Their stacks lie in blocks whose names no dense layer has.
_ROUTED = re.compile(
    rf"(?P<block>(({'|'.join(BLOCK_NAMES)})\.)?)"
    rf"(experts\.(mlp\.)?((?P<expert>\d+)\.)?|(?<=moe\.)|(?<=mlp\.)(?=(in|out)put_linear)){_MATRIX}"
)
_OTHER_TOWERS = re.compile(r"vision|visual|audio|talker|mtp")


class Module(NamedTuple):
    """One projection of one expert, or of all experts if they are stacked."""

    name: str
    tensors: dict[str, str]  # their whole names, by the keys of `_ENDINGS`


Projections = dict[str, Module]  # by the keys of `_PROJECTIONS`


@dataclass
class Block:
    """The names of an MoE block's tensors.

    Attributes:
        name: What they start with.
        routed: The projections of each expert, or under None those of all.
        shared: Those of the shared expert, which is expert 0.
        loose: The router's tensors and the shared expert's gate, by the keys of `_LOOSE`.
    """

    name: str
    routed: dict[int | None, Projections] = field(default_factory=dict)
    shared: dict[int | None, Projections] = field(default_factory=dict)
    loose: dict[str, str] = field(default_factory=dict)


def _key_for(text: str, patterns: Mapping[str, str]) -> str | None:
    return next((key for key, pattern in patterns.items() if re.fullmatch(pattern, text)), None)


def _record(names: dict[str, str], key: str | None, name: str) -> None:
    if key is None:
        raise ValueError(f"it has {name}, which belongs to a step or a format that is not supported")
    if names.setdefault(key, name) != name:
        raise ValueError(f"it has both {names[key]} and {name}, and only one can be used")


def _record_matrix(projections: Projections, match: re.Match[str], name: str) -> None:
    if (ending := match["ending"] or "") not in _UNUSED_ENDINGS:
        module = Module(name.removesuffix(ending).rstrip("._"), {})
        module = projections.setdefault(str(_key_for(match["projection"], _PROJECTIONS)), module)
        _record(module.tensors, _key_for(ending, _ENDINGS), name)


def _locate(names: Iterable[str], index: int) -> tuple[str, str]:
    """Returns the name of the language model's layer, and within it that of the block. Both end in a dot."""
    in_layer = re.compile(rf"((?:.*?\.)??(?:layers|blocks)\.{index}\.)(.*)")
    parts = [match.groups() for match in map(in_layer.fullmatch, names) if match]
    parts = [(layer, rest) for layer, rest in parts if not _OTHER_TOWERS.search(layer)]
    if not parts:
        raise ValueError(f"it has no tensor with layers.{index} in its name")
    blocks = sorted({(layer, match["block"]) for layer, rest in parts if (match := _ROUTED.fullmatch(rest))})
    if len(blocks) > 1:
        raise ValueError(f"it has experts in {' and '.join(''.join(block)[:-1] for block in blocks)}")
    if blocks:
        return blocks[0]
    if strange := next((layer + rest for layer, rest in parts if "experts" in rest), None):
        raise ValueError(f"its experts are named in an unknown way, as {strange} is")
    raise ValueError(f"{parts[0][0][:-1]} is a dense layer: it has no routed experts")


def find_block(names: Iterable[str], index: int) -> Block:
    """Returns a layer's MoE block, or raises if any of the block's tensors has no known part in it."""
    names = list(names)
    layer, within = _locate(names, index)
    block = Block((layer + within)[:-1])
    # A shared expert may lie beside the block. Mistral's own files have no block, but only its parts.
    member = re.compile(rf"{_SHARED_NAME}\.|" + (re.escape(within) or r"(experts|gate|router)\."))
    for name in names:
        if not (name.startswith(layer) and member.match(rest := name.removeprefix(layer))):
            continue
        if match := _ROUTED.fullmatch(rest):
            expert = None if match["expert"] is None else int(match["expert"])
            _record_matrix(block.routed.setdefault(expert, {}), match, name)
        elif match := _SHARED.fullmatch(rest.removeprefix(within)):
            _record_matrix(block.shared.setdefault(0, {}), match, name)
        else:
            _record(block.loose, _key_for(rest.removeprefix(within), _LOOSE), name)
    return block
