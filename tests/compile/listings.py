"""Compiles kernels, and makes the checks that all must pass."""

import dataclasses
import os
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest

from cute_kernels.specs.base import SM_SMEM_BYTES, param_codes
from cute_kernels.specs.decode import DecodeSpec
from launch.runtime import compiler
from tests.compile.sass import ZERO_REGISTER, disassemble


def listings_of(specs, arch):
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        patch.setenv("PYTHONWARNINGS", "error::DeprecationWarning")  # for the workers
        binaries = compiler.binaries(specs, arch)
        return dict(zip(binaries, pool.map(disassemble, [b.cubin for b in binaries.values()]), strict=True))


def checked_opcodes(spec, listing):
    sizes = [struct.calcsize(code) for code in param_codes(spec.params)]
    assert listing.parameter_sizes == [128] * spec.tensor_maps + sizes
    assert listing.reads_block_index
    assert listing.stack_bytes == listing.opcodes["STL"] == listing.opcodes["LDL"] == 0
    assert not listing.has_odd_descriptor
    if listing.opcodes["SYNCS"]:  # compute-sanitizer miscounts barriers whose address depends on the lane
        assert listing.barrier_init_registers == {ZERO_REGISTER}
    assert listing.registers * spec.threads * spec.blocks_per_sm <= 2**16
    is_decode = isinstance(spec, DecodeSpec)  # its neighbour is then the other of the two kernels
    neighbour = dataclasses.replace(spec, gather=not spec.gather) if is_decode else spec
    assert sum(block.smem_bytes + 1024 for block in [spec, neighbour][: spec.blocks_per_sm]) <= SM_SMEM_BYTES
    if listing.opcodes["USETMAXREG"]:  # it would wait for ever for registers that the block lacks
        assert listing.registers == spec.warps.registers.initial
    assert listing.opcodes["ACQBULK"] > 0  # it waits for the launch before it
    return listing.opcodes
