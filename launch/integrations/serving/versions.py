"""Checks that an engine still has the hooks that its plug-in uses."""

import pkgutil
import warnings
from collections.abc import Sequence
from importlib import metadata


def _is_missing(hook: str) -> bool:
    try:
        pkgutil.resolve_name(hook)
    except (ImportError, AttributeError):
        return True
    return False


def check_hooks(engine: str, tested: Sequence[str], hooks: Sequence[str]) -> None:
    """Raises if a hook, named as "module:attribute", has moved. It warns of any other untested version."""
    version = metadata.version(engine).partition("+")[0]
    advice = f"cute-moe was tested with {engine} {' and '.join(tested)}"
    if missing := [hook for hook in hooks if _is_missing(hook)]:
        raise RuntimeError(
            f"CUTE_MOE=1, but {engine} {version} lacks {', '.join(missing)}. {advice}; "
            "install that, or unset CUTE_MOE"
        )
    if version not in tested:
        warnings.warn(f"{advice}, and this is {version}", stacklevel=2)
