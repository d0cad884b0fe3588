"""What the tiled and the decode kernels share: where operands lie, and how results are finished."""
