"""The grouped GEMM. Weights are the M side of the product and tokens the N side."""
