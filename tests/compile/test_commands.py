"""The three commands on a machine with no GPU."""

import os
import subprocess
import sys

import pytest

from launch import fused_moe
from launch.ops.flow import dry_run
from launch.problem.gpu import H100
from launch.runtime import compiler
from tests.host.support import MODEL, empty

SIZES = ["--experts", "8", "--top-k", "2", "--hidden", "256", "--intermediate", "128"]


def run(command, *arguments):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    line = [sys.executable, "-m", f"launch.{command}", *arguments]
    return subprocess.run(line, env=environment, capture_output=True, text=True, check=False)


def test_profile_compiles_and_says_that_nothing_was_timed(profiles):
    result = run("profile", *SIZES, "--buckets", "1,8")
    assert result.returncode == 0, result.stderr
    assert "nothing was timed and no table was written" in result.stdout
    assert [line.split()[0] for line in result.stdout.splitlines() if "x64" in line or "x128" in line] == [
        "1",
        "8",
    ]
    assert not profiles.exists()


def test_compile_fills_the_cache_for_every_token_count(profiles):
    result = run("compile", *SIZES)
    assert result.returncode == 0, result.stderr
    with dry_run() as specs:
        for tokens in [1, 17, 300, 100_000]:
            fused_moe(
                empty(tokens, 256), empty(tokens, 8), MODEL.make_experts("meta"), MODEL.make_router("meta")
            )
    assert all(compiler.cached(spec, H100.arch) for spec in specs)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["profile", "--out", "anywhere"], "no GPU to time on, so no table can be written"),
        (["profile", "--buckets", "1,x"], "--buckets '1,x' must be token counts"),
        (["compile", "--arch", "sm80"], "--arch='sm80'; it must be one of 'sm90', 'sm100'"),
        (["compile", "--ranks", "2", "--norm-quant", "int4"], "quant='int4'; it must be one of"),
        (["profile", "--allreduce"], "start the command with torchrun"),
        (["bench"], "no GPU to time on"),
    ],
)
def test_errors_are_one_line(arguments, message):
    result = run(*arguments)
    assert result.returncode == 1
    assert message in result.stderr
    assert "Traceback" not in result.stderr
