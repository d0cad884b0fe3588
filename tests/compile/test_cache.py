import importlib.util
import subprocess
import sys

import pytest

from cute_kernels.specs.rows import CopySpec, ReduceSpec
from launch.runtime import cache, compiler
from launch.runtime.worker import Worker

SPEC, ARCH = CopySpec(), "sm_90a"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.VARIABLE, str(tmp_path / "cache"))
    return tmp_path / "cache"


def get(spec=SPEC):
    return compiler.binaries([spec], ARCH)[spec]


def test_a_hit_needs_no_compiler_and_a_miss_says_what_to_do(monkeypatch):
    binary = get()
    assert binary.cubin.startswith(b"\x7fELF")
    assert binary.dsl_version.startswith("4.")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    monkeypatch.setattr(Worker, "call", None)
    assert get() == binary
    with pytest.raises(compiler.CompileError, match=r"not in the kernel cache .*launch\.compile"):
        get(ReduceSpec("float16", 2, shared=False))


def test_the_key_covers_the_spec_the_architecture_and_the_sources(monkeypatch):
    paths = {
        cache.entry_path(ReduceSpec("float16", k, False), arch) for k in (2, 3) for arch in (ARCH, "sm_100a")
    }
    monkeypatch.setattr(cache, "_source_digest", lambda: "edited")
    assert len(paths | {cache.entry_path(ReduceSpec("float16", 2, False), ARCH)}) == 5


def test_damaged_entries_are_compiled_again():
    binary, path = get(), cache.entry_path(SPEC, ARCH)
    whole = path.read_bytes()
    for damaged in [b"", b"[]\n", whole[:40], whole[:-1] + b"!", whole[:-100]]:
        path.write_bytes(damaged)
        assert cache.read(SPEC, ARCH) is None
    assert get() == cache.read(SPEC, ARCH) == binary


def test_a_folder_that_cannot_be_written_only_warns(folder):
    folder.write_text("a file is in the way, which stops even root")
    with pytest.warns(UserWarning, match="cannot write to the kernel cache"):
        assert get().cubin


def test_a_kernel_that_fails_to_compile_does_not_stop_the_others():
    with pytest.raises(compiler.CompileError, match="float8"):
        compiler.binaries([ReduceSpec("float8", 2, shared=False), SPEC], ARCH)
    assert cache.read(SPEC, ARCH)


def test_eight_processes_at_once(folder):
    script = (
        "from cute_kernels.specs.rows import CopySpec; from launch.runtime import compiler;"
        "assert compiler.binaries([CopySpec()], 'sm_90a')[CopySpec()].cubin"
    )
    processes = [subprocess.Popen([sys.executable, "-c", script]) for _ in range(8)]
    assert [process.wait(timeout=300) for process in processes] == [0] * 8
    assert list(folder.iterdir()) == [cache.entry_path(SPEC, ARCH)]
    assert cache.read(SPEC, ARCH)
