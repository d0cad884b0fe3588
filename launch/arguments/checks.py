"""Checks of plain values. Each error names the argument, its value and the rule."""

from collections.abc import Collection

INT32_LIMIT = 2**31


def expect_integer(name: str, value: object, low: int, high: int = INT32_LIMIT - 1) -> None:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name}={value!r}; it must be an int")
    if not low <= value <= high:
        raise ValueError(f"{name}={value}; it must be from {low} to {high}")


def expect_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name}={value!r}; it must be one of {', '.join(map(repr, choices))}")


def expect_flag(name: str, value: object) -> None:
    expect_choice(name, value, (True, False))


def expect_type(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a launch.{kind.__name__}")
