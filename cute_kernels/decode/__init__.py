"""A whole layer for a few tokens, in two overlapped launches that stream the weights."""
