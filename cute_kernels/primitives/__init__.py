"""Wrappers of single PTX instructions, barriers and copies."""
