"""Keeps compiled programs on disk, for later processes."""

import os
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

_LEAST_SECONDS = 0.1  # Smaller programs compile about as fast as they load.


def use_compilation_cache(directory: str | os.PathLike[str] | None = None) -> None:
    """Keeps compiled programs on disk, so that a later process need not compile them again.

    It turns on JAX's persistent cache, for all that this process compiles from now on. The folder
    holds machine code, so only people whom you trust should be able to write to it.

    You can call it at any time, but not on several hosts, and not before
    `jax.distributed.initialize` either. Programs that compile in under 0.1 s are not kept.
    `JAX_ENABLE_COMPILATION_CACHE=false` turns the cache off.

    Args:
      directory: By default, the one that JAX has been given, as by `JAX_COMPILATION_CACHE_DIR`, or
        else `fedjax-core/compiled` in `XDG_CACHE_HOME` or `~/.cache`.
    """
    if not isinstance(directory, str | os.PathLike | None):
        raise TypeError(f"`directory` must be a path, but got {directory!r}.")
    if directory == "":
        raise ValueError("`directory` is empty. Leave it out for the default folder.")
    if jax.distributed.is_initialized():
        raise RuntimeError(
            "fc.use_compilation_cache() cannot be used on several hosts: only process 0 writes "
            "JAX's cache, and its programs can hang beside those that the others compile."
        )
    if directory is not None:
        directory = os.path.expanduser(directory)
        if os.path.isfile(directory):
            raise NotADirectoryError(f"`directory` must be a folder, but {directory!r} is a file.")
    elif (directory := jax.config.values["jax_compilation_cache_dir"]) is None:
        caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        directory = caches / "fedjax-core" / "compiled"
    compilation_cache.set_cache_dir(os.fspath(directory))
    compilation_cache.reset_cache()  # JAX looks for its folder only once, at its first program.
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", _LEAST_SECONDS)
