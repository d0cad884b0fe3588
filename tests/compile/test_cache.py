import importlib.metadata
import importlib.util
import subprocess
import sys

import pytest

from cute_kernels.specs.rows import CopySpec, ReduceSpec
from launch.runtime import cache, compiler
from launch.runtime.cache import Binary, Toolchain
from launch.runtime.worker import Worker

SPEC, ARCH = CopySpec(), "sm_90a"
OLD = Toolchain("4.7.0", 12)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.VARIABLE, str(tmp_path / "cache"))
    return tmp_path / "cache"


def get(spec=SPEC):
    return compiler.binaries([spec], ARCH)[spec]


def remove_dsl(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    monkeypatch.setattr(compiler, "installed_dsl", lambda: None)
    monkeypatch.setattr(Worker, "call", None)


def test_a_hit_needs_no_compiler_and_a_miss_says_what_to_do(monkeypatch):
    binary = get()
    assert binary.cubin.startswith(b"\x7fELF")
    assert binary.toolchain.dsl_version == importlib.metadata.version("nvidia-cutlass-dsl")
    remove_dsl(monkeypatch)
    assert get() == binary
    with pytest.raises(compiler.CompileError, match=r"not in the kernel cache .*launch\.compile"):
        get(ReduceSpec("float16", 2, shared=False))


def test_the_key_covers_the_spec_the_architecture_and_the_sources(monkeypatch):
    paths = {
        cache.entry_path(ReduceSpec("float16", k, False), arch, OLD)
        for k in (2, 3)
        for arch in (ARCH, "sm_100a")
    }
    monkeypatch.setattr(cache, "_source_digest", lambda: "edited")
    assert len(paths | {cache.entry_path(ReduceSpec("float16", 2, False), ARCH, OLD)}) == 5


def test_damaged_entries_are_compiled_again():
    binary = get()
    path = cache.entry_path(SPEC, ARCH, binary.toolchain)
    whole = path.read_bytes()
    for damaged in [b"", b"[]\n", b"[" * 100_000, whole[:40], whole[:-1] + b"!", whole[:-100]]:
        path.write_bytes(damaged)
        assert compiler.cached(SPEC, ARCH) is None
    assert get() == compiler.cached(SPEC, ARCH) == binary


def test_a_folder_that_cannot_be_written_only_warns(folder):
    folder.write_text("a file is in the way, which stops even root")
    with pytest.warns(UserWarning, match="cannot write to the kernel cache"):
        assert get().cubin


def test_a_kernel_that_fails_to_compile_does_not_stop_the_others():
    with pytest.raises(compiler.CompileError, match="float8"):
        compiler.binaries([ReduceSpec("float8", 2, shared=False), SPEC], ARCH)
    assert compiler.cached(SPEC, ARCH)


def test_another_compilers_entry_is_not_used_and_not_overwritten():
    stale = Binary(b"stale", "kernel", OLD)
    cache.write(SPEC, ARCH, stale)
    assert compiler.cached(SPEC, ARCH) is None
    current = Binary(b"too new for the driver", "kernel", Toolchain(compiler.installed_dsl(), 99))
    cache.write(SPEC, ARCH, current)
    assert compiler.cached(SPEC, ARCH) == current
    assert compiler.binaries([SPEC], ARCH, driver_major=13)[SPEC].cubin.startswith(b"\x7fELF")
    assert cache.read(SPEC, ARCH, OLD) == stale


def test_a_host_with_no_dsl_takes_the_newest_entry_that_its_driver_can_load(monkeypatch):
    remove_dsl(monkeypatch)
    cache.write(SPEC, ARCH, Binary(b"newest", "kernel", Toolchain("4.10.0", 13)))
    with pytest.raises(compiler.CompileError, match="but for CUDA 13, and this host's driver has CUDA 12"):
        compiler.binaries([SPEC], ARCH, driver_major=12)
    for toolchain in [OLD, Toolchain("4.9.0", 12)]:
        cache.write(SPEC, ARCH, Binary(toolchain.dsl_version.encode(), "kernel", toolchain))
    chosen = [compiler.binaries([SPEC], ARCH, driver_major=major)[SPEC].cubin for major in (12, 13)]
    assert chosen == [b"4.9.0", b"newest"]


def test_a_user_with_no_home_and_no_cache_only_gets_a_warning(homeless, monkeypatch):
    monkeypatch.delenv(cache.VARIABLE)
    with pytest.warns(UserWarning, match=f"no home folder.*set {cache.VARIABLE}"):
        assert get().cubin


def test_a_start_up_hook_may_print_and_read(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; print('Hello'); sys.stdin.read()")
    with Worker({"PYTHONPATH": str(tmp_path), "PYTHONUNBUFFERED": "1"}) as worker:
        assert worker.call("operator:add", 2, 3, timeout=30) == 5


RANK = """
from cute_kernels.specs.rows import CopySpec
from launch.runtime import cache, compiler
write = cache.write
cache.write = lambda *entry: (print("compiled"), write(*entry))
assert compiler.binaries([CopySpec()], "sm_90a")[CopySpec()].cubin
"""


def test_of_eight_processes_at_once_only_one_compiles():
    ranks = [subprocess.Popen([sys.executable, "-c", RANK], stdout=subprocess.PIPE) for _ in range(8)]
    assert sorted(rank.communicate(timeout=300)[0] for rank in ranks) == [b""] * 7 + [b"compiled\n"]
    assert [rank.returncode for rank in ranks] == [0] * 8
    assert compiler.cached(SPEC, ARCH)
