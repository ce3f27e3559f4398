"""Keeps other runs out of a folder, and writes files there that a crash cannot tear."""

import contextlib
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

_LOCK = ".fedjax-core.lock"
_PARTIAL = re.compile(r"\.[0-9a-f]{16}\.partial")


def check_folder(name: str, folder: Any) -> Path:
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"`{name}` must be the path of a folder, but got {folder!r}.")
    if not os.fspath(folder) or "://" in os.fspath(folder):
        raise ValueError(f"`{name}` must be the path of a local folder, but got {folder!r}.")
    path = Path(folder).expanduser().resolve()
    if path.exists() and not path.is_dir():
        raise NotADirectoryError(f"`{name}` must be a folder, but {path} is a file.")
    return path


@contextlib.contextmanager
def occupied(folder: Path, lock: str = _LOCK) -> Iterator[None]:
    """Makes the folder and holds its lock, which the system lets go if the process dies."""
    folder.mkdir(parents=True, exist_ok=True)
    file_lock = filelock.FileLock(folder / lock, blocking=False)
    try:
        held = file_lock.acquire()
    except filelock.Timeout:
        raise BlockingIOError(
            f"Another run is using {folder}. Wait for it to end, or choose another folder."
        ) from None
    with held:
        try:
            for leftover in folder.iterdir():
                if _PARTIAL.fullmatch(leftover.name) and leftover.is_file():
                    leftover.unlink()
            yield
        finally:
            # This is safe while the lock is held: filelock does not accept a file that is gone.
            with contextlib.suppress(OSError):
                (folder / lock).unlink()


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Gives a path at which to write a file or a folder, which then takes the place of `path`.

    After a crash, `path` holds either what it held before or all that was written.
    """
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        if target.is_file():  # A private file must not be readable while it is rewritten.
            partial.touch(target.stat().st_mode | 0o200)
        yield partial
        for file in filter(Path.is_file, [partial, *partial.rglob("*")]):
            _sync(file, os.O_RDWR)
        if target.is_file():
            shutil.copymode(target, partial)
        partial.replace(target)
        with contextlib.suppress(OSError):  # Not every system can sync a folder.
            _sync(target.parent, os.O_RDONLY)
    finally:
        if partial.is_dir():
            shutil.rmtree(partial, ignore_errors=True)
        else:
            partial.unlink(missing_ok=True)


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
