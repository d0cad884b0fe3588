"""No kernel leaves its buffers or misuses a barrier.

Run as a module, this is the program that the sanitizer watches.
"""

import dataclasses
import itertools
import os
import shutil
import subprocess
import sys

import pytest
import torch

import launch
from cute_kernels.specs.comm import QUANTS, STRATEGIES
from launch import Communicator, ExpertOutputs, Norm, Router, Tactic
from tests.gpu import support, test_batches
from tests.gpu.formats import quantized_experts, uneven_inputs
from tests.gpu.support import CANDIDATES, DECODE, FAMILIES, make_experts, make_inputs
from tests.gpu.test_four_bit import CROWDED, PATHS
from tests.gpu.test_norm import scale_for


def run_steps(tokens, top_k, experts, tactic):
    """Separately, so that every buffer is an allocation of its own, of the exact size."""
    x, ids, weights = make_inputs(tokens, experts, top_k, count=6)
    order = launch.sort_by_expert(ids, weights, experts)
    h = launch.grouped_gemm1(x, order, experts, tactic=tactic)
    launch.grouped_gemm2(h, order, experts, tactic=tactic)


def run_norms(tokens, hidden):
    rows, (shared, residual) = torch.randn(5, tokens, hidden).half(), torch.randn(2, tokens, hidden).half()
    ids, weight = torch.tensor([2, -1, 3, 0, 1], dtype=torch.int32), torch.randn(hidden)
    source = ExpertOutputs(rows, torch.randn(3, tokens), ids, torch.tensor(99), shared)
    for quant in QUANTS:
        norm = Norm(residual=residual, weight=weight, quant=quant, quant_scale=scale_for(quant))
        launch.allreduce(source, None, norm)


def run_exchanges(tokens, hidden):
    """The sanitizer runs one kernel at a time, so a rank may give up on the others after it has sent."""
    x = torch.randn(tokens, hidden).half()
    for strategy in STRATEGIES:
        for comm in Communicator.local(3, max_tokens=tokens, hidden=hidden, timeout=0.02, device=x.device):
            launch.allreduce(x, comm, strategy=strategy)
        if not support.DRY:
            torch.cuda.synchronize()  # before the buffers go


def run_formats():
    for variant in ["fp8_block", "fp8_block ue8m0", "fp8_tensor static", "int8_channel smooth"]:
        experts = quantized_experts(variant, 5, 144, 80)
        for tokens, tactic in itertools.product([1, 129], FAMILIES):
            x, ids, weights = uneven_inputs(tokens, experts)
            order = launch.sort_by_expert(ids, weights, experts)
            launch.grouped_gemm2(
                launch.grouped_gemm1(x, order, experts, tactic=tactic), order, experts, tactic=tactic
            )
            launch.fused_experts(x, ids, weights, experts, tactic=tactic)


def run_tiles():
    experts = make_experts(5, 136, 88)
    for tokens, top_k, tile in itertools.product([1, 33, 65, 129], [1, 3], CANDIDATES):
        run_steps(tokens, top_k, experts, Tactic(gemm1=tile, gemm2=tile))


def run_options():
    plain = make_experts(5, 136, 88)
    biased = make_experts(5, 136, 88, bias=torch.bfloat16, weight_on_input=True)
    for tokens, top_k, tactic in itertools.product([1, 33, 65, 129], [1, 3], FAMILIES):
        run_steps(tokens, top_k, biased, tactic)
    router = Router(3, scoring="sigmoid", bias=torch.randn(5))
    for tokens in [1, 33, 1001]:
        x, logits = torch.randn(136, tokens).bfloat16().T, torch.randn(tokens, 5)
        launch.route(logits, router)
        launch.fused_moe(x, logits, plain, router, shared=x, out=x, tactic=FAMILIES[0])
        launch.fused_moe(x, logits, plain, router, norm=Norm(), tactic=FAMILIES[0])
    nonsense = torch.tensor([-5, 2**31 - 1, 7, -(2**31), 90, 3], dtype=torch.int32)
    h = launch.grouped_gemm1(torch.randn(33, 136).bfloat16(), nonsense, plain, tactic=FAMILIES[0])
    launch.grouped_gemm2(h, nonsense, plain, tactic=FAMILIES[0])


def run_decodes():
    plain = make_experts(5, 136, 88, bias=torch.bfloat16)
    formats = [
        quantized_experts(variant, 5, 144, 80) for variant in ["fp8_block ue8m0", "int8_channel smooth"]
    ]
    for experts, tokens in itertools.product([plain, *formats], [1, 3, 9, 128]):
        x, ids, weights = uneven_inputs(tokens, experts)
        launch.fused_experts(x, ids, weights, experts, tactic=DECODE)
        if experts is plain:
            launch.fused_moe(x, torch.randn(tokens, 5), plain, Router(2), shared=x, tactic=DECODE)


def run_portable():
    for experts in [make_experts(5, 136, 88), quantized_experts("fp8_block", 5, 144, 80)]:
        for tokens, tactic in itertools.product([1, 129], FAMILIES):
            tile = dataclasses.replace(tactic.gemm1, mainloop="mma")
            launch.fused_experts(
                *uneven_inputs(tokens, experts), experts, tactic=Tactic(gemm1=tile, gemm2=tile)
            )


def run_weight_only():
    for variant in ["fp8_block weight_only", "int8_channel weight_only", "mxfp8"]:
        experts = quantized_experts(variant, 5, *((160, 96) if variant == "mxfp8" else (144, 80)))
        for tokens, tactic in itertools.product([1, 9, 128], [DECODE, *FAMILIES[:2]]):
            launch.fused_experts(*uneven_inputs(tokens, experts), experts, tactic=tactic)


def run_four_bit():
    for variant in ["mxfp4", "mxfp4 fp8", "nvfp4", "int4 g32 zero_points"]:
        experts = quantized_experts(variant, 5, 352, 96)
        for tokens, tactic in [*PATHS, (150, CROWDED)]:
            launch.fused_experts(*uneven_inputs(tokens, experts, 3), experts, tactic=tactic)
    refilled = quantized_experts("mxfp4", 3, 1056, 1056, bias=torch.bfloat16)
    launch.fused_experts(*uneven_inputs(1, refilled), refilled, tactic=DECODE)


def run_blocks():
    experts = quantized_experts("fp8_block", 5, 144, 80)
    for inter, dtype in [(80, torch.bfloat16), (160, torch.float32)]:
        router = Router(2, weight=torch.randn(5, 144).to(dtype), weight_bias=torch.randn(5))
        shared = {
            "shared_expert": quantized_experts("fp8_block", 1, 144, inter),
            "shared_gate": torch.randn(144).to(dtype),
        }
        for tokens, tactic in [(1, DECODE), (9, DECODE), (2001, FAMILIES[0])]:
            x, load = torch.randn(tokens, 144).bfloat16(), torch.zeros(5, dtype=torch.int32)
            launch.fused_moe(x, None, experts, router, expert_load=load, tactic=tactic, **shared)


def run_batches():
    counts = [0, 9, 2, 0, 9]
    experts = test_batches.experts_in("fp8_block")
    x = test_batches.padded_input(experts, counts, capacity=9)
    for given in [x, launch.Quantized(x.to(torch.float8_e4m3fn), torch.rand(5, 3, 9).transpose(1, 2))]:
        test_batches.run(given, counts, experts, FAMILIES[0])


def run_allreduces():
    for tokens, hidden in [(1, 16), (129, 1040)]:
        run_norms(tokens, hidden)
        run_exchanges(tokens, hidden)


PARTS = {
    "tiles": run_tiles,
    "options": run_options,
    "allreduce": run_allreduces,
    "formats": run_formats,
    "decode": run_decodes,
    "portable": run_portable,
    "weight_only": run_weight_only,
    "four_bit": run_four_bit,
    "batches": run_batches,
    "blocks": run_blocks,
}


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("tool", ["memcheck", "synccheck"])
def test_the_sanitizer_finds_nothing(tool, part):
    PARTS[part]()
    support.stop_if_dry()
    if not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer")
    watch = [
        "compute-sanitizer",
        f"--tool={tool}",
        "--error-exitcode=1",
        "--kernel-name",
        "kns=kernel_cutlass",
    ]
    watch += ["--report-api-errors", "no"]  # cuda-bindings probes for functions that a driver may lack
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    command = [*watch, sys.executable, "-m", __name__, part]
    result = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=300, check=False
    )
    assert result.returncode == 0, result.stdout[:4000] + result.stderr[-8000:]
    assert "ERROR SUMMARY: 0 errors" in result.stdout


if __name__ == "__main__":
    with torch.device("cuda"):
        PARTS[sys.argv[1]]()
    torch.cuda.synchronize()
