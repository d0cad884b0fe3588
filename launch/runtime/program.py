"""A plan made ready to launch, so that a call does little more than call the driver."""

import ctypes
from collections.abc import Mapping
from typing import Any

import torch
from cuda.bindings import driver as cu

from launch.planning.plan import Launch
from launch.runtime.driver import Device, checked, encode_tensor_map
from launch.runtime.frame import Frame


def _configure(launch: Launch) -> Any:
    overlap = cu.CUlaunchAttribute()
    overlap.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    overlap.value.programmaticStreamSerializationAllowed = int(launch.overlap)
    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = launch.blocks, launch.teams, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = launch.spec.threads, 1, 1
    config.sharedMemBytes = launch.spec.shared_bytes
    attributes = [overlap]
    if launch.cluster > 1:
        cluster = cu.CUlaunchAttribute()
        cluster.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = cluster.value.clusterDim
        size.x, size.y, size.z = launch.cluster, 1, 1
        attributes.append(cluster)
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


class _Arguments:
    """What the driver reads during a call's launches: their parameters, grids and stream."""

    def __init__(self, launches: list[Launch], functions: list[Any]) -> None:
        self.frame = Frame(launches, encode_tensor_map)
        parameters = map(ctypes.addressof, self.frame.pointers)
        self.launches = list(zip(map(_configure, launches), functions, parameters, strict=True))
        self.stream = 0


class Program:
    """A call takes a set of arguments for itself, and returns it only once it has launched everything.

    So threads need no lock, and a set that an exception left half changed is never used again.
    """

    def __init__(self, device: Device, launches: list[Launch]) -> None:
        self._device, self._context = device, int(device.context)
        self._launches, self._functions = launches, device.functions([launch.spec for launch in launches])
        self._idle: list[_Arguments] = []

    def launch(self, addresses: Mapping[str, int]) -> None:
        # A green context is kept, since the default stream is a different one in each context.
        if int(cu.cuCtxGetCurrent()[1]) == self._context or self._device.is_current():
            self._launch(addresses)
        else:  # another device is current, or this thread has not used CUDA yet
            self._device.in_primary_context(self._launch, addresses)

    def _launch(self, addresses: Mapping[str, int]) -> None:
        try:
            arguments = self._idle.pop()
        except IndexError:
            arguments = _Arguments(self._launches, self._functions)
        arguments.frame.fill(addresses)
        stream = torch._C._cuda_getCurrentRawStream(self._device.index)
        if stream != arguments.stream:
            arguments.stream = stream
            for config, _, _ in arguments.launches:
                config.hStream = stream
        for config, function, parameters in arguments.launches:
            checked(cu.cuLaunchKernelEx(config, function, parameters, 0))
        self._idle.append(arguments)
