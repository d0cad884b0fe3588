"""The tiles worth considering, and the token counts at which they are compared."""

import bisect
from collections.abc import Sequence

from cute_kernels.specs.gemm import Tile

BUCKETS = tuple(2**power for power in range(15))

TILES = (
    *(
        Tile(tokens=t, channels=c, depth=d, blocks_per_sm=b)
        for t in (16, 32, 64)
        for c in (64, 128)
        for d in (64, 128)
        for b in (1, 2)
        if (t, c, d, b) != (64, 128, 128, 2)
    ),
    *(
        Tile(tokens=t, channels=128, depth=d, schedule="cooperative")
        for t in (16, 64, 128)
        for d in (64, 128)
    ),
    *(Tile(tokens=t, channels=128, schedule="cooperative") for t in (192, 256)),
    *(Tile(tokens=t, channels=256, schedule="cooperative") for t in (64, 128, 144, 160)),
    *(Tile(tokens=t, channels=128, schedule="pingpong") for t in (32, 64, 128, 160)),
    *(Tile(tokens=t, channels=64, schedule="pingpong") for t in (128, 256)),
)


def bucket_of(tokens: int, buckets: Sequence[int] = BUCKETS) -> int:
    """The smallest of the ascending `buckets` that holds the tokens, or else the largest."""
    return buckets[min(bisect.bisect_left(buckets, tokens), len(buckets) - 1)]
