"""Atomic file writes."""

import contextlib
import os
import uuid
from collections.abc import Generator
from pathlib import Path

from cmapss_jax.errors import InputError, escape_control_characters


@contextlib.contextmanager
def atomic_write(path: str | Path) -> Generator[Path]:
    """Yields a temporary path, and renames it to `path` if the block exits without an exception."""
    target_path = Path(path).expanduser()
    if target_path.exists() and not target_path.is_file():
        yield target_path  # a pipe or a device must not be replaced
        return
    target_path = target_path.resolve()
    temporary_path = target_path.with_name(f".{uuid.uuid4().hex[:8]}-{target_path.name}")
    try:
        target_path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary_path
        fsync_file(temporary_path)
        with contextlib.suppress(OSError):  # the target may be new, and CIFS and WSL mounts reject chmod
            temporary_path.chmod(target_path.stat().st_mode)
        temporary_path.replace(target_path)
    except OSError as error:
        raise InputError(
            f"{escape_control_characters(path)} could not be written: {error.strerror or error}. "
            "Check the path and the free disk space."
        ) from None
    finally:
        with contextlib.suppress(OSError):
            temporary_path.unlink()


def fsync_file(path: Path) -> None:
    """Flushes a file to disk, so that a crash cannot leave it renamed but empty."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())
