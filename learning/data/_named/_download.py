"""Fetching published files into the cache."""

import dataclasses
import hashlib
import os
from pathlib import Path

from fedjax_core._util._optional import require

from .._readers._files import open_unpacked

_TIMEOUT_SECONDS = 30


@dataclasses.dataclass(frozen=True)
class File:
    url: str
    sha256: str | None
    # Copies of a gzipped file, such as Debian's, differ in everything but their contents.
    is_hashed_unpacked: bool = False

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


def cache_folder(dataset: str) -> Path:
    root = os.environ.get("FEDJAX_CORE_DATA_DIR") or require("pooch", "data").os_cache(
        "fedjax-core"
    )
    return Path(root).expanduser() / dataset


def fetch(dataset: str, file: File) -> Path:
    """The checked file in the cache, which is downloaded if it is not there."""
    path = cache_folder(dataset) / file.name
    if path.exists():
        _check(
            path, file, f"{path} is not the published file: {{}}. Remove it, to download it again."
        )
        return path
    pooch, url = require("pooch", "data"), file.url
    if mirror := os.environ.get("FEDJAX_CORE_DATA_MIRROR"):
        url = f"{mirror.rstrip('/')}/{dataset}/{file.name}"
    download = pooch.HTTPDownloader(progressbar=True, timeout=_TIMEOUT_SECONDS)

    def download_and_check(url: str, target: str, _: object) -> None:
        # pooch renames its temporary file only after this, so the cache never holds a bad one.
        download(url, target, None)
        _check(Path(target), file, f"The download of {url} is damaged: {{}}. Try again.")

    try:
        pooch.create(path.parent, "", registry={file.name: None}, urls={file.name: url}).fetch(
            file.name, downloader=download_and_check
        )
    except require("requests", "data").RequestException as error:
        status = getattr(error.response, "status_code", None)
        raise ConnectionError(
            f"Could not download {url} ({f'HTTP {status}' if status else type(error).__name__}). "
            f"Get {file.url} another way, and put it at {path}."
        ) from None
    return path


def _check(path: Path, file: File, message: str) -> None:
    if file.sha256 is None:
        return
    try:
        with open_unpacked(path, ".gz") if file.is_hashed_unpacked else path.open("rb") as contents:
            found = hashlib.file_digest(contents, "sha256").hexdigest()  # type: ignore[call-overload]
    except ValueError:
        raise ValueError(message.replace("{}", "it is no whole gzip file")) from None
    if found != file.sha256:
        raise ValueError(message.replace("{}", f"its SHA-256 is {found}, and not {file.sha256}"))
