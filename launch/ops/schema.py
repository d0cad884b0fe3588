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
    path: tuple[str, ...]  # an option's name, and then its fields'
    scalar: str

    def declaration(self) -> str:
        return f"{self.scalar}? {'_'.join(self.path)}"


def _fields(kind: Any) -> dict[str, Any]:
    """Any field may be None, whether or not it says so."""
    hints = get_type_hints(kind).items()
    return {name: get_args(hint)[0] if isinstance(hint, types.UnionType) else hint for name, hint in hints}


def leaves(kind: Any, *path: str) -> list[Leaf]:
    if kind in _SCALARS:
        return [Leaf(path, _SCALARS[kind])]
    return [leaf for name, field in _fields(kind).items() for leaf in leaves(field, *path, name)]


def pick(options: dict[str, Any], path: tuple[str, ...]) -> Any:
    value = options[path[0]]
    for name in path[1:]:
        value = None if value is None else getattr(value, name)
    return value


def build(kind: Any, scalars: Iterator[Any]) -> Any:
    """Takes a value for each of `leaves(kind)`."""
    if kind in _SCALARS:
        return next(scalars)
    fields = {name: build(field, scalars) for name, field in _fields(kind).items()}
    return None if all(value is None for value in fields.values()) else kind(**fields)
