"""Keeps compiled steps on disk, so that a later start skips the compiler."""

import os
from pathlib import Path

import jax

from mitjax import console

_MAX_BYTES = 2 << 30
_LEAST_SECONDS = 0.1


def use_cache() -> None:
    """Call before anything compiles. JAX's own settings, such as JAX_COMPILATION_CACHE_DIR, come first."""
    settings = jax.config.values
    is_chosen = (
        settings["jax_compilation_cache_dir"] is not None or not settings["jax_enable_compilation_cache"]
    )
    # Only host 0 writes the cache, so many hosts gain only from a folder that they are known to share.
    if is_chosen or jax.process_count() > 1:
        return
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mitjax" / "compiled"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        about = folder.stat()
    except (OSError, RuntimeError):
        return  # A home that is missing or read-only costs only time.
    if about.st_uid != os.getuid() or about.st_mode & 0o022:
        console.warn(f"Others can write to {folder}, so the programs in it are not used. Delete the folder.")
    elif os.access(folder, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(folder.absolute()))
        jax.config.update("jax_compilation_cache_max_size", _MAX_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", _LEAST_SECONDS)
