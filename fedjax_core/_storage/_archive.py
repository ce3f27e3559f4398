"""The file: an uncompressed zip of a JSON manifest and numbered blobs.

The manifest has `format`, `version`, `jax`, `kind` and `content`. Each of `blobs/0`, `blobs/1` and
so on is a serialized `jax.export.Exported`, or an array's little-endian bytes in row-major order. A
key takes two uint32. The zip's checksums catch damage, and each declared size is checked against
the file before memory is taken.
"""

import contextlib
import hashlib
import json
import math
import os
import zipfile
from collections.abc import Iterator
from typing import Any, BinaryIO

import jax
import jax.numpy as jnp
import numpy as np

from .._types._analysis import is_64_bit
from .._types._types import is_key_dtype, to_dtype
from .._util._files import replacing

FORMAT, VERSION = "fedjax-core", 1
_MANIFEST = "manifest.json"
# Equal arrays and types are stored once, so a small file could stand for any amount. It may stand
# for this multiple of its size, and these numbers of bytes more.
_MAX_EXPANSION, _FREE_ARRAY_BYTES, _FREE_TYPE_BYTES = 100, 2**30, 10**7
_MAX_RANK = 64

Json = Any


class Unreadable(Exception):
    """Says what is wrong with a file, to follow its name."""


class Writer:
    """Stores equal blobs once."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._numbers: dict[bytes, int] = {}

    def blob(self, data: Any) -> int:
        digest = hashlib.sha256(data).digest()
        if digest not in self._numbers:
            self._numbers[digest] = len(self._numbers)
            self._write(f"blobs/{self._numbers[digest]}", data)
        return self._numbers[digest]

    def array(self, array: Any) -> Json:
        if isinstance(array, jax.core.Tracer):
            raise TypeError(
                "Cannot save a value that is traced by jit, grad or vmap. Save outside the "
                "transformation, or make the value an argument of the computation."
            )
        dtype = to_dtype(array.dtype)
        data = jax.random.key_data(array) if is_key_dtype(dtype) else np.asarray(array, dtype)
        blob = self.blob(np.ascontiguousarray(data).reshape(-1).view(np.uint8).data)
        return {"dtype": dtype.name, "shape": list(array.shape), "blob": blob}

    def manifest(self, kind: str, content: Json) -> None:
        header = {"format": FORMAT, "version": VERSION, "jax": jax.__version__}
        text = json.dumps({**header, "kind": kind, "content": content}, separators=(",", ":"))
        self._write(_MANIFEST, text.encode())

    def _write(self, name: str, data: Any) -> None:
        self._archive.writestr(zipfile.ZipInfo(name), data)  # A ZipInfo has no time of day.


@contextlib.contextmanager
def writing(path: str) -> Iterator[Writer]:
    """Writes beside `path`, and replaces it only when everything is on the disk."""
    if not os.path.isdir(folder := os.path.dirname(os.path.realpath(path))):
        raise FileNotFoundError(f"Cannot save to {path}: the folder {folder} does not exist.")
    with replacing(path) as partial, zipfile.ZipFile(partial, "w") as archive:
        yield Writer(archive)


class Reader:
    """Checks each declared size against the file before it takes memory."""

    def __init__(self, file: BinaryIO) -> None:
        size = os.fstat(file.fileno()).st_size
        if size == 0:
            raise Unreadable("it is empty")
        if not b"PK\x03\x04".startswith(file.read(4)):
            raise Unreadable("it was not written by fc.save")
        self._archive = zipfile.ZipFile(file)
        self._arrays: dict[str, jax.Array] = {}
        self.programs: dict[int, Any] = {}  # Those that have been read, by blob.
        self.manifest = self._checked_manifest(size)
        self._check_arrays(_FREE_ARRAY_BYTES + _MAX_EXPANSION * size)
        manifest_size = self._archive.getinfo(_MANIFEST).file_size
        self.max_type_bytes = _FREE_TYPE_BYTES + _MAX_EXPANSION * manifest_size

    def _checked_manifest(self, size: int) -> Json:
        if _MANIFEST not in self._archive.namelist():
            raise Unreadable("it was not written by fc.save, or it is damaged")
        entry = self._archive.getinfo(_MANIFEST)
        if entry.compress_type != zipfile.ZIP_STORED:
            raise Unreadable("it was not written by fc.save, or it has been compressed since")
        if sum(max(e.file_size, e.compress_size) for e in self._archive.infolist()) > size:
            raise ValueError("its entries are larger than the file")
        manifest = json.loads(self._archive.read(entry))
        if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
            raise Unreadable("it was not written by fc.save")
        if manifest["version"] > VERSION:
            raise Unreadable(
                f"it has the newer format version {manifest['version']}, and this release reads "
                f"up to version {VERSION}. Upgrade fedjax-core"
            )
        if manifest["version"] != VERSION:
            raise ValueError(f"there is no format version {manifest['version']}")
        return manifest

    def _check_arrays(self, limit: int) -> None:
        """Each array must fill its blob, and all together may take at most `limit` bytes."""
        total, shared = 0, set()
        for spec in _arrays_in(self.manifest):
            dtype, shape = _stored_form(spec)
            entry, size = self._entry(spec["blob"]), math.prod(shape) * dtype.itemsize
            if entry.file_size != size:
                raise ValueError(f"{entry.filename} has {entry.file_size} bytes, not {size}")
            if (key := json.dumps(spec)) not in shared:
                # An empty array's other axes count, as they may be a number of clients or rows.
                total += math.prod(filter(None, shape)) * dtype.itemsize
            if spec.get("kind") == "array" and not is_64_bit(dtype):
                shared.add(key)  # `array` makes it only once.
        if total > limit:
            raise Unreadable(f"its arrays expand far beyond its own size, past {limit} bytes")

    def _entry(self, number: int) -> zipfile.ZipInfo:
        entry = self._archive.getinfo(f"blobs/{number}")
        if entry.compress_type != zipfile.ZIP_STORED:
            raise ValueError(f"{entry.filename} is compressed")
        return entry

    def blob(self, number: int) -> bytes:
        return self._archive.read(self._entry(number))

    def host_array(self, spec: Json) -> np.ndarray:
        dtype, shape = _stored_form(spec)
        return np.frombuffer(self.blob(spec["blob"]), np.uint8).view(dtype).reshape(shape).copy()

    def array(self, spec: Json) -> Any:
        """A JAX array, or a NumPy array where JAX would narrow it."""
        dtype, key = to_dtype(spec["dtype"]), json.dumps(spec)
        if is_64_bit(dtype) and not jax.enable_x64.value:
            return self.host_array(spec)
        if key not in self._arrays:
            array = jnp.asarray(self.host_array(spec))
            if is_key_dtype(dtype):
                array = jax.random.wrap_key_data(array, impl="threefry2x32")
            self._arrays[key] = array
        return self._arrays[key]


def _arrays_in(manifest: Json) -> Iterator[Json]:
    pending = [manifest]
    while pending:
        part = pending.pop()
        if isinstance(part, dict) and "blob" in part:
            yield part
        elif isinstance(part, list | dict):
            pending += part.values() if isinstance(part, dict) else part


def _stored_form(spec: Json) -> tuple[np.dtype, list[int]]:
    """An array's dtype and shape in its blob, where a key is two numbers."""
    dtype, shape = to_dtype(spec["dtype"]), spec["shape"]
    if len(shape) > _MAX_RANK or not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError(f"{shape} is not a shape")
    return (np.dtype(np.uint32), [*shape, 2]) if is_key_dtype(dtype) else (dtype, shape)
