"""Runs the public calls, on tensors by name and plain options: directly, or as `torch.library` ops."""
