"""Kernels that stream rows of activations."""
