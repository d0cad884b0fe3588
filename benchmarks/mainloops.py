"""`python -m benchmarks.mainloops`: the portable mainloop beside WGMMA, with the decode kernels off.

WGMMA has the tiles that a call would use. The portable one has the cost model's, as it would on Blackwell.
"""

import itertools
from dataclasses import replace

from benchmarks.routing import LAYERS
from launch import Tactic, fused_experts
from launch.problem.gpu import Gpu
from launch.profiling.models import Model, resolve
from launch.profiling.timer import race
from launch.profiling.workload import Workload
from launch.runtime import driver
from launch.tuning import cost, selection
from launch.tuning.space import tiles_for

TOKENS = [1, 8, 16, 32, 64, 512, 4096]


def tactics_of(gpu: Gpu, model: Model, tokens: int) -> list[Tactic]:
    tiles = tuple(replace(tile, mainloop="mma") for tile in tiles_for(model.shape, "mma"))
    firsts, seconds = cost.rank_tiles(gpu, model.shape, tokens, tiles)
    usual = replace(selection.choose(gpu, model.shape, tokens).tactic, decode=False)
    return [usual, Tactic(gemm1=firsts[0], gemm2=seconds[0])]


def main() -> None:
    gpu = driver.current_gpu()
    print(f"Time over WGMMA's, on {gpu.name}\n\n| Layer | {' | '.join(map(str, TOKENS))} |")
    print("|---" * (1 + len(TOKENS)) + "|")
    for quant, (name, tp) in itertools.product([None, "fp8_block"], LAYERS.items()):
        model, ratios = resolve(name, tp=tp, quant=quant), []
        for tokens in TOKENS:
            workload = Workload(model, tokens, [True, False])
            usual, portable = race(
                [workload.calls(fused_experts, tactic=t) for t in tactics_of(gpu, model, tokens)], 0.1
            )
            ratios.append(f"{portable / usual:.2f}")
        print(f"| {name}, {quant or 'bf16'} | {' | '.join(ratios)} |", flush=True)


if __name__ == "__main__":
    main()
