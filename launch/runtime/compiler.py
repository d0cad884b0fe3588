"""Gets cubins: from the cache, or from compiler processes that see no GPU."""

import importlib.util
import os
import queue
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack

from cute_kernels.specs.base import KernelSpec
from launch.runtime import cache
from launch.runtime.cache import Binary
from launch.runtime.worker import Worker, WorkerError

_TIMEOUT = 300
_MAX_WORKERS = 16


class CompileError(RuntimeError):
    """Some kernels could not be built. All the others are in the cache."""


def _compile(idle: queue.SimpleQueue[Worker], spec: KernelSpec, arch: str) -> Binary:
    worker = idle.get()
    try:
        with tempfile.TemporaryDirectory() as scratch:
            binary = Binary(*worker.call("cute_kernels.build:build", spec, arch, scratch, timeout=_TIMEOUT))
    finally:
        idle.put(worker)
    cache.write(spec, arch, binary)
    return binary


def binaries(
    specs: Iterable[KernelSpec], arch: str, on_progress: Callable[[int, int], None] | None = None
) -> dict[KernelSpec, Binary]:
    """`on_progress` is told how many of the missing kernels are done, and how many there are."""
    cached = {spec: cache.read(spec, arch) for spec in dict.fromkeys(specs)}
    found = {spec: binary for spec, binary in cached.items() if binary}
    missing = [spec for spec in cached if spec not in found]
    if not missing:
        return found
    if importlib.util.find_spec("cutlass") is None:
        raise CompileError(
            f"{missing[0]} is not in the kernel cache {cache.folder()}, and nvidia-cutlass-dsl is not "
            "installed: install it, or fill the cache elsewhere with `python -m launch.compile`"
        )

    count = min(len(missing), len(os.sched_getaffinity(0)), _MAX_WORKERS)
    idle, failures = queue.SimpleQueue[Worker](), []
    with ExitStack() as stack:
        for _ in range(count):
            idle.put(stack.enter_context(Worker({"CUDA_VISIBLE_DEVICES": "", "CUTE_DSL_ARCH": arch})))
        pool = ThreadPoolExecutor(count)
        stack.callback(pool.shutdown, cancel_futures=True)
        jobs = {pool.submit(_compile, idle, spec, arch): spec for spec in missing}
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
