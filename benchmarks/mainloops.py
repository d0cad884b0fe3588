"""`python -m benchmarks.mainloops`: the portable mainloop beside WGMMA, with the decode kernels off.

WGMMA has the tiles that a call would use. The portable one has the cost model's, as it would on Blackwell.
"""

from dataclasses import replace

from benchmarks.ratios import print_ratios
from launch import Tactic, fused_experts
from launch.profiling.models import Model
from launch.profiling.timer import Call
from launch.profiling.workload import Workload
from launch.runtime import driver
from launch.tuning import cost, selection
from launch.tuning.space import tiles_for

TOKENS = [1, 8, 16, 32, 64, 512, 4096]


def contenders(model: Model, tokens: int, workload: Workload) -> list[list[Call]]:
    gpu = driver.current_gpu()
    tiles = tuple(replace(tile, mainloop="mma") for tile in tiles_for(model.shape, "mma"))
    gemm1, gemm2 = cost.rank_tiles(gpu, model.shape, tokens, tiles)
    usual = replace(selection.choose(gpu, model.shape, tokens).tactic, decode=False)
    return [workload.calls(fused_experts, tactic=t) for t in (usual, Tactic(gemm1=gemm1[0], gemm2=gemm2[0]))]


if __name__ == "__main__":
    print_ratios("Time over WGMMA's", contenders, TOKENS)
