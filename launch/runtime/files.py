"""Where a user's files go, and how they are written."""

import os
import uuid
from pathlib import Path


def user_folder(xdg_variable: str, default: str) -> Path | None:
    """Returns None for a user with no home, as in a container that runs under an unknown uid."""
    try:
        return Path(os.environ.get(xdg_variable) or default).expanduser() / "cute-moe"
    except RuntimeError:
        return None


def write_atomically(path: Path, data: bytes) -> None:
    """Writes so that a reader sees the old file or the new one, and never a part of either."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
