"""Loads parts of the peers' wheels, unedited, without the rest of them."""

import ast
import importlib
import sys
from types import SimpleNamespace
from typing import Any

import torch
import triton
import triton.language as tl

from benchmarks.peers.archives import unpacked


def module(name: str, archive: str = "vllm") -> Any:
    if (root := str(unpacked(archive))) not in sys.path:
        sys.path.append(root)
    return importlib.import_module(name)


def _defined_by(statement: ast.stmt) -> str | None:
    if isinstance(statement, ast.Assign):
        return ast.unparse(statement.targets[0])
    return statement.name if isinstance(statement, ast.FunctionDef) else None


def definitions(file: str, names: str, archive: str = "vllm", **stubs: Any) -> SimpleNamespace:
    """Returns some functions and constants of a file. `stubs` stand in for what they would import."""
    path = unpacked(archive) / file
    tree = ast.parse(path.read_text())
    latest = {_defined_by(statement): statement for statement in tree.body}  # which drops typing's overloads
    tree.body = [statement for name, statement in latest.items() if name in names.split()]
    scope = {"__name__": path.stem, "Any": Any, "torch": torch, "triton": triton, "tl": tl, **stubs}
    exec(compile(tree, path, "exec"), scope)
    return SimpleNamespace(**scope)
