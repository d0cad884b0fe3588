"""A noisy neighbour: random reads on another stream, which delay a kernel's loads and so show its races."""

import torch

from tests.gpu import support

_TABLE_BYTES = 512 * 2**20
_READS = 2**22
_CALLS_PER_GATHER = 4


def wrong_beside_noise(call, times):
    """Returns how many of so many calls differ from one that had the GPU to itself."""
    expected = call()
    support.stop_if_dry()
    table = torch.empty(_TABLE_BYTES // 4)
    indices, wrong = torch.randint(len(table), (_READS,)), torch.zeros((), dtype=torch.int64)
    ours, theirs = torch.cuda.current_stream(), torch.cuda.Stream()
    for _ in range(times // _CALLS_PER_GATHER):
        theirs.wait_stream(ours)  # so that neither runs ahead
        with torch.cuda.stream(theirs):
            table[indices], table[indices]
        results = [call() for _ in range(_CALLS_PER_GATHER)]
        wrong += (torch.stack(results) != expected).flatten(1).any(1).sum()
        ours.wait_stream(theirs)
    return int(wrong)
