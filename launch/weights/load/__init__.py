"""Loads an MoE layer from a checkpoint as it was published."""
