"""What is asked of the CUDA driver ahead of a launch: contexts, kernels and tensor maps."""

import ctypes
import functools
import struct
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from cuda.bindings import driver as cu

from cute_kernels.specs.base import KernelSpec, param_codes
from launch.planning.plan import BoxLayout
from launch.planning.tactic import Gpu
from launch.runtime import compiler
from launch.runtime.cache import Binary
from launch.runtime.frame import TENSOR_MAP_BYTES


def checked(result: tuple[Any, ...]) -> Any:
    """The value of a driver call, if it has one."""
    if result[0]:
        raise RuntimeError(f"the CUDA driver reported {result[0].name}")
    return result[-1]


def describe_gpu(index: int) -> Gpu:
    properties = torch.cuda.get_device_properties(index)
    return Gpu(properties.name, f"sm_{properties.major}{properties.minor}a", properties.multi_processor_count)


def current_gpu() -> Gpu:
    if not torch.cuda.is_available():
        raise RuntimeError("there is no CUDA GPU")
    return describe_gpu(torch.cuda.current_device()).expect_supported()


class Device:
    """One GPU, and the kernels loaded on it. They are never unloaded, since a graph may hold them."""

    def __init__(self, index: int) -> None:
        self.index, self.gpu = index, describe_gpu(index)
        checked(cu.cuInit(0))
        self.context = checked(cu.cuDevicePrimaryCtxRetain(checked(cu.cuDeviceGet(index))))
        self._functions: dict[KernelSpec, Any] = {}
        self._loading = threading.Lock()  # so that threads do not each compile the same kernel

    @contextmanager
    def current(self) -> Iterator[None]:
        checked(cu.cuCtxPushCurrent(self.context))
        try:
            yield
        finally:
            cu.cuCtxPopCurrent()

    def functions(self, specs: Sequence[KernelSpec]) -> list[Any]:
        if any(spec not in self._functions for spec in specs):
            with self._loading, self.current():
                missing = [spec for spec in specs if spec not in self._functions]
                for spec, binary in compiler.binaries(missing, self.gpu.arch).items():
                    self._functions[spec] = _load(spec, binary)
        return [self._functions[spec] for spec in specs]


device = functools.cache(Device)


def _load(spec: KernelSpec, binary: Binary) -> Any:
    module = checked(cu.cuModuleLoadData(binary.cubin))
    function = checked(cu.cuModuleGetFunction(module, binary.symbol.encode()))
    attribute = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    checked(cu.cuFuncSetAttribute(function, attribute, spec.shared_bytes))

    expected = [TENSOR_MAP_BYTES] * spec.tensor_maps + [struct.calcsize(c) for c in param_codes(spec.params)]
    answers = [cu.cuFuncGetParamInfo(function, i) for i in range(len(expected))]
    if (sizes := [size for error, _, size in answers if not error]) != expected:
        raise RuntimeError(
            f"DSL {binary.dsl_version} gave {spec} parameters of {sizes} bytes, not {expected}"
        )
    return function


@functools.lru_cache(maxsize=8192)
def encode_tensor_map(layout: BoxLayout, address: int) -> bytes:
    encoded = checked(
        cu.cuTensorMapEncodeTiled(
            cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
            len(layout.sizes),
            address,
            [cu.cuuint64_t(size) for size in layout.sizes],
            [cu.cuuint64_t(pitch) for pitch in layout.pitches],
            [cu.cuuint32_t(size) for size in layout.box],
            [cu.cuuint32_t(1)] * len(layout.box),
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            getattr(cu.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_L2_{layout.fetched}B"),
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    return ctypes.string_at(encoded.getPtr(), TENSOR_MAP_BYTES)
