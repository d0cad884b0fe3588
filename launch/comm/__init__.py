"""Ranks, and the memory that they share."""
