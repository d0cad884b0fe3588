"""The cubin cache: a folder for each compiler, and in it a file for each kernel.

A file holds one line of JSON and then the cubin.
"""

import errno
import functools
import hashlib
import json
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

import cute_kernels
from cute_kernels.specs.base import KernelSpec
from launch.runtime.files import user_folder, write_atomically

VARIABLE = "CUTE_MOE_CACHE"


class Toolchain(NamedTuple):
    """What compiled a kernel."""

    dsl_version: str
    cuda_major: int  # a driver of an earlier major version cannot load the kernel

    @property
    def folder_name(self) -> str:
        return f"dsl-{self.dsl_version}-cuda{self.cuda_major}"


class Binary(NamedTuple):
    cubin: bytes
    symbol: str
    toolchain: Toolchain


def folder() -> Path:
    """Returns the cache's folder, which may not exist yet."""
    chosen = os.environ.get(VARIABLE)
    found = Path(chosen).expanduser() if chosen else user_folder("XDG_CACHE_HOME", "~/.cache")
    if found is None:
        raise FileNotFoundError(errno.ENOENT, "this user has no home folder")
    return found


def describe() -> str:
    """Returns the cache's name in a message."""
    with suppress(OSError):
        return f"the kernel cache {folder()}"
    return "a kernel cache"


@functools.cache
def _source_digest() -> str:
    root, digest = Path(cute_kernels.__file__).parent, hashlib.sha256()
    for path in sorted(root.rglob("*.py")):
        digest.update(path.relative_to(root).as_posix().encode() + b"\0" + path.read_bytes() + b"\0")
    return digest.hexdigest()


def _entry_name(spec: KernelSpec, arch: str) -> str:
    key = hashlib.sha256(f"{spec!r} {arch} {_source_digest()}".encode()).hexdigest()
    return f"{spec.entry.partition(':')[2]}-{arch}-{key[:32]}"


def entry_path(spec: KernelSpec, arch: str, toolchain: Toolchain) -> Path:
    return folder() / toolchain.folder_name / f"{_entry_name(spec, arch)}.kernel"


def toolchains() -> list[Toolchain]:
    """Returns the compilers that have written to the cache, the newest first."""
    try:
        names = os.listdir(folder())
    except OSError:
        return []
    matches = filter(None, (re.fullmatch(r"dsl-(.+)-cuda(\d+)", name) for name in names))
    found = [Toolchain(match[1], int(match[2])) for match in matches]
    return sorted(found, key=lambda one: [*map(int, re.findall(r"\d+", one.folder_name))], reverse=True)


def _checksum(binary: Binary) -> str:
    return hashlib.sha256(binary.symbol.encode() + binary.cubin).hexdigest()


def read(spec: KernelSpec, arch: str, toolchain: Toolchain) -> Binary | None:
    """Returns None if the entry is missing or damaged."""
    try:
        header, _, cubin = entry_path(spec, arch, toolchain).read_bytes().partition(b"\n")
        facts = json.loads(header)
        binary = Binary(cubin, facts["symbol"], toolchain)
        return binary if facts["sha256"] == _checksum(binary) else None
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return None


def write(spec: KernelSpec, arch: str, binary: Binary) -> None:
    header = json.dumps({"spec": repr(spec), "symbol": binary.symbol, "sha256": _checksum(binary)})
    try:
        write_atomically(entry_path(spec, arch, binary.toolchain), header.encode() + b"\n" + binary.cubin)
    except OSError as error:
        warnings.warn(
            f"cannot write to {describe()} ({error.strerror}), so every process will "
            f"compile again; set {VARIABLE} to a writable folder",
            stacklevel=1,
        )


@contextmanager
def locked(spec: KernelSpec, arch: str, timeout: float) -> Iterator[None]:
    """Keeps other processes from compiling the same kernel meanwhile.

    The lock only saves work. So where it cannot be had, as in a read-only folder, the block runs without it.
    """
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):
            stack.enter_context(FileLock(folder() / "locks" / _entry_name(spec, arch), timeout=timeout))
        yield
