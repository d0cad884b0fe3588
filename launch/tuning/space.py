"""The tiles worth considering, and the token counts at which they are compared."""

import bisect
import functools
import sys
from collections.abc import Collection

from cute_kernels.specs.tile import Tile
from launch.problem.gpu import Gpu
from launch.problem.shape import LayerShape
from launch.scheduling.tiles import default_mainloop, refusal

BUCKETS = tuple(2**power for power in range(15))
_OVERREACH = 1.25  # a bucket also serves counts up to this many times its own, if no larger one does

# Each of these is the fastest, for some GEMM of a real model, at some token count.
TILES = (
    # Weight streaming. Few channels spread few experts over more SMs. Half an SM's shared memory
    # lets the next launch start its loads early.
    Tile(tokens=16, channels=64, depth=128),
    Tile(tokens=16, channels=64, depth=128, blocks_per_sm=2),
    Tile(tokens=16, channels=128),
    Tile(tokens=16, channels=128, blocks_per_sm=2),
    Tile(tokens=32, channels=64, depth=128),
    Tile(tokens=32, channels=128, depth=128),
    Tile(tokens=32, channels=128, schedule="pingpong"),
    Tile(tokens=64, channels=128, depth=128),
    Tile(tokens=64, channels=128, blocks_per_sm=2),
    # Prefill with a short K, where the epilogue must be hidden.
    Tile(tokens=128, channels=128, schedule="pingpong"),
    Tile(tokens=160, channels=128, schedule="pingpong"),
    # Prefill with a long K.
    Tile(tokens=192, channels=128, schedule="cooperative"),
    Tile(tokens=128, channels=256, schedule="cooperative"),
    Tile(tokens=144, channels=256, schedule="cooperative"),
    Tile(tokens=160, channels=256, schedule="cooperative"),
)

# The same for FP8, whose partial accumulators leave fewer registers for tokens.
FP8_TILES = (
    Tile(tokens=16, channels=64, depth=128),
    Tile(tokens=16, channels=128, depth=128),
    Tile(tokens=16, channels=128, blocks_per_sm=2),
    Tile(tokens=32, channels=64, depth=128),
    Tile(tokens=32, channels=128, depth=128, schedule="pingpong"),
    Tile(tokens=48, channels=128, blocks_per_sm=2),
    Tile(tokens=96, channels=128, schedule="pingpong"),
    # With 256 channels, a gated GEMM1 quantises h by blocks itself.
    Tile(tokens=16, channels=256, schedule="cooperative"),
    Tile(tokens=48, channels=256, schedule="cooperative"),
    Tile(tokens=80, channels=256, schedule="cooperative"),
    Tile(tokens=128, channels=256, schedule="tokenwise"),
)

# The same for weights that are converted in registers. One warpgroup on an SM cannot convert them as fast
# as memory delivers them, so narrow tiles have two or four.
FOUR_BIT_TILES = (
    Tile(tokens=16, channels=64, blocks_per_sm=2),
    Tile(tokens=16, channels=128, schedule="cooperative"),
    Tile(tokens=16, channels=128, schedule="cooperative", blocks_per_sm=2),
    Tile(tokens=32, channels=128, schedule="cooperative", blocks_per_sm=2),
    Tile(tokens=32, channels=256, schedule="cooperative"),
    Tile(tokens=64, channels=128, depth=32, schedule="cooperative", blocks_per_sm=2),
    Tile(tokens=128, channels=256, depth=32, schedule="cooperative"),
    Tile(tokens=160, channels=256, depth=32, schedule="cooperative"),
)
_NARROW_WEIGHT_ONLY_TILES = (
    Tile(tokens=16, channels=64, blocks_per_sm=2),
    Tile(tokens=16, channels=128, blocks_per_sm=2),
    Tile(tokens=48, channels=256, schedule="cooperative"),
)
WEIGHT_ONLY_TILES = (*_NARROW_WEIGHT_ONLY_TILES, Tile(tokens=128, channels=256, schedule="cooperative"))
WEIGHT_ONLY_BLOCK_TILES = (*_NARROW_WEIGHT_ONLY_TILES, Tile(tokens=80, channels=256, schedule="cooperative"))

# The same for `mma.sync`, which needs more warps at work: only the narrowest gains from taking turns.
PORTABLE_TILES = (
    Tile(tokens=16, channels=64, depth=128),
    Tile(tokens=16, channels=128, schedule="pingpong"),
    Tile(tokens=64, channels=128, blocks_per_sm=2),
    Tile(tokens=128, channels=256, schedule="cooperative"),
    Tile(tokens=160, channels=256, schedule="cooperative"),
)
PORTABLE_FP8_TILES = (  # and for weight-only experts, whose fragments take as many registers
    Tile(tokens=16, channels=64, depth=128),
    Tile(tokens=16, channels=128, depth=128),
    *(Tile(tokens=tokens, channels=256, schedule="cooperative") for tokens in (16, 48, 80)),
)
PORTABLE_FOUR_BIT_TILES = (
    Tile(tokens=16, channels=64, blocks_per_sm=2),
    *(Tile(tokens=tokens, channels=256, depth=32, schedule="cooperative") for tokens in (16, 48, 80)),
)

# For Blackwell, in every format. They span what the mainloop can do; none has been timed.
TCGEN05_TILES = (
    *(Tile(tokens=tokens, channels=128, depth=128, mainloop="tcgen05") for tokens in (32, 64)),
    Tile(tokens=128, channels=128, mainloop="tcgen05"),
    *(
        Tile(tokens=tokens, channels=256, schedule="cooperative", mainloop="tcgen05")
        for tokens in (32, 64, 128, 160)
    ),
)


def tiles_for(shape: LayerShape, mainloop: str) -> tuple[Tile, ...]:
    """Returns the candidates of "wgmma" or "mma". They leave their mainloop unnamed."""
    operands = shape.operands
    promotes = operands.input.element == "e4m3" or operands.input.by_block
    if operands.weights.bits == 4:
        return PORTABLE_FOUR_BIT_TILES if mainloop == "mma" else FOUR_BIT_TILES
    if mainloop == "mma":
        is_widened = promotes or operands.converts_weights
        return PORTABLE_FP8_TILES if is_widened else PORTABLE_TILES
    if operands.converts_weights:
        return WEIGHT_ONLY_BLOCK_TILES if operands.weights.by_block else WEIGHT_ONLY_TILES
    return FP8_TILES if promotes else TILES


def default_tiles(gpu: Gpu, shape: LayerShape) -> tuple[Tile, ...]:
    """Returns the tiles that the cost model picks from."""
    return tiles_for(shape, default_mainloop(gpu))


@functools.cache
def unproven_tiles(gpu: Gpu, shape: LayerShape) -> tuple[Tile, ...]:
    """Returns the tiles that are used only once the profiler has checked them on the GPU."""
    return tuple(tile for tile in TCGEN05_TILES if refusal(gpu, tile, shape.operands) is None)


def bucket_of(tokens: int) -> int:
    """Returns the smallest of `BUCKETS` that holds the tokens, or else the largest."""
    return BUCKETS[min(bisect.bisect_left(BUCKETS, tokens), len(BUCKETS) - 1)]


def _reach(bucket: int) -> range:
    """Returns the token counts that are near enough for a tactic measured at the bucket to serve them."""
    is_saturated = bucket >= BUCKETS[-1]  # more tokens only make more waves of the same tiles
    return range(bucket // 2 + 1, sys.maxsize if is_saturated else int(_OVERREACH * bucket) + 1)


def nearby_bucket(tokens: int, buckets: Collection[int]) -> int | None:
    """Returns the smallest bucket in reach that holds the tokens, or else the largest in reach, or None."""
    ascending, tokens = sorted(buckets), max(1, tokens)
    above = bisect.bisect_left(ascending, tokens)
    neighbours = reversed(ascending[max(0, above - 1) : above + 1])
    return next((bucket for bucket in neighbours if tokens in _reach(bucket)), None)


def reach_ends(buckets: Collection[int]) -> set[int]:
    """Returns every token count after which `nearby_bucket` may give another bucket."""
    return {end for n in buckets for end in (_reach(n).start - 1, n, _reach(n).stop - 1)}
