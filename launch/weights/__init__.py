"""Prepares weights ahead of serving. These helpers make new tensors, with PyTorch, on any device."""
