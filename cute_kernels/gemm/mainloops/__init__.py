"""Each mainloop turns a tile's stages into accumulators, in the registers where WGMMA would leave them."""
