"""Compiles FlashInfer's sort and GEMMs into one library. ENUMS, SHIM and NARROW change host C++ only."""

import concurrent.futures
import fnmatch
import importlib
import importlib.metadata
import json
import math
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import warnings
import zipfile
import zlib
from pathlib import Path
from typing import Any

import torch

from benchmarks.peers import archives
from benchmarks.peers.flashinfer.upstream import (
    GEMMS,
    MODES,
    SMS,
    Tactic,
    import_layer,
    read_winners,
    symbol,
    tuples,
    upstream,
)
from benchmarks.peers.workload import SHAPES, TOKENS, Shape

FFI_WHEEL = "apache-tvm-ffi==0.1.11"
HOST_FILES = ["flashinfer/tllm_enums.py", "flashinfer/fused_moe/cute_dsl/moe_utils.py",
              "flashinfer/fused_moe/cute_dsl/sm90_*.py", "*.dist-info/licenses/*"]  # fmt: skip
BUILD_FILES = ["flashinfer/cute_dsl/utils.py", "flashinfer/fused_moe/cute_dsl/hopper/*",
               "flashinfer/fused_moe/cute_dsl/common/kernel_utils.py", "flashinfer/data/include/*",
               "flashinfer/data/cccl/*", "flashinfer/data/cutlass/*", "flashinfer/data/spdlog/*",
               "*/csrc/nv_internal/*", "*/csrc/fused_moe/trtllm_backend/*",
               "*/csrc/moe_utils_binding.cu", "*/csrc/tvm_ffi_utils.h"]  # fmt: skip
ROUTING = "fused_moe/trtllm_backend/trtllm_fused_moe_routing_"
SOURCES = [
    *(f"{ROUTING}custom_{part}.cu" for part in ("block", "entry", "cluster", "cluster_large")),
    f"{ROUTING}common.cu",
    "moe_utils_binding.cu",
    "nv_internal/tensorrt_llm/kernels/cuteDslKernels/moeUtils.cu",
    *(f"nv_internal/cpp/common/{n}.cpp" for n in ("envUtils", "logger", "stringUtils", "tllmException")),
]
INCLUDES = ["cccl/cub", "cccl/libcudacxx/include", "cccl/thrust", "include", "cutlass/include",
            "cutlass/tools/util/include", "spdlog/include", "csrc", "csrc/nv_internal",
            "csrc/nv_internal/include",
            "csrc/nv_internal/tensorrt_llm/cutlass_extensions/include"]  # fmt: skip
NVCC = (
    "nvcc -std=c++17 -O3 -DNDEBUG -use_fast_math --expt-relaxed-constexpr -Xcompiler=-fPIC -w "
    "-static-global-template-stub=false -gencode=arch=compute_90a,code=sm_90a "
    "-DENABLE_BF16 -DENABLE_FP8 -DENABLE_FP4 -DFLASHINFER_ENABLE_F16 -DFLASHINFER_ENABLE_BF16"
)
# Two headers that FlashInfer downloads on first use. The sort needs only these host-side tags.
ENUMS = """#pragma once
namespace batchedGemm::trtllm::gen {
enum class Dtype : unsigned { Bfloat16, E4m3, Fp16, Fp32 };
enum class SfLayout { Linear };
}
"""
SHIM = """#include "flashinfer/trtllm/fused_moe/RoutingKernel.h"
// All that the DeepSeek entry point does when the experts are already chosen.
void moe::dev::routing::routingDeepSeek::run(Data& data, void* stream) { runPostTopKPipeline(data, stream); }
"""
# Host-side dispatch only: do not instantiate router policies that moe_sort cannot reach,
# nor tiers beyond 512 experts or top-8. (header, pattern, replacement)
NARROW = [
    ("RoutingCustomPolicy.cuh", r"(inline void dispatchRoutingPolicy\(.*?\{).*?\n\}",
     r'\1 fn(NoOpPreprocess{}, SoftmaxPostprocess{}, "moe_sort"); }'),
    ("RoutingCustomPolicy.cuh", r"if \(data.mNumExperts <= First::kExperts &&",
     r"if constexpr (First::kExperts <= 512 && First::kTopK <= 8) \g<0>"),
    ("RoutingDevKernel.h", r"(#define LAUNCH_ROUTING_WITH_POLICIES\(.*?\)).*?\} else (if \(data.mDtypeOutput "
     r"== tg::Dtype::Bfloat16\))", r"\1 \2"),
]  # fmt: skip


def _kernels(topk: int, fused: bool, tactic: Tactic) -> list[tuple[str, dict[str, Any]]]:
    _, (tile1, swizzle), (tile2, cluster, raster) = tuples(tactic)
    first = {"tile_shape_mn": tile1, "cluster_shape_mn": (1, 1), "raster_along_m": False}
    second = {"tile_shape_mn": tile2, "cluster_shape_mn": cluster, "raster_along_m": raster}
    return [
        ("gather", first | {"topk": topk, "swizzle_size": swizzle}),
        ("finalize", second | {"topk": topk, "use_fused_finalize": fused}),
    ]


def _tuner_space(shape: Shape, tokens: int) -> list[Tactic]:
    experts, topk, hidden, inter = shape
    tuner = upstream("sm90_tuner")
    sizes = [(tokens, hidden), (), (), (experts, 2 * inter, hidden), (experts, hidden, inter)]
    inputs = [torch.empty(size, dtype=torch.bfloat16, device="meta") for size in sizes]
    tactics = tuner.CuteDslFusedMoESm90Runner(None, experts, topk, experts).get_valid_tactics(inputs, None)
    return [tuner.DEFAULT_SM90_MOE_TACTIC if t == -1 else t for t in tactics]


def _compile_kernel(target: Path, gemm: str, options: dict[str, Any]) -> None:
    module = upstream(f"sm90_{GEMMS[gemm]}")
    compile_ = getattr(module, f"_get_compiled_{gemm}_kernel")
    enums = sys.modules["flashinfer.tllm_enums"]
    known = options | {
        "ab_dtype": module.cutlass.BFloat16,
        "c_dtype": module.cutlass.BFloat16,
        "max_active_clusters": SMS // math.prod(options["cluster_shape_mn"]),
        "enable_pdl": True,
        "activation_type": int(enums.ActivationType.Swiglu),
        "swiglu_alpha": enums.DEFAULT_SWIGLU_ALPHA,
        "swiglu_beta": enums.DEFAULT_SWIGLU_BETA,
        "swiglu_limit": enums.DEFAULT_SWIGLU_LIMIT,
        "situ_beta": None,
        "situ_linear_beta": None,
    }
    # The rest are run-time pointers and sizes, for which any example will do.
    compiled = compile_(**{n: known.get(n, 1024) for n in compile_.__annotations__ if n != "return"})
    partial = target.with_suffix(".part.o")
    compiled.export_to_c(str(partial), target.stem, export_only_tvm_ffi_symbols=True)
    partial.rename(target)


def _compile_source(target: Path, source: str, root: Path) -> None:
    data = root / "flashinfer/data"
    folders = [*(data / folder for folder in INCLUDES), root / "tvm_ffi/include"]
    command = [*NVCC.split(), *(f"-I{f}" for f in folders), "-c", data / "csrc" / source, "-o", target]
    subprocess.run(command, check=True)


def _unpack(root: Path) -> list[str]:
    """Returns the names of the files that the GPU host needs."""
    ffi = ["tvm_ffi/*.py", "tvm_ffi/*.so", "*.dist-info/*"]
    carried = []
    for requirement, host, build in [
        (archives.FLASHINFER, HOST_FILES, BUILD_FILES),
        (FFI_WHEEL, ffi, ["*/include/*"]),
    ]:
        with zipfile.ZipFile(archives.download(requirement)) as wheel:
            names = [name for name in wheel.namelist() if not name.endswith("/")]
            carried += [name for pattern in host for name in fnmatch.filter(names, pattern)]
            wheel.extractall(root, [n for pattern in host + build for n in fnmatch.filter(names, pattern)])
    headers = root / "flashinfer/data/include/flashinfer/trtllm"
    for name, pattern, replacement in NARROW:
        path = headers / "fused_moe" / name
        text, count = re.subn(pattern, replacement, path.read_text(), flags=re.DOTALL)
        if count != 1:
            raise RuntimeError(f"{name}: {count} matches of {pattern}")
        path.write_text(text)
    missing = headers / "batched_gemm/trtllmGen_bmm_export/trtllm/gen"
    missing.mkdir(parents=True, exist_ok=True)
    (missing / "DtypeDecl.h").write_text(ENUMS)
    (missing / "SfLayoutDecl.h").write_text('#include "DtypeDecl.h"\n')
    csrc = root / "flashinfer/data/csrc"
    (csrc / "shim.cpp").write_text(SHIM)
    # cuBLAS is included for the names of its status codes alone, and need not be installed.
    users = (csrc / "nv_internal/include/tensorrt_llm/common/cudaUtils.h").read_text()
    codes = ", ".join(dict.fromkeys(re.findall(r"CUBLAS_STATUS_\w+", users)))
    (csrc / "cublasLt.h").write_text(f"#pragma once\nenum cublasStatus_t {{ {codes} }};\n")
    (csrc / "cublas_v2.h").write_text("#include <cmath>\n")
    return carried


def build(every_tactic: bool) -> None:
    if (dsl := importlib.metadata.version("nvidia-cutlass-dsl")).startswith("4.8."):
        sys.exit(
            f"FlashInfer's kernels cannot be linked with DSL {dsl}, whose static runtime lacks a function "
            "that they call: install nvidia-cutlass-dsl 4.9"
        )
    os.environ["CUTE_DSL_ARCH"] = "sm_90a"
    cutlass = importlib.import_module("cutlass")
    warnings.filterwarnings("ignore", ".*deprecated")
    runtime = Path(cutlass.runtime.find_runtime_libraries()[0]).with_name("libcuda_dialect_runtime_static.a")
    sort_cache = (
        archives.CACHE / f"{archives.FLASHINFER}-sort-{zlib.crc32(repr([NVCC, ENUMS, NARROW]).encode()):08x}"
    )
    gemm_cache = archives.CACHE / f"{archives.FLASHINFER}-dsl-{cutlass.__version__}-{SMS}"
    for path in (sort_cache, gemm_cache):
        path.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        carried = _unpack(root)
        import_layer(root, {})
        tasks = {sort_cache / f"{Path(s).stem}.o": (_compile_source, s, root) for s in SOURCES}
        tasks[root / "shim.o"] = (_compile_source, "shim.cpp", root)
        space: dict[str, list[Tactic]] = {}
        winners = read_winners()
        for name, shape in SHAPES.items():
            for tokens in TOKENS:
                case = f"{name} {tokens}"
                if every_tactic:
                    space[case] = _tuner_space(shape, tokens)
                for mode, fused in MODES.items():
                    for tactic in space.get(case) or filter(None, [winners.get(f"{case} {mode}")]):
                        for kernel in _kernels(shape.top_k, fused, tactic):
                            tasks[gemm_cache / f"{symbol(*kernel)}.o"] = (_compile_kernel, *kernel)
        todo = {target: task for target, task in tasks.items() if not target.exists()}
        print(f"compiling {len(todo)} of {len(tasks)} objects", flush=True)
        with concurrent.futures.ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as pool:
            for job in [pool.submit(task[0], target, *task[1:]) for target, task in todo.items()]:
                job.result()
        link = ["nvcc", "-shared", "-Xlinker=-s,-zdefs", *tasks, runtime, f"-L{root}/tvm_ffi/lib"]
        subprocess.run([*link, "-ltvm_ffi", "-o", root / "kernels.so"], check=True)
        (root / "facts.json").write_text(json.dumps({"dsl": cutlass.__version__, "space": space}))
        with archives.create("flashinfer") as tar:
            for name in [*carried, "kernels.so", "facts.json"]:
                tar.add(root / name, name)
