"""Fetches the peers into `.peers/`. It needs the network, nvcc 13 and apache-tvm-ffi, and no GPU."""

import fnmatch
import io
import tarfile
import zipfile
from typing import Annotated

import typer

from benchmarks.peers import archives
from benchmarks.peers.flashinfer.build import build

# A prefix to strip, and what to keep under it. vLLM's copy of DeepGEMM is built on torch's stable ABI.
_KEPT = {
    "vllm/model_executor/layers/": [
        "fused_moe/fused_moe.py",
        "fused_moe/utils.py",
        "fused_moe/prepare_megamoe.py",
        "fused_moe/configs/*NVIDIA_H[12]00*.json",
    ],
    "vllm/third_party/": ["triton_kernels/*.py", "deep_gemm/*"],
    "": ["*.dist-info/licenses/*"],
}


def _pack_vllm() -> None:
    with zipfile.ZipFile(archives.download(archives.VLLM)) as wheel, archives.create("vllm") as tar:
        files = [name for name in wheel.namelist() if not name.endswith("/")]
        for prefix, patterns in _KEPT.items():
            for name in (name for pattern in patterns for name in fnmatch.filter(files, prefix + pattern)):
                data, entry = wheel.read(name), tarfile.TarInfo(name.removeprefix(prefix))
                entry.size = len(data)
                tar.addfile(entry, io.BytesIO(data))


def main(
    every_tactic: Annotated[bool, typer.Option(help="Build all of FlashInfer's, to tune it again.")] = False,
) -> None:
    _pack_vllm()
    build(every_tactic)
    print(f"The peers are in {archives.FOLDER}")


if __name__ == "__main__":
    typer.run(main)
