"""From a tile's sums to rows of the output."""
