"""Compiles, caches, loads and launches what a plan asks for."""
