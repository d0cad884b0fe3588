"""What is asked of the CUDA driver ahead of a launch: contexts, kernels and tensor maps."""

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from cuda.bindings import driver as cu

from cute_kernels.specs.base import KernelSpec, param_codes
from launch.planning.plan import BoxLayout
from launch.problem.gpu import Gpu
from launch.runtime import compiler
from launch.runtime.cache import Binary
from launch.runtime.frame import TENSOR_MAP_BYTES

Result = TypeVar("Result")

# Versions of CUDA, as the driver reports them.
_OLDEST_CUDA = 12040  # R550, the first driver that can say what parameters a kernel takes
_LAST_CUDA_WITH_TMA_BUG = 13010
_ELEMENT_BYTES = 2  # every tensor map is of 16-bit words
_LARGE_TENSOR_BYTES = 128 * 1024
_LARGE_TENSOR_BIT = 85  # of a tensor map


def checked(result: tuple[Any, ...]) -> Any:
    """Returns the value of a driver call, if it has one, or raises its error."""
    if result[0]:
        raise RuntimeError(f"the CUDA driver reported {result[0].name}")
    return result[-1]


@functools.cache
def cuda_version() -> int:
    """Returns the newest CUDA that the driver supports, as 1000 * major + 10 * minor."""
    version: int = checked(cu.cuDriverGetVersion())
    if version < _OLDEST_CUDA:
        raise RuntimeError(
            f"this NVIDIA driver supports CUDA {version // 1000}.{version % 1000 // 10}; "
            "cute-moe needs driver R550 (CUDA 12.4) or later"
        )
    return version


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
        self._driver_major = cuda_version() // 1000
        checked(cu.cuInit(0))
        self._handle = checked(cu.cuDeviceGet(index))
        self.context = checked(cu.cuDevicePrimaryCtxRetain(self._handle))
        self.context_address = int(self.context)
        self._functions: dict[KernelSpec, Any] = {}
        self._loading = threading.Lock()  # so that threads do not each load the same kernel

    def is_current(self) -> bool:
        """Returns whether the thread's context is on this GPU: the primary one, or a green context."""
        error, handle = cu.cuCtxGetDevice()
        return not error and int(handle) == int(self._handle)

    def in_primary_context(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Calls the function, and then restores the thread's context.

        Unlike a push and a pop, that is right wherever a signal handler's exception arrives.
        """
        previous = checked(cu.cuCtxGetCurrent())
        try:
            checked(cu.cuCtxSetCurrent(self.context))
            return function(*arguments)
        finally:
            cu.cuCtxSetCurrent(previous)

    def functions(self, specs: Sequence[KernelSpec]) -> list[Any]:
        if any(spec not in self._functions for spec in specs):
            with self._loading:
                missing = [spec for spec in specs if spec not in self._functions]
                for spec, binary in compiler.binaries(
                    missing, self.gpu.arch, None, self._driver_major
                ).items():
                    self._functions[spec] = self.in_primary_context(_load, spec, binary)
        return [self._functions[spec] for spec in specs]

    def peak_bandwidth(self) -> float:
        """Returns the bytes a second that its memory's clock and bus allow."""
        attributes = cu.CUdevice_attribute
        kilohertz = checked(
            cu.cuDeviceGetAttribute(attributes.CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, self._handle)
        )
        bits = checked(
            cu.cuDeviceGetAttribute(attributes.CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, self._handle)
        )
        return float(2 * 1000 * kilohertz * bits / 8)  # two transfers in each cycle


device = functools.cache(Device)


def _load(spec: KernelSpec, binary: Binary) -> Any:
    module = checked(cu.cuModuleLoadData(binary.cubin))
    function = checked(cu.cuModuleGetFunction(module, binary.symbol.encode()))
    attribute = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    checked(cu.cuFuncSetAttribute(function, attribute, spec.smem_bytes))
    if spec.keeps_most_smem:
        attribute = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
        checked(
            cu.cuFuncSetAttribute(function, attribute, cu.CUshared_carveout.CU_SHAREDMEM_CARVEOUT_MAX_SHARED)
        )

    expected = [TENSOR_MAP_BYTES] * spec.tensor_maps + [struct.calcsize(c) for c in param_codes(spec.params)]
    answers = [cu.cuFuncGetParamInfo(function, i) for i in range(len(expected))]
    if (sizes := [size for error, _, size in answers if not error]) != expected:
        raise RuntimeError(
            f"DSL {binary.toolchain.dsl_version} gave {spec} parameters of {sizes} bytes, not {expected}"
        )
    return function


def _mended(tensor_map: bytes, layout: BoxLayout) -> bytes:
    """Applies NVIDIA's workaround for Blackwell, whose TMA can fault on a small tensor that has gaps.

    Older drivers may mark such a tensor as large. Hopper ignores the mark.
    """
    strides = (_ELEMENT_BYTES, *layout.pitches)
    span = _ELEMENT_BYTES + sum(
        (size - 1) * stride for size, stride in zip(layout.sizes, strides, strict=True)
    )
    if span >= _LARGE_TENSOR_BYTES or cuda_version() > _LAST_CUDA_WITH_TMA_BUG:
        return tensor_map
    bits = int.from_bytes(tensor_map, "little") & ~(1 << _LARGE_TENSOR_BIT)
    return bits.to_bytes(TENSOR_MAP_BYTES, "little")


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
            getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{_ELEMENT_BYTES * layout.box[0]}B"),
            getattr(cu.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_L2_{layout.fetched}B"),
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    return _mended(ctypes.string_at(encoded.getPtr(), TENSOR_MAP_BYTES), layout)
