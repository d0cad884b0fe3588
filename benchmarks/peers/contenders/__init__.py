"""Each contender prepares, untimed, and returns the call that is timed. `library/variant` names it."""

import pkgutil
from collections.abc import Callable
from functools import partial

from benchmarks.peers.workload import Batch, Call, Shape, Weights

OURS = "cute-moe"
_OURS = {OURS: ("ours", {}), f"{OURS}/nondeterministic": ("ours", {"deterministic": False})}
_HUMMING = {"humming": ("humming", {}), "humming/grouped": ("humming", {"grouped": True})}
_TRITON_KERNELS = {
    "triton_kernels": ("triton_kernels", {}),
    "triton_kernels/split-k": ("triton_kernels", {"split_k": None}),
}
_FLASHINFER = {
    "flashinfer": ("flashinfer", {}),
    "flashinfer/deterministic": ("flashinfer", {"mode": "deterministic"}),
}
_FOUR_BIT = _OURS | {"marlin": ("marlin", {})} | _HUMMING
_VLLM_AND_DEEPGEMM = {
    "vllm": ("vllm", {}),
    "vllm/default": ("vllm", {"tuned": False}),
    "deepgemm": ("deepgemm", {}),
    "deepgemm/m64": ("deepgemm", {"align": 64}),
}
CONTENDERS = {
    "bf16": _OURS | _VLLM_AND_DEEPGEMM | _FLASHINFER | _TRITON_KERNELS,
    "fp8": _OURS | _VLLM_AND_DEEPGEMM | {"deepgemm/mega": ("deepgemm_mega", {})},
    "mxfp4": _FOUR_BIT | _TRITON_KERNELS,
    "mxfp4_fp8": _OURS | _HUMMING,
    "int4": _FOUR_BIT,
    "nvfp4": _FOUR_BIT,
}


def serves(name: str, shape: Shape) -> bool:
    return name != "deepgemm/mega" or shape.intermediate <= 4096  # beyond that it does not compile


def load(form: str, name: str) -> Callable[[Batch, Weights], Call]:
    module, options = CONTENDERS[form][name]
    return partial(pkgutil.resolve_name(f"{__name__}.{module}:prepare"), **options)
