"""Assembles Marlin for Hopper. vLLM ships it only as PTX 9.2, which a driver before CUDA 13.2 refuses."""

import re
import struct
import subprocess
import tempfile
from pathlib import Path

_FATBIN_START = re.escape(struct.pack("<IHH", 0xBA55ED50, 1, 16))  # its magic, version and header size
_FATBIN_HEADER = struct.Struct("<8xQ")  # ends with the size of the images
_IMAGE_HEADER = struct.Struct("<H2xI8xI")  # kind, size of this header, size of the compressed image
_PTX_KIND = 1

# Mangled template arguments. Only the benchmark's kernels are assembled, since all would not fit in place.
_BFLOAT16, _E2M1, _OFFSET_INT4 = "1125899906909960", "562949953487106", "1125899907892224"
_FOUR_STAGES_AND_GROUPS_OF_16_32_OR_128 = "Li4ELi[128]ELb0E"
_WANTED = re.compile(
    rf"\.entry (\w+MarlinILl{_BFLOAT16}ELl(?:{_E2M1}|{_OFFSET_INT4})E"
    rf"\w+{_FOUR_STAGES_AND_GROUPS_OF_16_32_OR_128}\w+)"
)


def _first_ptx(library: bytes, images: int) -> str:
    """Returns the first of the images at this offset if it is PTX, and otherwise nothing."""
    kind, header_bytes, size = _IMAGE_HEADER.unpack_from(library, images)
    if kind != _PTX_KIND:
        return ""
    compressed = library[images + header_bytes : images + header_bytes + size]
    return subprocess.check_output(["zstd", "-dc"], input=compressed).decode().rstrip("\0")


def _fatbin_of(ptx: str, entries: list[str]) -> bytes:
    assemble = ["ptxas", "-arch=sm_90", f"--entry={','.join(entries)}", "in.ptx", "-o", "out.cubin"]
    pack = ["fatbinary", "--64", "--compress-all", "--compress-mode=size", "--create=out.fatbin"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "in.ptx").write_text(ptx.replace(".version 9.2", ".version 9.0"))
        subprocess.run(assemble, cwd=folder, check=True)
        subprocess.run([*pack, "--image3=kind=elf,sm=90,file=out.cubin"], cwd=folder, check=True)
        return Path(folder, "out.fatbin").read_bytes()


def with_hopper_cubins(library: bytes) -> bytes:
    """Returns vLLM's library of MoE operators, with cubins in the place of Marlin's PTX."""
    result = bytearray(library)
    for match in re.finditer(_FATBIN_START, library):
        start, images = match.start(), match.start() + _FATBIN_HEADER.size
        ptx, end = _first_ptx(library, images), images + _FATBIN_HEADER.unpack_from(library, start)[0]
        if entries := _WANTED.findall(ptx):
            result[start:end] = _fatbin_of(ptx, entries).ljust(end - start, b"\0")
        if len(result) != len(library):
            raise RuntimeError("Marlin's cubins are larger than the PTX that they replace")
    return bytes(result)
