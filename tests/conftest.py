import os
import pwd
from pathlib import Path

import pytest
from hypothesis import settings

from launch.ops.flow import reload_tables
from launch.problem.gpu import H100
from launch.runtime import compiler
from launch.tuning import tables

# Ranks that are streams must not queue behind one another. CUDA reads this when it starts.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--precompile",
        action="store_true",
        help="with no GPU, walk through the GPU tests and put every kernel they need into the cache",
    )


@pytest.fixture(scope="session")
def wanted_kernels():
    specs = []
    yield specs
    compiler.binaries(specs, H100.arch)


@pytest.fixture
def shipped():
    """The key and the buckets of each table in `profiles/`."""
    paths = Path(__file__).resolve().parents[1].glob("profiles/*.json")
    return [table for path in paths for table in tables.read(path).items()]


@pytest.fixture
def profiles(tmp_path, monkeypatch):
    """An empty folder that is the only place where tables are looked for."""
    folder = tmp_path / "profiles"
    monkeypatch.setenv(tables.VARIABLE, str(folder))
    monkeypatch.setattr(tables, "locations", lambda: [folder])
    reload_tables()
    yield folder
    reload_tables()


@pytest.fixture
def homeless(monkeypatch):
    """As in a container that runs under a uid with no entry in /etc/passwd."""
    for variable in ["HOME", "XDG_CACHE_HOME", "XDG_DATA_HOME"]:
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
