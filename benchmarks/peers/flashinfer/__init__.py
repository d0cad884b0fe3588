"""FlashInfer's sm90 CuTe DSL layer, built ahead of time so that the GPU host needs no DSL.

Its Python and its kernels are the wheel's, unedited.
"""
