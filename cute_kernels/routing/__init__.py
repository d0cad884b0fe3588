"""The kernels that turn logits into rows sorted by expert."""
