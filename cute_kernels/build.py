"""Turns a spec into a cubin. It needs no GPU."""

import pkgutil
from typing import Any

import cutlass
from cutlass import BFloat16, Float32, Int32, Int64, cute
from cutlass.experimental import cuda as dsl_cuda

from cute_kernels.primitives import target
from cute_kernels.specs.base import KernelSpec, make_params

_SCALARS = {"q": Int64, "i": Int32, "f": Float32}


def _placeholder_map(address: Int64) -> Any:
    swizzle = dsl_cuda.TensorMapSwizzle.s128b
    return dsl_cuda.create_tensor_map_tiled(address, BFloat16, [64, 64], [8], [64, 64], swizzle=swizzle)


def build(spec: KernelSpec, arch: str, scratch: str) -> tuple[bytes, str, str, int]:
    """Returns the cubin, its kernel's symbol, the DSL's version and that of the CUDA that it builds for.

    The DSL writes into `scratch`.
    """
    target.ARCH.set(arch)
    kernel = pkgutil.resolve_name(spec.entry)

    # The DSL compiles a kernel only as part of a host function. This one never runs: it gives
    # each parameter a type and a value of its own, since equal values would be merged. The grid
    # is a run-time value too, or the block index would be folded into a constant.
    @cute.jit
    def host(blocks: Int32, address: Int64, params: Any) -> None:
        maps = [_placeholder_map(address + 16 * i) for i in range(spec.tensor_maps)]
        kernel(spec, *maps, params).launch(
            grid=(blocks, 1, 1),
            block=(spec.threads, 1, 1),
            min_blocks_per_mp=spec.blocks_per_sm,
            preferred_smem_carveout=100,  # not in the cubin; without one, DSL 4.8 asks a GPU
        )

    options = f"--gpu-arch {arch} --keep-cubin --dump-dir {scratch}"
    if not cutlass.__version__.startswith("4.8."):
        options += " --divmod-semantics=python"
    params = make_params(spec.params, lambda code: _SCALARS[code](0))
    compiled = cute.compile(host, Int32(1), Int64(0), params, options=options)
    (symbol,) = compiled.kernel_info
    return compiled.__cubin__, symbol, cutlass.__version__, cutlass.CUDA_VERSION.major
