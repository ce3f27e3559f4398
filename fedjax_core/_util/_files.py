"""Keeps other runs out of a folder, and writes files there that a crash cannot tear."""

import contextlib
import errno
import os
import re
import secrets
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_LOCK = ".fedjax-core.lock"
_PARTIAL = re.compile(r"\.[0-9a-f]{16}\.partial")  # As `fc.save` names them too.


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
    path = folder / lock
    with open(path, "ab") as file:
        # A run that has just ended may have removed the file between the opening and the lock.
        if not _lock(file.fileno(), folder) or os.fstat(file.fileno()).st_nlink == 0:
            raise BlockingIOError(
                f"Another run is using {folder}. Wait for it to end, or choose another folder."
            )
        try:
            for leftover in folder.iterdir():
                if _PARTIAL.fullmatch(leftover.name):
                    leftover.unlink()
            yield
        finally:
            with contextlib.suppress(OSError):
                path.unlink()


def _lock(descriptor: int, folder: Path) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):
            return False
        warnings.warn(
            f"Cannot lock {folder} ({error.strerror}), so see to it that no other run uses it.",
            RuntimeWarning,
            stacklevel=1,
        )
    return True


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which then takes the place of `path` whole."""
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        yield partial
        with open(partial, "ab") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def sync_names(folder: Path) -> None:
    """Puts a rename on the disk, where the system allows it."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
