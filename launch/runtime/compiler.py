"""Gets cubins: from the cache, or from compiler processes that see no GPU."""

import functools
import importlib.metadata
import importlib.util
import os
import queue
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack

from cute_kernels.specs.base import KernelSpec
from launch.runtime import cache
from launch.runtime.cache import Binary, Toolchain
from launch.runtime.worker import Worker, WorkerError

_TIMEOUT = 300
_MAX_WORKERS = 16


class CompileError(RuntimeError):
    """Some kernels could not be built. All the others are in the cache."""


@functools.cache
def installed_dsl() -> str | None:
    """Returns the version of the DSL, without importing it, or None if it is not installed."""
    try:
        return importlib.metadata.version("nvidia-cutlass-dsl")
    except importlib.metadata.PackageNotFoundError:
        return None


def cached(spec: KernelSpec, arch: str, driver_major: int | None = None) -> Binary | None:
    """Returns the installed DSL's entry or, on a host without one, the newest that its driver can load."""
    for toolchain in cache.toolchains():
        loads = driver_major is None or toolchain.cuda_major <= driver_major
        is_wanted = loads and installed_dsl() in (None, toolchain.dsl_version)
        if is_wanted and (binary := cache.read(spec, arch, toolchain)):
            return binary
    return None


def _compile(
    idle: queue.SimpleQueue[Worker], spec: KernelSpec, arch: str, driver_major: int | None
) -> Binary:
    with cache.locked(spec, arch, _TIMEOUT):
        if binary := cached(spec, arch, driver_major):  # another process held the lock
            return binary
        worker = idle.get()
        try:
            with tempfile.TemporaryDirectory() as scratch:
                built = worker.call("cute_kernels.build:build", spec, arch, scratch, timeout=_TIMEOUT)
        finally:
            idle.put(worker)
        cubin, symbol, dsl_version, cuda_major = built
        binary = Binary(cubin, symbol, Toolchain(installed_dsl() or dsl_version, cuda_major))
        cache.write(spec, arch, binary)
        return binary


def _why_missing(spec: KernelSpec, arch: str, driver_major: int | None) -> str:
    if too_new := cached(spec, arch):
        return (
            f"{spec} is in {cache.describe()}, but for CUDA {too_new.toolchain.cuda_major}, and this "
            f"host's driver has CUDA {driver_major}"
        )
    return f"{spec} is not in {cache.describe()}"


def binaries(
    specs: Iterable[KernelSpec],
    arch: str,
    on_progress: Callable[[int, int], None] | None = None,
    driver_major: int | None = None,
) -> dict[KernelSpec, Binary]:
    """Returns each spec's cubin, and compiles those that the cache lacks.

    Args:
        on_progress: Is told how many of the missing kernels are done, and how many there are.
        driver_major: The major CUDA version of the driver that will load them, if there is one.
    """
    entries = {spec: cached(spec, arch, driver_major) for spec in dict.fromkeys(specs)}
    found = {spec: binary for spec, binary in entries.items() if binary}
    missing = [spec for spec in entries if spec not in found]
    if not missing:
        return found
    if importlib.util.find_spec("cutlass") is None:
        raise CompileError(
            f"{_why_missing(missing[0], arch, driver_major)}, and nvidia-cutlass-dsl is not "
            "installed: install it, or fill the cache elsewhere with `python -m launch.compile`"
        )

    count = min(len(missing), len(os.sched_getaffinity(0)), _MAX_WORKERS)
    idle, failures = queue.SimpleQueue[Worker](), []
    with ExitStack() as stack:
        for _ in range(count):
            idle.put(stack.enter_context(Worker({"CUDA_VISIBLE_DEVICES": "", "CUTE_DSL_ARCH": arch})))
        pool = ThreadPoolExecutor(count)
        stack.callback(pool.shutdown, cancel_futures=True)
        jobs = {pool.submit(_compile, idle, spec, arch, driver_major): spec for spec in missing}
        for done, job in enumerate(as_completed(jobs), start=1):
            try:
                found[jobs[job]] = job.result()
            except WorkerError as error:
                failures.append(f"compiling {jobs[job]} for {arch} failed:\n{error}")
            if on_progress:
                on_progress(done, len(missing))
    if failures:
        raise CompileError(failures[0])
    return found
