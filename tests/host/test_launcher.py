"""The launcher, against a stand-in for the driver that records the bytes it is handed."""

import ctypes
import itertools
import struct
import sys
from types import SimpleNamespace

import pytest
import torch
from cuda.bindings import driver as cu

from cute_kernels.specs.base import flatten, param_codes
from launch.arguments.names import WORKSPACE
from launch.planning.plan import BoxLayout, Ref
from launch.runtime import driver, program
from launch.runtime.allocator import Allocator
from tests.host.support import layer_plan

SUCCESS = cu.CUresult.CUDA_SUCCESS
NO_CONTEXT, PRIMARY, GREEN, OTHER_GPU = 0, 64, 128, 192


@pytest.fixture
def fake(monkeypatch):
    """The driver of two GPUs, each with a primary context, and GPU 0 with a green one too."""
    state = SimpleNamespace(
        launches=[], contexts=[], stream=0, context=PRIMARY, result=SUCCESS, version=13000
    )

    def set_context(context):
        state.context = int(context)
        return (SUCCESS,)

    def device_of_context():
        if state.context == NO_CONTEXT:
            return cu.CUresult.CUDA_ERROR_INVALID_CONTEXT, None
        return SUCCESS, cu.CUdevice(int(state.context == OTHER_GPU))

    def launch(config, spec, parameters, extra):
        codes = ["128s"] * spec.tensor_maps + param_codes(spec.params)
        cells = (ctypes.c_void_p * len(codes)).from_address(parameters)
        values = [
            struct.unpack(c, ctypes.string_at(at, struct.calcsize(c)))[0]
            for c, at in zip(codes, cells, strict=True)
        ]
        state.launches.append((config.gridDimX, config.blockDimX, int(config.hStream), values))
        state.contexts.append(state.context)
        return (state.result,)

    monkeypatch.setattr(cu, "cuLaunchKernelEx", launch)
    monkeypatch.setattr(cu, "cuCtxGetCurrent", lambda: (SUCCESS, cu.CUcontext(state.context)))
    monkeypatch.setattr(cu, "cuCtxSetCurrent", set_context)
    monkeypatch.setattr(cu, "cuCtxGetDevice", device_of_context)
    monkeypatch.setattr(cu, "cuInit", lambda flags: (SUCCESS,))
    monkeypatch.setattr(cu, "cuDeviceGet", lambda index: (SUCCESS, cu.CUdevice(index)))
    monkeypatch.setattr(cu, "cuDevicePrimaryCtxRetain", lambda device: (SUCCESS, cu.CUcontext(PRIMARY)))
    monkeypatch.setattr(cu, "cuDriverGetVersion", lambda: (SUCCESS, state.version))
    monkeypatch.setattr(driver, "cuda_version", driver.cuda_version.__wrapped__)
    monkeypatch.setattr(driver, "describe_gpu", lambda index: None)
    monkeypatch.setattr(driver.Device, "functions", lambda self, specs: specs)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: state.stream, raising=False)
    monkeypatch.setattr(program, "encode_tensor_map", encode)
    return state


def encode(layout, address):
    return f"{hash(layout)} {address}".encode().ljust(128)


def addresses_for(plan, base):
    names = {
        value.tensor for launch in plan.launches for value in flatten(launch.params) if isinstance(value, Ref)
    }
    return {name: base + (i << 36) for i, name in enumerate(sorted(names | {"w13", "w2"}))}


def test_each_call_hands_over_its_own_addresses_and_stream(fake):
    plan = layer_plan(tokens=700)
    prepared = program.Program(driver.Device(0), plan.launches)
    for base, fake.stream in [(2**46, 0), (2**45, 4096), (2**44, 0)]:
        addresses = addresses_for(plan, base)
        fake.launches.clear()
        prepared.launch(addresses)
        for launch, seen in zip(plan.launches, fake.launches, strict=True):
            maps = [encode(m.layout, addresses[m.base.tensor] + m.base.offset) for m in launch.maps]
            values = [
                addresses[v.tensor] + v.offset if isinstance(v, Ref) else v for v in flatten(launch.params)
            ]
            assert seen == (launch.blocks, launch.spec.threads, fake.stream, maps + values)


@pytest.mark.parametrize(
    ("current", "used"), [(NO_CONTEXT, PRIMARY), (OTHER_GPU, PRIMARY), (GREEN, GREEN), (PRIMARY, PRIMARY)]
)
def test_the_context_is_changed_only_if_it_is_not_on_the_tensors_device(fake, current, used):
    plan, fake.context = layer_plan(tokens=1), current
    program.Program(driver.Device(0), plan.launches).launch(addresses_for(plan, 2**40))
    assert (fake.contexts, fake.context) == ([used] * len(plan.launches), current)


def interrupted(call, line):
    """Raises at that line of the product's code, as a signal handler would. Returns whether it got there."""
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and "launch/runtime" in frame.f_code.co_filename and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


@pytest.mark.parametrize("later_stream", [0, 4096])
def test_an_exception_at_any_line_leaves_later_calls_right(fake, later_stream):
    plan = layer_plan(tokens=700)
    prepared, addresses = program.Program(driver.Device(0), plan.launches), addresses_for(plan, 2**44)

    def launches_on(stream):
        fake.stream, fake.launches = stream, []
        prepared.launch(addresses)
        return fake.launches

    expected = launches_on(later_stream)
    for line in itertools.count():
        launches_on(0)
        fake.stream = 4096
        if not interrupted(lambda: prepared.launch(addresses_for(plan, 2**45 + 16 * line)), line):
            break
        assert launches_on(later_stream) == expected
    assert line > 4 * len(plan.launches)


def test_a_driver_older_than_r550_is_named(fake):
    fake.version = 12020
    with pytest.raises(RuntimeError, match=r"supports CUDA 12\.2; cute-moe needs driver R550"):
        driver.Device(0)


@pytest.mark.parametrize(
    ("version", "rows", "is_cleared"),
    [(13010, 128, True), (12080, 2, True), (13010, 129, False), (13020, 2, False)],
)
def test_old_drivers_tensor_maps_are_not_marked_large_under_128_kib(
    fake, monkeypatch, version, rows, is_cleared
):
    ones, fake.version = ctypes.create_string_buffer(b"\xff" * 128), version
    encoded = SimpleNamespace(getPtr=lambda: ctypes.addressof(ones))
    monkeypatch.setattr(cu, "cuTensorMapEncodeTiled", lambda *_: (SUCCESS, encoded))
    tensor_map = driver.encode_tensor_map.__wrapped__(BoxLayout((64, rows), (1024,), (64, 16)), 2**40)
    assert int.from_bytes(tensor_map, "little") == 2**1024 - 1 - is_cleared * 2**85


def test_rising_token_counts_ask_the_allocator_for_few_sizes():
    sizes = set()
    for tokens in range(1000, 200_000, 997):
        plan, tensors = layer_plan(tokens), {}
        Allocator(plan.tensors, torch.device("meta")).add_to(tensors, {})
        assert plan.scratch_bytes() <= len(tensors[WORKSPACE]) < 2 * plan.scratch_bytes()
        assert tensors["out"].shape == (tokens, 256)
        sizes.add(len(tensors[WORKSPACE]))
    assert sum(sizes) < 2 * max(sizes)


def test_a_refused_launch_raises(fake):
    plan, fake.result = layer_plan(tokens=1), cu.CUresult.CUDA_ERROR_ILLEGAL_ADDRESS
    with pytest.raises(RuntimeError, match="CUDA_ERROR_ILLEGAL_ADDRESS"):
        program.Program(driver.Device(0), plan.launches).launch(addresses_for(plan, 2**40))
