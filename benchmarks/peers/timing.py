"""Times graphs in alternating windows, and measures the GPU's own limits."""

import functools
import itertools
import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.peers.contenders.glue import stream_read
from benchmarks.peers.workload import Call
from launch.profiling.timer import Ceilings


class Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    calls: Sequence[Call]  # they own the inputs
    outputs: list[Tensor]  # NaN until the graph is replayed


def capture(calls: Sequence[Call], pool: Any = None) -> Captured:
    for call in calls:
        call()
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(_side_stream()):  # `torch.cuda.graph` would empty the allocator every time
        graph.capture_begin(pool)
        try:
            outputs = [call() for call in calls]
        finally:
            graph.capture_end()
    for output in outputs:
        output.fill_(math.nan)
    return Captured(graph, calls, outputs)


@functools.cache
def _side_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def _replay(captured: Captured, count: int) -> list[float]:
    """Returns the µs for a call, in each replay."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
    events[0].record()
    for event in events[1:]:
        captured.graph.replay()
        event.record()
    events[-1].synchronize()
    return [1e3 * start.elapsed_time(end) / len(captured.calls) for start, end in itertools.pairwise(events)]


def alternate(contenders: Sequence[Captured], seconds: float) -> list[list[float]]:
    """Returns each contender's median µs in two windows: they take turns, and again in reverse."""
    counts = [max(3, math.ceil(1e6 * seconds / (_replay(c, 2)[1] * len(c.calls)))) for c in contenders]
    times: list[list[float]] = [[] for _ in contenders]
    order = range(len(contenders))
    for i in [*order, *reversed(order)]:
        times[i].append(statistics.median(_replay(contenders[i], counts[i])[counts[i] // 3 :]))
    return times


def ceilings(fp8: bool) -> Ceilings:
    """Returns the best rates of a streaming read of 4 GiB and of a sustained cuBLAS product."""
    words, sums = torch.randn(2**30, device="cuda"), torch.empty(2**20, device="cuda")

    def read(block: int, steps: int) -> Tensor:
        stream_read[(len(words) // (block * steps),)](words, sums, block, steps, num_warps=8)
        return sums

    def least_us(calls: list[Call], seconds: float) -> float:
        return min(map(statistics.mean, alternate([capture([call]) for call in calls], seconds)))

    read_us = least_us([functools.partial(read, *tile) for tile in [(4096, 1), (2048, 8), (4096, 16)]], 0.05)
    size, one = 8192, torch.ones((), device="cuda")
    a, b = torch.randn(2, size, size, dtype=torch.bfloat16, device="cuda")
    products: list[Call] = [functools.partial(torch.mm, a, b.T)]
    if fp8:
        operands = (a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn).T, one, one)
        product = functools.partial(torch._scaled_mm, *operands, out_dtype=torch.bfloat16)
        products = [functools.partial(product, use_fast_accum=fast) for fast in (False, True)]
    return Ceilings(words.nbytes / read_us / 1e6, 2 * size**3 / least_us(products, 0.5) / 1e6)
