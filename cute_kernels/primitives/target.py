"""The architecture that is being compiled for."""

from contextvars import ContextVar

ARCH = ContextVar[str]("arch")


def is_blackwell() -> bool:
    return ARCH.get() in ("sm_100a", "sm_103a")
