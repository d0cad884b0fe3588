"""Measures the layer on a GPU, for `launch.profile` and `launch.bench`."""
