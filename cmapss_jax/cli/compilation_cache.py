"""Configuration of JAX's persistent compilation cache, so that only a command's first execution compiles."""

import hashlib
import os
import platform
import stat
import warnings
from pathlib import Path

import platformdirs

_MAX_CACHE_BYTES = 2**28  # above this size, JAX evicts the least recently used executables
_CPU_INFO_KEYS = ("vendor_id", "model name", "flags", "Features", "CPU implementer", "CPU part")


def enable_compilation_cache() -> None:
    """Enables the cache in the user's cache directory, unless $JAX_COMPILATION_CACHE_DIR is set.

    It sets environment variables, which worker processes inherit, so it must be called before JAX is imported.
    """
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    directory = platformdirs.user_cache_path("cmapss_jax") / f"compiled-{compute_cpu_key(_read_cpu_info())}"
    if not make_private_directory(directory):
        return
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(directory)
    os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(_MAX_CACHE_BYTES))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")  # small programs dominate compile time
    # With a full disk or a corrupt entry, JAX falls back to compiling.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")


def make_private_directory(directory: Path) -> bool:
    """Creates `directory`, and returns whether only this user can write to it, as executable code requires."""
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = directory.stat()
    except OSError:
        return False
    if os.name == "posix" and (status.st_uid != os.getuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)):
        return False
    return os.access(directory, os.W_OK)


def compute_cpu_key(cpu_info: str) -> str:
    """Hashes the CPU model and features, because an executable compiled for one CPU may crash on another."""
    cpu_lines = {line for line in cpu_info.splitlines() if line.startswith(_CPU_INFO_KEYS)}
    identity = [platform.machine(), *(sorted(cpu_lines) or [platform.node()])]
    return hashlib.sha256("\n".join(identity).encode()).hexdigest()[:12]


def _read_cpu_info() -> str:
    try:
        return Path("/proc/cpuinfo").read_text()
    except OSError:
        return ""
