"""Device code in the CuTe DSL. Internal: the public names are in `launch`."""
