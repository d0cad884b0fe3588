"""A plan made ready to launch, so that a call does little more than call the driver."""

import ctypes
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver as cu

from cute_kernels.specs.base import KernelSpec
from launch.planning.plan import Launch
from launch.runtime.driver import Device, checked, encode_tensor_map
from launch.runtime.frame import Frame, FrameLayout


class _Kernel(NamedTuple):
    """What a launch has in common with its twins at other token counts."""

    spec: KernelSpec
    pdl: bool
    cluster: int


def _configure(kernel: _Kernel) -> Any:
    pdl = cu.CUlaunchAttribute()
    pdl.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    pdl.value.programmaticStreamSerializationAllowed = int(kernel.pdl)
    config = cu.CUlaunchConfig()
    config.gridDimY = config.gridDimZ = 1
    config.blockDimX, config.blockDimY, config.blockDimZ = kernel.spec.threads, 1, 1
    config.sharedMemBytes = kernel.spec.smem_bytes
    attributes = [pdl]
    if kernel.cluster > 1:
        cluster = cu.CUlaunchAttribute()
        cluster.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = cluster.value.clusterDim
        size.x, size.y, size.z = kernel.cluster, 1, 1
        attributes.append(cluster)
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


class _Arguments:
    """What the driver reads during a call's launches: their parameters, grids and stream."""

    def __init__(self, sequence: "_KernelSequence") -> None:
        self.buffer = ctypes.create_string_buffer(sequence.layout.struct.size)
        base = ctypes.addressof(self.buffer)
        self._pointers = [
            (ctypes.c_void_p * len(offsets))(*(base + offset for offset in offsets))
            for offsets in sequence.layout.offsets
        ]
        self.configs = [_configure(kernel) for kernel in sequence.kernels]
        self.launches = list(
            zip(self.configs, sequence.functions, map(ctypes.addressof, self._pointers), strict=True)
        )
        self.grids: list[int] = []
        self.stream = 0


class _KernelSequence:
    """Loaded kernels that are launched one after another, with the sets of arguments that are not in use."""

    def __init__(self, device: Device, kernels: tuple[_Kernel, ...]) -> None:
        specs = [kernel.spec for kernel in kernels]
        self.kernels, self.functions, self.layout = kernels, device.functions(specs), FrameLayout(specs)
        self.idle: list[_Arguments] = []


kernel_sequence = functools.lru_cache(maxsize=4096)(_KernelSequence)


class Program:
    """A call takes a set of arguments for itself, and returns it only once it has launched everything.

    So threads need no lock, and a set that an exception left half changed is never used again.
    """

    def __init__(self, device: Device, launches: Sequence[Launch]) -> None:
        self._device = device
        self._sequence = kernel_sequence(
            device, tuple(_Kernel(one.spec, one.pdl, one.cluster) for one in launches)
        )
        self._frame = Frame(self._sequence.layout, launches, encode_tensor_map)
        self._grids = [launch.blocks for launch in launches]

    def launch(self, addresses: Mapping[str, int]) -> None:
        # A green context is kept, since the default stream is a different one in each context.
        if int(cu.cuCtxGetCurrent()[1]) == self._device.context_address or self._device.is_current():
            self._launch(addresses)
        else:  # another device is current, or this thread has not used CUDA yet
            self._device.in_primary_context(self._launch, addresses)

    def _launch(self, addresses: Mapping[str, int]) -> None:
        idle = self._sequence.idle
        try:
            arguments = idle.pop()
        except IndexError:
            arguments = _Arguments(self._sequence)
        arguments.buffer.raw = self._frame.packed(addresses)
        if arguments.grids is not self._grids:
            arguments.grids = self._grids
            for config, blocks in zip(arguments.configs, self._grids, strict=True):
                config.gridDimX = blocks
        stream = torch._C._cuda_getCurrentRawStream(self._device.index)
        if arguments.stream != stream:
            arguments.stream = stream
            for config in arguments.configs:
                config.hStream = stream
        for config, function, parameters in arguments.launches:
            if (result := cu.cuLaunchKernelEx(config, function, parameters, 0))[0]:
                checked(result)
        idle.append(arguments)
