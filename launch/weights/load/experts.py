"""Copies one rank's part of some experts to its device."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from launch.api.experts import Experts
from launch.arguments.operands import dtype_name
from launch.formats.base import Cut, Stored
from launch.formats.recognize import check_blocks_are_unambiguous
from launch.weights.families import Fields
from launch.weights.load.matrices import Matrix
from launch.weights.load.source import Source
from launch.weights.shard import cuts_of_rank, shard_experts, views_of

_OPTIONS = ("activation", "gated", "layout", "limit", "weight_on_input")
_BIASES = {"w13": "b13", "w2": "b2"}
_INPUT_SCALES = {"w13": "x_scale", "w2": "h_scale"}


class Share(NamedTuple):
    """What one rank holds."""

    experts: range
    tp_rank: int
    tp: int
    device: torch.device


def _kind(matrix: Matrix) -> str:
    """Returns all that must be the same for the matrices that share a tensor."""
    parts = (
        f"{key} {dtype_name(part.dtype)} {list(part.shape)}" for key, part in sorted(matrix.parts.items())
    )
    return f"{matrix.quant or '16-bit'} ({', '.join(parts)})"


def _like(outline: Matrix, matrix: Matrix) -> Matrix:
    """Returns the matrix, after checking that it can share its tensors with the outlined one."""
    if _kind(matrix) != _kind(outline):
        raise ValueError(f"{matrix.name} is {_kind(matrix)}, but {outline.name} is {_kind(outline)}")
    return matrix


def _outline(matrix: Matrix) -> Matrix:
    """Returns the matrix without its values, so that a converted one's memory is freed."""
    return matrix._replace(parts={key: part.to("meta") for key, part in matrix.parts.items()})


def _tensors(name: str, matrix: Matrix) -> Iterator[tuple[str, Tensor]]:
    """Returns the matrix's tensors as stacks of one, each after the field of `Experts` that it goes into."""
    fields = dict(zip(Stored._fields, Stored.names(name), strict=True)) | {"bias": _BIASES[name]}
    for key, part in matrix.parts.items():
        if key not in fields:
            raise ValueError(f"{matrix.name} has {key.replace('_', ' ')}, but no scales")
        yield fields[key], part[None]


def _format_fields(source: Source, outlines: dict[str, Matrix]) -> Fields:
    """Returns the fields of `Experts` that say how the weights and their inputs are quantised."""
    down = outlines["w2"]
    if (first := outlines["w13"]).quant != down.quant:
        raise ValueError(f"{first.name} is {_kind(first)}, but {down.name} is {_kind(down)}")
    if down.quant is None:
        return {}
    if down.quant.endswith("_block") and source.roles["w13"] == ["gate_up"]:
        check_blocks_are_unambiguous(len(first.parts["data"]))
    return {"quant": down.quant, "input_quant": source.stated.get("input_quant", "auto")}


def _whole(source: Source, outlines: dict[str, Matrix], count: int) -> dict[str, Tensor]:
    """Returns meta tensors for so many experts, before they are cut for tensor parallelism."""
    tensors = {}
    for name, roles in source.roles.items():
        for field, part in _tensors(name, outlines[name]):
            if part.dim() == 1:
                raise ValueError(f"{outlines[name].name} has one number for its {field}")
            tensors[field] = part.new_empty(count, len(roles) * part.shape[1], *part.shape[2:])
    return tensors


def _fill(targets: dict[str, Tensor], cuts: dict[str, Cut], name: str, matrix: Matrix) -> None:
    """Copies the rank's part of a matrix into the rows that one expert has for it."""
    for field, part in _tensors(name, matrix):
        if field not in cuts:
            if field in targets:  # which only the down bias is not, on later ranks
                targets[field].copy_(part)
            continue
        views, dim = views_of(part, cuts[field]), cuts[field].dim
        for target, view in zip(targets[field].split([v.shape[dim] for v in views], dim), views, strict=True):
            target.copy_(view)


def _as_taken(tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Returns the tensors with `[E, 1]` scales as `[E]`."""
    return {field: tensor.squeeze(1) if tensor.dim() == 2 else tensor for field, tensor in tensors.items()}


def _allocate(
    stacks: dict[str, Tensor], options: Fields, share: Share
) -> tuple[dict[str, Tensor], dict[str, Cut]]:
    """Returns empty tensors for the rank's part of the stacks, and which part that is."""
    experts, cuts = Experts(**_as_taken(stacks), **options), {}
    if share.tp > 1:
        cuts = cuts_of_rank(experts, share.tp_rank, share.tp)
        experts = shard_experts(experts, share.tp_rank, share.tp)
    shaped = {field: part if field in cuts else stacks[field] for field, part in experts._tensors.items()}
    return {field: part.new_empty(part.shape, device=share.device) for field, part in shaped.items()}, cuts


def _other_tensors(source: Source, is_static: bool, share: Share) -> dict[str, Any]:
    """Returns the fields of `Experts` that depend on all experts, and not only on the rank's."""
    tensors = {field: source.input_scale(name) for name, field in _INPUT_SCALES.items() if is_static}
    if len(share.experts) < source.count:
        local_ids = [e - share.experts.start if e in share.experts else -1 for e in range(source.count)]
        tensors["expert_map"] = torch.tensor(local_ids, dtype=torch.int32)
    return {field: tensor.to(share.device) for field, tensor in tensors.items()}


def load_experts(source: Source, fields: Fields, share: Share) -> Experts:
    """Returns a rank's part, as `shard_experts` would cut it. One matrix at a time is read beside it."""
    first = share.experts.start
    outlines = {name: _outline(source.matrix(roles[0], first)) for name, roles in source.roles.items()}
    options = {name: fields[name] for name in _OPTIONS if name in fields} | _format_fields(source, outlines)
    others = _other_tensors(source, "quant" in options and source.stated.get("static", False), share)
    tensors, cuts = _allocate(_whole(source, outlines, len(share.experts)), options, share)
    for name, roles in source.roles.items():
        own = [field for field, _ in _tensors(name, outlines[name]) if field in tensors]
        by_role = {field: cut._replace(halves=1) if len(roles) > 1 else cut for field, cut in cuts.items()}
        for (local, expert), (half, role) in itertools.product(enumerate(share.experts), enumerate(roles)):
            targets = {field: tensors[field][local, None].chunk(len(roles), 1)[half] for field in own}
            _fill(targets, by_role, name, _like(outlines[name], source.matrix(role, expert)))
    return Experts(**_as_taken(tensors), **others, **options)
