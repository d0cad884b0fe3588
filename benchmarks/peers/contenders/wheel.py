"""Loads parts of vLLM's wheel, unedited, without the rest of vLLM."""

import ast
import importlib
import sys
from typing import Any

import torch
import triton
import triton.language as tl

from benchmarks.peers.archives import unpacked


def module(name: str) -> Any:
    if (root := str(unpacked("vllm"))) not in sys.path:
        sys.path.append(root)
    return importlib.import_module(name)


def functions(file: str, names: str, **stubs: Any) -> dict[str, Any]:
    path = unpacked("vllm") / "fused_moe" / file
    tree = ast.parse(path.read_text())
    tree.body = [n for n in tree.body if isinstance(n, ast.FunctionDef) and n.name in names.split()]
    scope = {"__name__": path.stem, "Any": Any, "torch": torch, "triton": triton, "tl": tl, **stubs}
    exec(compile(tree, path, "exec"), scope)
    return scope
