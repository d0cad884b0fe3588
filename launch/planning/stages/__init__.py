"""The stages of a layer: prepare, then the experts, tiled or decode, and then finalize."""
