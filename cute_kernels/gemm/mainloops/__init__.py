"""From the pipeline's stages to a tile's sums, in the registers where the epilogues expect them."""
