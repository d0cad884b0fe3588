"""The architecture that is being compiled for."""

from contextvars import ContextVar

ARCH = ContextVar[str]("arch")


def is_blackwell() -> bool:
    return ARCH.get() == "sm_100a"
