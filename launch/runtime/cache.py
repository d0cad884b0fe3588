"""The cubin cache: a file for each kernel, holding one line of JSON and then the cubin."""

import functools
import hashlib
import json
import os
import warnings
from pathlib import Path
from typing import NamedTuple

import cute_kernels
from cute_kernels.specs.base import KernelSpec
from launch.runtime.files import user_folder, write_atomically

VARIABLE = "CUTE_MOE_CACHE"


class Binary(NamedTuple):
    cubin: bytes
    symbol: str
    dsl_version: str


def folder() -> Path:
    chosen = os.environ.get(VARIABLE)
    return Path(chosen).expanduser() if chosen else user_folder("XDG_CACHE_HOME", "~/.cache")


@functools.cache
def _source_digest() -> str:
    root, digest = Path(cute_kernels.__file__).parent, hashlib.sha256()
    for path in sorted(root.rglob("*.py")):
        digest.update(path.relative_to(root).as_posix().encode() + b"\0" + path.read_bytes() + b"\0")
    return digest.hexdigest()


def entry_path(spec: KernelSpec, arch: str) -> Path:
    key = hashlib.sha256(f"{spec!r} {arch} {_source_digest()}".encode()).hexdigest()
    return folder() / f"{spec.entry.partition(':')[2]}-{arch}-{key[:32]}.kernel"


def _checksum(binary: Binary) -> str:
    return hashlib.sha256(binary.symbol.encode() + binary.cubin).hexdigest()


def read(spec: KernelSpec, arch: str) -> Binary | None:
    """None if the entry is missing or damaged."""
    try:
        header, _, cubin = entry_path(spec, arch).read_bytes().partition(b"\n")
        facts = json.loads(header)
        binary = Binary(cubin, facts["symbol"], facts["dsl_version"])
        return binary if facts["sha256"] == _checksum(binary) else None
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None


def write(spec: KernelSpec, arch: str, binary: Binary) -> None:
    facts = {
        "spec": repr(spec),
        "symbol": binary.symbol,
        "dsl_version": binary.dsl_version,
        "sha256": _checksum(binary),
    }
    try:
        write_atomically(entry_path(spec, arch), json.dumps(facts).encode() + b"\n" + binary.cubin)
    except OSError as error:
        warnings.warn(
            f"cannot write to the kernel cache {folder()} ({error.strerror}), so every process will "
            f"compile again; set {VARIABLE} to a writable folder",
            stacklevel=1,
        )
