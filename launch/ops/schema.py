"""Turns options, which are records of scalars or of more records, into an op's flat arguments, and back."""

import types
from collections.abc import Iterator
from typing import Any, NamedTuple, get_args, get_type_hints

import torch

_SCALARS = {
    bool: "bool",
    int: "int",
    float: "float",
    str: "str",
    torch.dtype: "ScalarType",
    tuple[str, ...]: "str[]",
}


class Leaf(NamedTuple):
    path: tuple[str, ...]  # the names of the fields that lead to it
    scalar: str

    def declaration(self) -> str:
        return f"{self.scalar}? {'_'.join(self.path)}"


def _fields(kind: Any) -> dict[str, Any]:
    """Returns the type of each field, without None, which any leaf of an op may be."""
    hints = get_type_hints(kind).items()
    return {name: get_args(hint)[0] if isinstance(hint, types.UnionType) else hint for name, hint in hints}


def leaves(kind: Any, *path: str) -> list[Leaf]:
    if kind in _SCALARS:
        return [Leaf(path, _SCALARS[kind])]
    return [leaf for name, field in _fields(kind).items() for leaf in leaves(field, *path, name)]


def pick(options: Any, path: tuple[str, ...]) -> Any:
    """Returns the value of one leaf, or None if a record on the way to it is None."""
    value = options
    for name in path:
        value = None if value is None else getattr(value, name)
    return value


def build_fields(kind: Any, scalars: Iterator[Any]) -> dict[str, Any]:
    """Returns a record's fields, taking one of the scalars for each of `leaves(kind)`."""
    return {name: _build(field, scalars) for name, field in _fields(kind).items()}


def _build(kind: Any, scalars: Iterator[Any]) -> Any:
    if kind in _SCALARS:
        return next(scalars)
    fields = build_fields(kind, scalars)
    return None if all(value is None for value in fields.values()) else kind(**fields)
