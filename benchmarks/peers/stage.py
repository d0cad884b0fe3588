"""Fetches the peers into `.peers/`. It needs the network, DSL 4.9, nvcc 13, zstd and apache-tvm-ffi."""

import fnmatch
import io
import tarfile
import zipfile
from typing import Annotated

import typer

from benchmarks.peers import archives
from benchmarks.peers.flashinfer.build import build
from benchmarks.peers.marlin_cubins import with_hopper_cubins

_LICENCES = {"": ["*.dist-info/licenses/*"]}
# For each archive and each wheel in it: a prefix to strip, and what to keep under it. The compiled libraries
# are built on torch's stable ABI.
_KEPT = {
    "vllm": {
        archives.VLLM: {
            "vllm/model_executor/layers/": [
                "fused_moe/fused_moe.py",
                "fused_moe/utils.py",
                "fused_moe/prepare_megamoe.py",
                "fused_moe/configs/*NVIDIA_H[12]00*.json",
            ],
            "vllm/third_party/": ["triton_kernels/*.py", "deep_gemm/*"],
            **_LICENCES,
        }
    },
    archives.FOUR_BIT: {
        archives.HUMMING: {"": ["humming/*", *_LICENCES[""]]},
        archives.VLLM_FOR_FOUR_BIT: {
            "vllm/": [archives.MOE_LIBRARY, "scalar_type.py"],
            "vllm/model_executor/layers/": [
                "fused_moe/moe_align_block_size.py",
                "quantization/utils/humming/activation.py",
                "quantization/utils/marlin_utils*.py",
            ],
            **_LICENCES,
        },
    },
}


def _pack(requirement: str, kept: dict[str, list[str]], tar: tarfile.TarFile) -> None:
    with zipfile.ZipFile(archives.download(requirement)) as wheel:
        files = [name for name in wheel.namelist() if not name.endswith("/")]
        for prefix, patterns in kept.items():
            for name in (name for pattern in patterns for name in fnmatch.filter(files, prefix + pattern)):
                data, entry = wheel.read(name), tarfile.TarInfo(name.removeprefix(prefix))
                if entry.name == archives.MOE_LIBRARY:
                    data = with_hopper_cubins(data)
                entry.size, entry.mode = len(data), 0o755  # some of Humming's files are programs
                tar.addfile(entry, io.BytesIO(data))


def main(
    every_tactic: Annotated[bool, typer.Option(help="Build all of FlashInfer's, to tune it again.")] = False,
) -> None:
    build(every_tactic)
    for name, wheels in _KEPT.items():
        with archives.create(name) as tar:
            for requirement, kept in wheels.items():
                _pack(requirement, kept, tar)
    print(f"The peers are in {archives.FOLDER}")


if __name__ == "__main__":
    typer.run(main)
