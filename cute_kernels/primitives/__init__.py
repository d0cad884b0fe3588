"""Inline PTX, barriers and copies: all that names an instruction."""
