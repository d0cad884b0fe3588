"""Arithmetic on registers, shared by every kernel."""
