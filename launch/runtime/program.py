"""A plan made ready to launch, so that a call does little more than call the driver."""

import ctypes
import threading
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


class Program:
    def __init__(self, device: Device, launches: list[Launch]) -> None:
        self._device, self._context = device, int(device.context)
        self._frame = Frame(launches, encode_tensor_map)
        functions = device.functions([launch.spec for launch in launches])
        parameters = map(ctypes.addressof, self._frame.pointers)
        self._launches = list(zip(map(_configure, launches), functions, parameters, strict=True))
        self._stream = 0
        self._lock = threading.Lock()  # the driver reads the frame with the GIL released

    def launch(self, addresses: Mapping[str, int]) -> None:
        if int(cu.cuCtxGetCurrent()[1]) == self._context:
            self._launch(addresses)
        else:  # another device is current, or this thread has not used CUDA yet
            with self._device.current():
                self._launch(addresses)

    def _launch(self, addresses: Mapping[str, int]) -> None:
        stream = torch._C._cuda_getCurrentRawStream(self._device.index)
        with self._lock:
            self._frame.fill(addresses)
            if stream != self._stream:
                self._stream = stream
                for config, _, _ in self._launches:
                    config.hStream = stream
            for config, function, parameters in self._launches:
                checked(cu.cuLaunchKernelEx(config, function, parameters, 0))
