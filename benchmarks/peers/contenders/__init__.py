"""Each contender prepares, untimed, and returns the call that is timed. `library/variant` names it."""

import pkgutil
from collections.abc import Callable
from functools import partial

from benchmarks.peers.workload import Batch, Call, Shape, Weights

OURS = "cute-moe"
_BOTH = {
    OURS: ("ours", {}),
    f"{OURS}/nondeterministic": ("ours", {"deterministic": False}),
    "vllm": ("vllm", {}),
    "vllm/default": ("vllm", {"tuned": False}),
    "deepgemm": ("deepgemm", {}),
    "deepgemm/m64": ("deepgemm", {"align": 64}),
}
CONTENDERS = {
    "bf16": _BOTH
    | {
        "flashinfer": ("flashinfer", {}),
        "flashinfer/deterministic": ("flashinfer", {"mode": "deterministic"}),
        "triton_kernels": ("triton_kernels", {}),
        "triton_kernels/split-k": ("triton_kernels", {"split_k": None}),
    },
    "fp8": _BOTH | {"deepgemm/mega": ("deepgemm_mega", {})},
}


def serves(name: str, shape: Shape) -> bool:
    return name != "deepgemm/mega" or shape.intermediate <= 4096  # beyond that it does not compile


def load(form: str, name: str) -> Callable[[Batch, Weights], Call]:
    module, options = CONTENDERS[form][name]
    return partial(pkgutil.resolve_name(f"{__name__}.{module}:prepare"), **options)
