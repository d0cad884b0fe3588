"""Times a sum over experts, a residual, RMSNorm and NVFP4 on one GPU, fused and under torch.compile."""

import functools
import math

import torch
from torch import Tensor

from launch import ExpertOutputs, Norm, allreduce, reference
from launch.profiling.timer import measure_copy_tbps, race

HIDDEN, SLOTS = 7168, 16
COLD_BYTES = 2**28
CASES = [(1, 8), (1, 16), (8, 12), (64, 12), (512, 8), (512, 16), (2048, 8), (2048, 16)]  # tokens, experts


def in_pytorch(
    rows: Tensor, weights: Tensor, ids: Tensor, shared: Tensor, residual: Tensor, gamma: Tensor, scale: Tensor
) -> object:
    """It is given only the active slots, so it reads no more than the fused kernel does."""
    total = (weights[ids, :, None] * rows.float()).sum(0) + shared + residual
    out = (total * (total.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * gamma).to(rows.dtype)
    return total.to(rows.dtype), out, reference.quantize(out, "nvfp4_swizzled", scale)


def compare(tokens: int, active: int, compiled: object) -> tuple[int, list[float]]:
    """Returns the bytes that the chain must move, and both times. Inputs rotate, to stay out of L2."""
    moved = int(tokens * HIDDEN * (2 * (active + 4) + 1 / 2 + 1 / 16))
    fused, plain = [], []
    for _ in range(min(1024, max(4, math.ceil(COLD_BYTES / moved)))):
        rows = torch.randn(SLOTS, tokens, HIDDEN, dtype=torch.bfloat16)
        shared, residual = torch.randn(2, tokens, HIDDEN, dtype=torch.bfloat16)
        weights, ids = torch.rand(256, tokens), torch.randperm(256)[:SLOTS].int()
        gamma, scale = torch.randn(HIDDEN, dtype=torch.bfloat16), torch.tensor([5.0])
        source = ExpertOutputs(rows, weights, ids, torch.tensor([active], dtype=torch.int32), shared)
        norm = Norm(weight=gamma, residual=residual, quant="nvfp4_swizzled", quant_scale=scale)
        fused.append(functools.partial(allreduce, source, None, norm))
        plain.append(
            functools.partial(compiled, rows[:active], weights, ids[:active], shared, residual, gamma, scale)
        )
    torch.set_default_device(None)
    return moved, race([fused, plain], 0.2)


def main() -> None:
    copy_tbps = measure_copy_tbps()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, copy at {copy_tbps:.2f} TB/s")
    print("| tokens | experts | fused µs | of the copy rate | torch.compile µs |\n|---|---|---|---|---|")
    torch._dynamo.config.recompile_limit = 64
    compiled = torch.compile(in_pytorch, dynamic=False, fullgraph=True)
    for tokens, active in CASES:
        torch.set_default_device("cuda")
        moved, (us, compiled_us) = compare(tokens, active, compiled)
        print(
            f"| {tokens} | {active} | {us:.1f} | {moved / us / 1e6 / copy_tbps:.0%} | {compiled_us:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
