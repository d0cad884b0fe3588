"""The epilogues turn a tile's accumulators into rows of the output."""
