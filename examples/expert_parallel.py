"""An MoE block whose ranks each have some of the experts, and tokens of their own.

torchrun --nproc-per-node 2 examples/expert_parallel.py
"""

import os

import torch
from torch import Tensor, distributed

from launch import AllToAll, Experts, MoeLayer, Router

EXPERTS, TOP_K, HIDDEN, INTERMEDIATE = 32, 4, 2048, 768
PREFILL_TOKENS, DECODE_TOKENS = 256, 8  # the most that a rank may have


def make_layers(rank: int, world_size: int, device: str) -> tuple[MoeLayer, MoeLayer]:
    """Returns this rank's share, and the whole to compare with. Every rank draws the same weights."""

    def weights(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=device) / shape[-1] ** 0.5

    router = Router(TOP_K, weight=weights(EXPERTS, HIDDEN))
    w13, w2 = weights(EXPERTS, 2 * INTERMEDIATE, HIDDEN), weights(EXPERTS, HIDDEN, INTERMEDIATE)
    held = torch.arange(EXPERTS, device=device) % world_size == rank
    share = Experts(w13[rank::world_size], w2[rank::world_size], expert_mask=held)
    return MoeLayer(share, router), MoeLayer(Experts(w13, w2), router)


def report(phase: str, y: Tensor, expected: Tensor) -> None:
    error = (y.float() - expected).norm() / expected.float().norm()
    print(f"Rank {distributed.get_rank()}'s {phase} of {len(y)} tokens differs from one GPU's by {error:.1e}")


@torch.no_grad()
def main() -> None:
    rank, world_size = distributed.get_rank(), distributed.get_world_size()
    torch.manual_seed(0)
    layer, whole = make_layers(rank, world_size, "cuda")
    torch.manual_seed(1 + rank)

    # Exact sizes send only what is needed, and wait once for the counts.
    prefill = AllToAll(max_tokens=PREFILL_TOKENS, exact=True)
    x = torch.randn(PREFILL_TOKENS // (1 + rank), HIDDEN, dtype=torch.bfloat16, device="cuda")
    report("prefill", layer(x, all_to_all=prefill), whole(x))

    # A fixed capacity never waits, so a graph can capture it, once a first call has exchanged the maps.
    decode = AllToAll(max_tokens=DECODE_TOKENS)
    x = torch.randn(DECODE_TOKENS, HIDDEN, dtype=torch.bfloat16, device="cuda")
    y = layer(x, all_to_all=decode)
    if distributed.get_backend() == "nccl":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # NCCL has a thread that polls
            y = layer(x, all_to_all=decode)
        x.normal_()
        graph.replay()
    report("decode", y, whole(x))


if __name__ == "__main__":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    shares_gpus = int(os.environ["LOCAL_WORLD_SIZE"]) > torch.cuda.device_count()  # which NCCL refuses
    distributed.init_process_group("gloo" if shares_gpus else "nccl")
    main()
    distributed.destroy_process_group()
