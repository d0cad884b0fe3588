"""Ranks as streams on one GPU, where they really race."""

import torch

from launch import Communicator
from tests.gpu import support


class Ranks:
    def __init__(self, world, max_tokens, hidden, timeout=5.0):
        device = "meta" if support.DRY else "cuda"
        self.comms = Communicator.local(
            world, max_tokens=max_tokens, hidden=hidden, timeout=timeout, device=device
        )
        self.streams = [] if support.DRY else [torch.cuda.Stream() for _ in range(world)]
        # Allocating from the driver, or loading a kernel, may wait for a rank that is waiting.
        for stream in self.streams:
            with torch.cuda.stream(stream):
                torch.cuda._sleep(1)
                [
                    torch.empty(size, dtype=torch.uint8)
                    for size in [16 * max_tokens * hidden + 2**25, *[2**20] * 8]
                ]

    def run(self, call, ranks=None):
        """The results of `call(rank, comm)`, once all have finished."""
        if support.DRY:
            return [call(rank, comm) for rank, comm in enumerate(self.comms)]
        results = []
        torch.cuda.synchronize()
        for rank in ranks or range(len(self.comms)):
            with torch.cuda.stream(self.streams[rank]):
                results.append(call(rank, self.comms[rank]))
        torch.cuda.synchronize()
        return results


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, device=support.roomy_device())
