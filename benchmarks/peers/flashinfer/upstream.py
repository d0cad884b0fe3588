"""FlashInfer's modules, and its tactics."""

import importlib
import json
import sys
from pathlib import Path
from typing import Any
from unittest import mock

from torch import Tensor

SMS = 132  # The persistent grids are compile-time constants: H100 SXM and H200.
MOE = "flashinfer.fused_moe.cute_dsl"
GEMMS = {
    "gather": "contiguous_gather_grouped_gemm_act_fusion",
    "finalize": "contiguous_grouped_gemm_finalize_fusion",
}
MODES = {"fused": True, "deterministic": False}  # use_fused_finalize
Tactic = Any  # [M tile, [GEMM1 tile, swizzle], [GEMM2 tile, cluster, raster along M]]

WINNERS = Path(__file__).with_name("tactics.json")  # the fastest on an H100, for each case


def import_layer(root: Path, stubs: dict[str, Any]) -> None:
    """Imports the wheel's sm90 files, unedited, without the rest of FlashInfer."""

    def plain(function: Any = None, **_: Any) -> Any:
        return function if callable(function) else plain

    class Runner:
        def __call__(self: Any, inputs: list[Tensor], **options: Any) -> Tensor:
            return self.forward(inputs, **options)

    stubs = {
        "flashinfer.api_logging": mock.Mock(flashinfer_api=plain),
        "flashinfer.autotuner": mock.Mock(TunableRunner=Runner),
        "flashinfer.utils": mock.Mock(
            supported_compute_capability=plain, get_compute_capability=lambda _: (9, 0)
        ),
        **dict.fromkeys(["flashinfer.cute_dsl.availability", "flashinfer.fused_moe.utils",
                         "flashinfer.jit.moe_utils", "flashinfer.trace.templates.moe"], mock.Mock()),
    } | stubs  # fmt: skip
    shadowed = {name: sys.modules[name] for name in stubs if name in sys.modules}
    sys.modules.update(stubs)
    sys.path.append(str(root))  # For TVM-FFI, unless one is installed.
    (root / "flashinfer/__init__.py").touch()
    with mock.patch.object(sys, "path", [str(root), *sys.path]):
        importlib.import_module(f"{MOE}.sm90_fused_moe")
    for name in stubs:
        if not name.startswith("flashinfer."):
            del sys.modules[name]
    sys.modules.update(shadowed)


def upstream(name: str) -> Any:
    return sys.modules[f"{MOE}.{name}"]


def tuples(value: Any) -> Any:
    return tuple(map(tuples, value)) if isinstance(value, list | tuple) else value


def read_winners() -> dict[str, Tactic]:
    return json.loads(WINNERS.read_text())


def symbol(gemm: str, options: dict[str, Any]) -> str:
    last = "swizzle_size" if gemm == "gather" else "use_fused_finalize"
    values = [*options["tile_shape_mn"], *options["cluster_shape_mn"]]
    values += [options[key] for key in ("topk", "raster_along_m", last)]
    return "_".join([gemm, *(f"{value:d}" for value in values)])
