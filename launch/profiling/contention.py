"""Notices when another program is using the GPU, which would make every time too long."""

import statistics
from collections.abc import Sequence

import torch

from launch.profiling import timer
from launch.runtime import driver

_LEAST_BANDWIDTH = 0.7  # of the peak. An idle GPU reads at 0.9 or more, and one that is shared at about half.
_MOST_SPREAD = 1.2  # of the mean time over the median. On an idle GPU it is within a few percent of 1.
_PROBE_WORDS = 2**28
_PROBE_SECONDS = 0.05
_BUSY = "another program seems to be using the GPU"


def bandwidth_share() -> float:
    """Returns the rate of a streaming read, as a fraction of the current GPU's peak.

    It takes the mean, since a median would leave out the turns that other programs get.
    """
    words = torch.ones(_PROBE_WORDS, device="cuda")
    (times,) = timer.samples([[words.sum] * 4], _PROBE_SECONDS)
    return 1e6 * words.nbytes / statistics.mean(times) / driver.device(words.device.index).peak_bandwidth()


def disturbance(share: float, samples: Sequence[Sequence[float]] = ()) -> str | None:
    """Returns the sign of another user in a `bandwidth_share` or in repeated timings, or None."""
    if share < _LEAST_BANDWIDTH:
        return f"{_BUSY}: its memory gave only {share:.0%} of its peak rate"
    total, typical = sum(map(sum, samples)), sum(len(times) * statistics.median(times) for times in samples)
    if total > _MOST_SPREAD * typical:
        return f"{_BUSY}: the mean time was {total / typical:.1f} times the median"
    return None
