"""Reads a cubin back with nvdisasm."""

import importlib.metadata
import re
import subprocess
import tempfile
from collections import Counter
from typing import NamedTuple

import pytest

ZERO_REGISTER = 255


class Listing(NamedTuple):
    text: str
    opcodes: Counter
    uniform_constants: set[int]
    registers: int
    stack_bytes: int
    parameter_sizes: list[int]
    reads_block_index: bool
    has_odd_descriptor: bool  # an illegal instruction, which the assembler can make of a hinted `cp.async`
    barrier_init_registers: set[int]  # the per-lane register in each address that `mbarrier.init` is given


def _nvdisasm():
    try:
        files = importlib.metadata.files("nvidia-cuda-nvdisasm")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs nvidia-cuda-nvdisasm")
    return next(file.locate() for file in files if file.name == "nvdisasm")


def disassemble(cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        text = subprocess.run([_nvdisasm(), file.name], capture_output=True, text=True, check=True).stdout

    def attribute(name):
        return int(re.search(rf"EIATTR_{name}\n.*?\.word\s+(0x\w+)", text, re.DOTALL)[1], 16)

    # A parameter's record: its ordinal, its offset, and a word whose top 14 bits are its size.
    record = r"EIATTR_KPARAM_INFO\n.*?\.short\s+(0x\w+).*?\.byte\s+\w+, \w+, (\w+), (\w+)"
    records = sorted([int(field, 16) for field in fields] for fields in re.findall(record, text, re.DOTALL))
    # The sanitizer's record of a barrier instruction: its label, a register, an offset, and its kind.
    inits = re.findall(r"@srel\n.*\.word\s+(0x\w+)\n.*\.word\s+0x\w+\n.*\.short\s+0x0100\n", text)
    return Listing(
        text=text,
        opcodes=Counter(re.findall(r"\*/\s+(?:@!?U?P\w+ +)?([A-Z][A-Z0-9]+)", text)),
        uniform_constants={int(value, 16) for value in re.findall(r"UMOV \w+, (0x\w+)", text)},
        registers=attribute("REGCOUNT"),
        stack_bytes=attribute("FRAME_SIZE"),
        parameter_sizes=[(high << 8 | low) >> 2 for _, low, high in records],
        reads_block_index="SR_CTAID.X" in text,
        has_odd_descriptor=bool(re.search(r"\bdesc\[UR\d*[13579]\]", text)),
        barrier_init_registers={int(register, 16) for register in inits},
    )
