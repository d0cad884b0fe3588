"""The spec of the tiled grouped GEMM: its traits, its geometry, its warps' roles and its memory."""
