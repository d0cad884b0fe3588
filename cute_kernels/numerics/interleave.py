"""Reorders activations along K, to match 4-bit weights that are decoded where they lie.

Of a run of 32 weights, lane c of a quad decodes elements 8c to 8c + 7, and an MMA takes the lane's
registers for other places along K. A dot product does not depend on the order of K, so the input follows:

    in 16 bits, place 8j + 2c + e holds element 8c + j + 4e       (j < 4, e < 2)
    in 8 bits, place 16h + 4c + e holds element 8c + 4h + e       (h < 2, e < 4)
"""

from cutlass import Int32, cute

from cute_kernels.primitives.memory import Vector
from cute_kernels.primitives.scalar import permute_bytes, select


def interleaved_column(column: Int32) -> Int32:
    """Returns the place of a 16-bit element."""
    return (column & ~31) | ((column & 3) << 3) | ((column >> 2) & 7)


def _transpose_in_quad(words: Vector) -> Vector:
    """Returns, as word c of a quad's lane j, word j of its lane c."""
    words, lane = list(words), cute.arch.lane_idx()
    for distance in (1, 2):
        is_upper = lane & distance != 0
        for low in (i for i in range(4) if not i & distance):
            high = low + distance
            received = cute.arch.shuffle_sync_bfly(select(is_upper, words[low], words[high]), distance)
            words[low] = select(is_upper, received, words[low])
            words[high] = select(is_upper, words[high], received)
    return words


def interleave_values(words: Vector) -> Vector:
    """Returns the lane's eight 16-bit places, given its eight elements. A whole warp calls this."""
    selectors = (0x5410, 0x7632)  # the low halves of two words, and their high halves
    return _transpose_in_quad(
        [permute_bytes(words[j // 2], words[2 + j // 2], selectors[j % 2]) for j in range(4)]
    )


def interleave_codes(words: Vector) -> Vector:
    """Returns the lane's eight 8-bit places, given its eight elements. A whole warp calls this."""
    lane = cute.arch.lane_idx()
    sources = [(lane & ~3) + 2 * (lane & 1) + i for i in range(2)]
    return [
        select(lane & 2 == 0, *(cute.arch.shuffle_sync(word, source) for word in words)) for source in sources
    ]
