"""Lets helper objects be used inside the DSL's loops and branches."""

from typing import Any


class Invariant:
    """An object that never changes after it is built.

    The DSL assumes that a method call may change its object, and so threads the object's values
    through every loop and branch around the call. This tells it that there are none to thread.
    """

    def __extract_mlir_values__(self) -> list[Any]:
        return []

    def __new_from_mlir_values__(self, values: list[Any]) -> "Invariant":
        return self
