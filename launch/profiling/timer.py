"""Times calls that are replayed in CUDA graphs, and measures the GPU's own limits."""

import datetime
import functools
import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

Call = Callable[[], object]
_MOST_ROUNDS = 200


def race(contenders: Sequence[Sequence[Call]], seconds: float, rounds: int | None = None) -> list[float]:
    """Returns the median µs per call of each contender. The arguments are those of `samples`."""
    return [statistics.median(times) for times in samples(contenders, seconds, rounds)]


def samples(
    contenders: Sequence[Sequence[Call]], seconds: float, rounds: int | None = None
) -> list[list[float]]:
    """Returns each contender's µs per call in every round. Its calls are captured in one graph.

    The graphs take turns for about `seconds`, or `rounds` times, so that all meet the same clocks.
    The first third of that is for the clocks to settle.
    """
    graphs, pool, side = [], torch.cuda.graph_pool_handle(), torch.cuda.Stream()
    for calls in contenders:
        calls[0]()
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.stream(side):  # `torch.cuda.graph` would empty the allocator every time
            graphs[-1].capture_begin(pool, "thread_local")  # NCCL has a thread that polls events
            for call in calls:
                call()
            graphs[-1].capture_end()

    def replay(rounds: int) -> list[float]:
        events = [torch.cuda.Event(enable_timing=True) for _ in range(rounds * len(graphs) + 1)]
        events[0].record()
        for event, graph in zip(events[1:], itertools.cycle(graphs)):
            graph.replay()
            event.record()
        events[-1].synchronize()
        return [1e3 * start.elapsed_time(end) for start, end in itertools.pairwise(events)]

    rounds = rounds or min(_MOST_ROUNDS, max(4, math.ceil(1e6 * seconds / sum(replay(1)))))
    times = replay(rounds)[rounds // 3 * len(graphs) :]
    return [[time / len(calls) for time in times[i :: len(graphs)]] for i, calls in enumerate(contenders)]


def environment() -> dict[str, str]:
    """Returns what a table records beside a time."""
    return {"date": str(datetime.date.today()), "torch": str(torch.__version__)}


def measure_copy_tbps() -> float:
    """Returns the rate of the faster way to copy 1 GiB, counting both the bytes read and those written."""
    source, target = torch.randn(2, 2**28, device="cuda")
    copies = [[lambda: target.copy_(source)], [lambda: torch.neg(source, out=target)]]  # an engine, a kernel
    return 2 * source.nbytes / min(race(copies, 0.1)) / 1e6


class Ceilings(NamedTuple):
    read_tbps: float
    matmul_tflops: float


def measure_ceilings(dtype: str, quantized: bool) -> Ceilings:
    """Returns the rate of a streaming read of 2 GiB, and the sustained rate of a large cuBLAS product.

    FP8's rate also stands for INT8's, which the data sheet gives as equal.
    """
    words = torch.randn(2**29, device="cuda")
    read_us = min(race([[words.sum], [lambda: words.view(-1, 2**13).sum(1)]], 0.1))
    size = 8192
    a, b = torch.randn(2, size, size, dtype=getattr(torch, dtype), device="cuda")
    product = functools.partial(torch.mm, a, b.T)
    if quantized:
        fp8, one = torch.float8_e4m3fn, torch.ones((), device="cuda")
        product = functools.partial(torch._scaled_mm, a.to(fp8), b.to(fp8).T, one, one, out_dtype=a.dtype)
    (matmul_us,) = race([[product] * 4], 1.0)
    return Ceilings(words.nbytes / read_us / 1e6, 2 * size**3 / matmul_us / 1e6)
