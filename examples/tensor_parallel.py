"""A tensor-parallel MoE block, from its router to the next layer's norm, captured in a CUDA graph.

torchrun --nproc-per-node 2 examples/tensor_parallel.py
"""

import os

import torch
from torch import Tensor, distributed, nn

from launch import Communicator, Experts, MoeLayer, Norm, Normed, Router, shard_experts

EXPERTS, TOP_K, HIDDEN, INTERMEDIATE, TOKENS = 32, 4, 2048, 768, 16


class Block(nn.Module):
    def __init__(self, gate: Tensor, experts: Experts, comm: Communicator | None) -> None:
        super().__init__()
        self.gate, self.gamma = nn.Parameter(gate), nn.Parameter(gate.new_ones(HIDDEN))
        self.moe, self.comm = MoeLayer(experts, Router(TOP_K)), comm

    def forward(self, x: Tensor, residual: Tensor) -> Normed:
        return self.moe(x, x @ self.gate.T, comm=self.comm, norm=Norm(weight=self.gamma, residual=residual))

    def warm_up(self, x: Tensor) -> None:
        norm = Norm(weight=self.gamma, residual=x)
        self.moe.warm_up(len(x), x, x.new_empty(len(x), EXPERTS), comm=self.comm, norm=norm)


def make_blocks(comm: Communicator, device: str) -> tuple[Block, Block]:
    """Returns this rank's share, and the whole to compare with. Every rank draws the same weights."""

    def weights(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=device) / shape[-1] ** 0.5

    gate = weights(EXPERTS, HIDDEN)
    whole = Experts(weights(EXPERTS, 2 * INTERMEDIATE, HIDDEN), weights(EXPERTS, HIDDEN, INTERMEDIATE))
    return Block(gate, shard_experts(whole, comm.rank, comm.world_size), comm), Block(gate, whole, None)


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    comm = Communicator(max_tokens=TOKENS, hidden=HIDDEN)
    block, whole = make_blocks(comm, "cuda")
    x, residual = torch.randn(2, TOKENS, HIDDEN, dtype=torch.bfloat16, device="cuda")

    block.warm_up(x)
    block(x, residual)  # cuBLAS, too, must have run before a capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = block(x, residual)

    for _ in range(3):
        x.normal_()
        graph.replay()
    comm.check()

    if comm.rank == 0:
        expected = whole(x, residual).out.float()
        error = (result.out - expected).norm() / expected.norm()
        print(f"Over {comm.world_size} ranks, the output differs from one GPU's by {error:.1e}")
    distributed.all_reduce(torch.zeros(1))  # a barrier on the host: no rank frees memory that is in use


if __name__ == "__main__":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    # NCCL starts only if the GPUs cannot share memory, so this also runs with all ranks on one GPU.
    distributed.init_process_group("cpu:gloo,cuda:nccl")
    main()
    distributed.destroy_process_group()
