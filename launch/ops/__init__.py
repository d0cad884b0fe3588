"""The public calls as `torch.library` ops, on tensors by name and plain options."""
