"""Third-party code: fetched as wheels, packed into `.peers/`, and unpacked on the GPU host."""

import contextlib
import functools
import subprocess
import sys
import tarfile
import tempfile
import zlib
from pathlib import Path

FOLDER = Path(__file__).resolve().parents[2] / ".peers"
CACHE = Path.home() / ".cache" / "moe-peers"
VLLM, FLASHINFER = "vllm==0.35.0", "flashinfer-python==0.7.7"
HUMMING, VLLM_FOR_FOUR_BIT = "humming-kernels==0.1.21.post1", "vllm==0.36.0"
FOUR_BIT = "four_bit"  # the archive of those two
MOE_LIBRARY = "_moe_C_stable_libtorch.abi3.so"


def download(requirement: str) -> Path:
    pattern = requirement.replace("-", "_").replace("==", "-") + "-*.whl"
    if not any(CACHE.glob(pattern)):
        pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary=:all:"]
        target = ["--python-version=3.12", "--platform=manylinux_2_28_x86_64"]
        subprocess.run([*pip, *target, "-d", str(CACHE), requirement], check=True)
    return next(CACHE.glob(pattern))


def create(name: str) -> tarfile.TarFile:
    FOLDER.mkdir(exist_ok=True)
    return tarfile.open(FOLDER / f"{name}.tar.xz", "w:xz")


@functools.cache
def unpacked(name: str) -> Path:
    archive = FOLDER / f"{name}.tar.xz"
    if not archive.exists():
        raise FileNotFoundError(f"{archive} is missing: run `python -m benchmarks.peers.stage`")
    root = CACHE / f"{name}-{zlib.crc32(archive.read_bytes()):08x}"
    if not root.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch, tarfile.open(archive) as tar:
            tar.extractall(Path(scratch, "new"), filter="data")
            with contextlib.suppress(OSError):  # another process got there first
                Path(scratch, "new").rename(root)
    return root
