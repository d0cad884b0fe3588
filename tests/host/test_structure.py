"""The public names, and the direction of imports."""

import ast
import subprocess
import sys
import typing
from pathlib import Path

import torch

import launch

ROOT = Path(__file__).resolve().parents[2]

# A module may import from its own line and from later ones.
LAYERS = [
    ["launch.profile", "launch.compile", "launch.bench"],
    ["launch.profiling"],
    ["launch.integrations"],
    ["launch.__init__", "launch.reference"],
    *([f"launch.{name}"] for name in ["weights", "api", "ops", "comm", "tuning", "runtime", "planning"]),
    *([f"launch.{name}"] for name in ["scheduling", "problem", "formats", "arguments"]),
    [
        "cute_kernels.build",
        "cute_kernels.comm",
        "cute_kernels.decode",
        "cute_kernels.gemm",
        "cute_kernels.routing",
        "cute_kernels.rows",
    ],
    ["cute_kernels.matmul"],
    ["cute_kernels.numerics"],
    ["cute_kernels.primitives"],
    ["cute_kernels.specs", "cute_kernels.__init__"],
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def imports(folder):
    """(importer, imported) pairs, both cut to two components."""
    for path in (ROOT / folder).rglob("*.py"):
        importer = ".".join(path.relative_to(ROOT).with_suffix("").parts[:2])
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    name = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
                    yield importer, ".".join(name.split(".")[:2])


def test_imports_run_one_way():
    for importer, imported in [*imports("launch"), *imports("cute_kernels")]:
        if imported.startswith(("launch.", "cute_kernels.")):
            assert DEPTH[importer] <= DEPTH[imported], f"{importer} imports {imported}"


def test_only_the_commands_are_loose():
    assert {path.stem for path in ROOT.glob("launch/*.py")} == {"__init__", "bench", "compile", "profile"}


def test_device_code_uses_no_torch_files_or_environment():
    assert not {name.split(".")[0] for _, name in imports("cute_kernels")} & {"torch", "os", "pathlib", "sys"}


def test_importing_loads_no_compiler_and_leaves_fork_safe():
    script = "import sys, torch, launch.profile;"
    script += "assert not ('cutlass' in sys.modules or torch.cuda.is_initialized())"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


def test_released_names_stay():
    names = "Experts Router SortedRows Tactic Tile explain fused_experts fused_moe route workspace_size"
    steps = "grouped_gemm1 grouped_gemm2 shard_experts sort_by_expert load_layer"
    collective = "Communicator ExpertOutputs Norm Normed allreduce Quantized quantize_experts MoeLayer"
    assert {*names.split(), *steps.split(), *collective.split()} <= set(launch.__all__)


def test_one_import_reaches_the_public_modules_and_the_version():
    script = (
        "import launch; launch.reference.fused_moe, launch.profile.profile, launch.__version__.split('.')"
    )
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


def test_the_layers_results_are_typed():
    for call in [launch.fused_moe, launch.fused_experts]:
        assert typing.get_type_hints(call)["return"] == torch.Tensor | launch.Normed
