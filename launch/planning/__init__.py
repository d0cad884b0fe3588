"""Turns a problem and its schedule into launches. It makes no decisions, and needs no GPU."""
