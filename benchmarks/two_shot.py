"""Times one rank's two-shot sum, residual and norm on one GPU, beside the residual and norm alone.

The rank has the whole GPU, and its peers' terms and sums are in its buffer before it starts. What it sends
goes to buffers on the same GPU. So this is the time that the rank needs if the link costs nothing.
"""

import functools
from dataclasses import replace

import torch

from launch import Communicator, Norm, allreduce
from launch.arguments.names import COMM_STATE
from launch.profiling.timer import race

WORLD, HIDDEN = 8, 7168
TOKENS = [512, 2048, 8192]
COLD_TOKENS = 16384  # calls rotate through inputs and buffers for so many, to stay out of L2
LINK_GBPS = 370  # what NCCL reaches on Hopper's NVLink, in each direction


def lone_rank(tokens: int) -> Communicator:
    """Returns a rank that has the GPU to itself, and for which everything has arrived."""
    comm = Communicator.local(WORLD, max_tokens=tokens, hidden=HIDDEN, timeout=1)[0]
    comm._ranks = replace(comm._ranks, ranks_on_gpu=1)
    for buffer in comm._memory._owners:
        buffer.view(torch.bfloat16).uniform_(0.5, 2)
    return comm


def measure(comms: list[Communicator]) -> list[float]:
    """Returns the µs of the largest call that these ranks can make, with the sum over ranks and without."""
    summed, alone = [], []
    for comm in comms:
        shape = 4, comm.max_tokens, comm.hidden
        x, residual, out, residual_out = torch.randn(shape, dtype=torch.bfloat16, device="cuda")
        norm = Norm(weight=x[0].clone(), residual=residual, residual_out=residual_out)
        summed.append(functools.partial(allreduce, x, comm, norm, out=out, strategy="two_shot"))
        alone.append(functools.partial(allreduce, x, None, norm, out=out))
    turns = [comm._tensors[COMM_STATE][:1] for comm in comms]

    def rewind_and_call() -> None:
        """Puts every rank back on its first buffer. A call still empties the last, which is timed too."""
        torch._foreach_zero_(turns)
        summed[0]()

    calls = [rewind_and_call, *summed[1:]]
    for call in calls:
        call()
    times = race([calls, alone], 0.1)
    for comm in comms:
        comm.check()  # a rank that had given up would skip work
    return times


def main() -> None:
    print(f"{torch.cuda.get_device_name()}, one of {WORLD} ranks, H = {HIDDEN}")
    print("| tokens | MiB | two-shot µs | the norm alone µs | the link, derived µs |\n|---|---|---|---|---|")
    for tokens in TOKENS:
        size = 2 * tokens * HIDDEN
        us, norm_us = measure([lone_rank(tokens) for _ in range(COLD_TOKENS // tokens)])
        link_us = 2 * (WORLD - 1) / WORLD * size / LINK_GBPS / 1e3
        print(f"| {tokens} | {size / 2**20:.0f} | {us:.1f} | {norm_us:.1f} | {link_us:.0f} |", flush=True)


if __name__ == "__main__":
    main()
