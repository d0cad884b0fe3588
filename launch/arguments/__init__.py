"""A call's tensors by name, as they cross the boundary of an op, and the checks that all kinds share."""
