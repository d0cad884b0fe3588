"""The two kernels that run a whole layer on a few tokens, by streaming each weight once."""
