import os
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

import launch

ROOT = Path(__file__).resolve().parents[2]
SCRIPT = """
import launch
from launch.tuning import tables
print(launch.__file__, *tables.destinations(next(iter(tables.read_all())), None), len(tables.read_all()))
"""


def test_a_wheel_finds_its_tables_and_writes_to_a_user_folder(tmp_path):
    builders = pytest.importorskip("hatchling.builders.wheel")
    (wheel,) = builders.WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    site = tmp_path / "site"
    with zipfile.ZipFile(wheel) as files:
        files.extractall(site)
    assert {path.name for path in site.iterdir() if "dist-info" not in path.name} == {
        "launch",
        "cute_kernels",
        "cute_moe_plugins.py",
    }
    assert (site / "launch/py.typed").exists()
    (installed,) = metadata.distributions(path=[str(site)])
    assert {(point.group, point.value) for point in installed.entry_points} == {
        ("vllm.general_plugins", "cute_moe_plugins:vllm"),
        ("sglang.srt.plugins", "cute_moe_plugins:sglang"),
    }
    assert f"-{launch.__version__}-" in wheel
    shipped = {path.name for path in (site / "launch/profiles").iterdir()}
    assert shipped == {path.name for path in (ROOT / "profiles").glob("*.json")}

    environment = os.environ | {
        "PYTHONPATH": str(site),
        "XDG_DATA_HOME": str(tmp_path),
        "CUTE_MOE_PROFILES": "",
    }
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=tmp_path, env=environment, text=True)
    module, folder, count = output.split()
    assert Path(module).is_relative_to(site)
    assert Path(folder) == tmp_path / "cute-moe/profiles"
    assert int(count) >= len(shipped) > 0
