"""The launcher, against a stand-in for the driver that records the bytes it is handed."""

import ctypes
import struct
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from cuda.bindings import driver as cu

from cute_kernels.specs.base import param_codes
from launch.planning.plan import Ref
from launch.runtime import program
from tests.host.support import layer_plan

SUCCESS = cu.CUresult.CUDA_SUCCESS


@pytest.fixture
def fake(monkeypatch):
    state = SimpleNamespace(
        index=0, context=cu.CUcontext(64), functions=list, launches=[], stream=0, pushes=0
    )
    state.current_context, state.result = state.context, SUCCESS

    @contextmanager
    def current():
        state.pushes += 1
        yield

    def launch(config, spec, parameters, extra):
        codes = ["128s"] * spec.tensor_maps + param_codes(spec.params)
        cells = (ctypes.c_void_p * len(codes)).from_address(parameters)
        values = [
            struct.unpack(c, ctypes.string_at(at, struct.calcsize(c)))[0]
            for c, at in zip(codes, cells, strict=True)
        ]
        state.launches.append((config.gridDimX, config.blockDimX, int(config.hStream), values))
        return (state.result,)

    state.current = current
    monkeypatch.setattr(cu, "cuLaunchKernelEx", launch)
    monkeypatch.setattr(cu, "cuCtxGetCurrent", lambda: (SUCCESS, state.current_context))
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: state.stream, raising=False)
    monkeypatch.setattr(program, "encode_tensor_map", encode)
    return state


def encode(layout, address):
    return f"{hash(layout)} {address}".encode().ljust(128)


def addresses_for(plan, base):
    names = {value.tensor for launch in plan.launches for value in launch.values if isinstance(value, Ref)}
    return {name: base + (i << 36) for i, name in enumerate(sorted(names | {"w13", "w2"}))}


def test_each_call_hands_over_its_own_addresses_and_stream(fake):
    plan = layer_plan(tokens=700)
    prepared = program.Program(fake, plan.launches)
    for base, fake.stream in [(2**46, 0), (2**45, 4096), (2**44, 0)]:
        addresses = addresses_for(plan, base)
        fake.launches.clear()
        prepared.launch(addresses)
        for launch, seen in zip(plan.launches, fake.launches, strict=True):
            maps = [encode(m.layout, addresses[m.base.tensor] + m.base.offset) for m in launch.maps]
            values = [addresses[v.tensor] + v.offset if isinstance(v, Ref) else v for v in launch.values]
            assert seen == (launch.blocks, launch.spec.threads, fake.stream, maps + values)
    assert fake.pushes == 0


def test_the_tensors_device_is_made_current_when_it_is_not(fake):
    plan, fake.current_context = layer_plan(tokens=1), cu.CUcontext(0)
    program.Program(fake, plan.launches).launch(addresses_for(plan, 2**40))
    assert (fake.pushes, len(fake.launches)) == (1, len(plan.launches))


def test_a_refused_launch_raises(fake):
    plan, fake.result = layer_plan(tokens=1), cu.CUresult.CUDA_ERROR_ILLEGAL_ADDRESS
    with pytest.raises(RuntimeError, match="CUDA_ERROR_ILLEGAL_ADDRESS"):
        program.Program(fake, plan.launches).launch(addresses_for(plan, 2**40))
