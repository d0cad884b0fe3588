"""The fused allreduce: a source, an exchange between ranks, and an epilogue, in one kernel."""
