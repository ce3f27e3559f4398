"""Where columns live: in memory that JAX takes without a copy, or in mapped temporary files."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import mmap
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, TypeVar

import numpy as np

from fedjax_core._util._machine import host_memory, usable_cores

# On a CPU, JAX shares the memory of an array with this alignment and copies any other.
_ALIGNMENT = 64
BLOCK_BYTES = 8 << 20

_TEXT_ROWS = 1 << 14
# A mapped file takes a descriptor, and macOS allows a process 256 of them.
_MAX_OWN_FILES = 16

T = TypeVar("T")
_LEAST_ROWS, _MAX_THREADS = 50_000, 8


def aligned(shape: tuple[int, ...], dtype: Any, *, zeros: bool = False) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = (np.zeros if zeros else np.empty)(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def is_aligned(array: np.ndarray) -> bool:
    return array.flags.c_contiguous and array.ctypes.data % _ALIGNMENT == 0


def frozen(array: np.ndarray) -> np.ndarray:
    """Locks an array of our own, so that no view of it can be made writable."""
    if isinstance(array.base, np.ndarray):
        array.base.flags.writeable = False
    array.flags.writeable = False
    return array


def map_file(file: IO[bytes], shape: tuple[int, ...], dtype: Any, offset: int = 0) -> np.ndarray:
    """The array that starts at `offset`. It outlives the file object."""
    if not math.prod(shape):
        return frozen(np.zeros(shape, dtype))
    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return np.frombuffer(mapping, dtype, math.prod(shape), offset).reshape(shape)


def mapping_of(array: np.ndarray) -> mmap.mmap | None:
    """The mapping behind an array that `map_file` made."""
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    is_mapped = isinstance(owner, memoryview) and owner.readonly
    return owner.obj if is_mapped and isinstance(owner.obj, mmap.mmap) else None


def release(array: np.ndarray) -> None:
    """Leaves the pages of a mapped array to the system's cache, which can drop them."""
    if (mapping := mapping_of(array)) is not None and hasattr(mmap, "MADV_DONTNEED"):
        mapping.madvise(mmap.MADV_DONTNEED)


def row_bytes(array: np.ndarray) -> int:
    return math.prod(array.shape[1:]) * array.itemsize


def blocks(array: np.ndarray, order: np.ndarray | None = None) -> Iterator[np.ndarray]:
    """The rows, or those in `order`, a few megabytes at a time."""
    step = max(BLOCK_BYTES // max(row_bytes(array), 1), 1)
    for start in range(0, len(array if order is None else order), step):
        rows = slice(start, start + step)
        yield array[rows] if order is None else array.take(order[rows], axis=0)
        release(array)


def raw_bytes(array: np.ndarray) -> memoryview:
    """Works for bfloat16 too, which has no buffer format."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


@dataclasses.dataclass(frozen=True)
class Text:
    """Row `i` is `buffer[offsets[i] : offsets[i + 1]]`, as bytes or decoded from UTF-8."""

    buffer: np.ndarray
    offsets: np.ndarray
    is_bytes: bool

    @classmethod
    def of(cls, rows: Sequence[str] | Sequence[bytes]) -> Text:
        encoded = [row.encode() if isinstance(row, str) else row for row in rows]
        offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
        is_bytes = not any(isinstance(row, str) for row in rows)
        return cls(np.frombuffer(b"".join(encoded), np.uint8), offsets, is_bytes)

    @property
    def kind(self) -> str:
        return "bytes" if self.is_bytes else "str"

    @property
    def nbytes(self) -> int:
        return self.buffer.nbytes

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, rows: slice) -> np.ndarray:
        """These rows, as a read-only array of objects."""
        start, stop, _ = rows.indices(len(self))
        bounds = self.offsets[start : stop + 1]
        joined = self.buffer[bounds[0] : bounds[-1]].tobytes()
        parts = [joined[a:b] for a, b in itertools.pairwise((bounds - bounds[0]).tolist())]
        values = np.empty(len(parts), object)
        values[:] = parts if self.is_bytes else [part.decode() for part in parts]
        values.flags.writeable = False
        return values

    def take(self, rows: np.ndarray) -> Text:
        starts, ends = self.offsets[rows], self.offsets[rows + 1]
        view = self.buffer.data
        joined = b"".join(view[a:b] for a, b in zip(starts.tolist(), ends.tolist(), strict=True))
        offsets = np.concatenate([[0], np.cumsum(ends - starts)])
        return Text(np.frombuffer(joined, np.uint8), offsets, self.is_bytes)


Column = np.ndarray | Text


@functools.cache
def memory_budget() -> int:
    """The bytes of rows that are held in memory before they go to a temporary file."""
    return min(128 << 20, host_memory() // 16)


class SharedFile:
    """Holds the mapped columns of a data set that has too many for a file each."""

    def __init__(self, num_columns: int) -> None:
        self.is_needed = num_columns > _MAX_OWN_FILES
        self._lock, self._mapped, self._used = threading.Lock(), np.zeros(0, np.uint8), 0

    def pooled(self, column: Any, is_large: bool = False) -> Any:
        """The column, moved here if it has a file of its own or its data set is too large."""
        if isinstance(column, Text):
            buffer, offsets = (self.pooled(a, is_large) for a in (column.buffer, column.offsets))
            return Text(buffer, offsets, column.is_bytes)
        is_large = is_large or mapping_of(column) is not None
        return self.copy(column) if self.is_needed and is_large else column

    def copy(self, array: np.ndarray) -> np.ndarray:
        with self._lock:
            start = self._used + -self._used % _ALIGNMENT
            if start + array.nbytes >= len(self._mapped):
                # Each file is twice as large as the last. Its unwritten part takes no room.
                self._file, start = tempfile.TemporaryFile(), 0  # noqa: SIM115
                weakref.finalize(self, self._file.close)
                size = self._file.truncate(
                    max(2 * len(self._mapped), array.nbytes, 8 * BLOCK_BYTES)
                )
                self._mapped = map_file(self._file, (size,), np.uint8)
            self._file.seek(start)
            self._file.writelines(map(raw_bytes, blocks(array)))
            self._file.flush()
            self._used = start + array.nbytes
            return self._mapped[start : self._used].view(array.dtype).reshape(array.shape)


class Spool:
    """Collects rows in memory, and beyond `limit` bytes in a nameless temporary file.

    With a `shared` file, the batches wait there, and `finish` joins them in memory.
    """

    def __init__(
        self, row_shape: tuple[int, ...], dtype: Any, limit: int, shared: SharedFile | None = None
    ) -> None:
        self.row_shape, self.dtype, self._limit = row_shape, np.dtype(dtype), limit
        self._parts: list[np.ndarray] = []
        self._rows = self._bytes = 0
        self._file: IO[bytes] | None = None
        self._shared = shared

    def append(self, rows: np.ndarray) -> None:
        self._parts.append(rows.astype(self.dtype, copy=False))
        self._rows += len(rows)
        self._bytes += self._parts[-1].nbytes
        if self._bytes > self._limit and self._shared is not None:
            self._parts[-1] = self._shared.copy(self._parts[-1])
        elif self._bytes > self._limit:
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            while self._parts:
                self._file.write(raw_bytes(self._parts.pop(0)))

    def converted(self, dtype: Any) -> Spool:
        spool = Spool(self.row_shape, dtype, self._limit, self._shared)
        for block in blocks(self.finish()):
            spool.append(block)
        return spool

    def finish(self) -> np.ndarray:
        """All the rows, in read-only memory of their own."""
        shape = (self._rows, *self.row_shape)
        if self._file is not None:
            self._file.flush()
            rows = map_file(self._file, shape, self.dtype)
        else:
            rows = aligned(shape, self.dtype)
            if self._parts:
                np.concatenate(self._parts, out=rows)
        self._parts = []
        return frozen(rows)

    def joined(self) -> np.ndarray:
        """Like `finish`, for rows that will be copied anyway: they may be the caller's array."""
        return self._parts.pop() if len(self._parts) == 1 else self.finish()


class TextSpool:
    def __init__(self, is_bytes: bool, limit: int, shared: SharedFile | None = None) -> None:
        self.is_bytes = is_bytes
        self._buffer, self._offsets = (Spool((), t, limit, shared) for t in (np.uint8, np.int64))
        self._offsets.append(np.zeros(1, np.int64))
        self._end = 0

    def append(self, rows: Text) -> None:
        self._buffer.append(rows.buffer)
        self._offsets.append(rows.offsets[1:] + self._end)
        self._end += len(rows.buffer)

    def finish(self) -> Text:
        return Text(self._buffer.finish(), self._offsets.finish(), self.is_bytes)

    joined = finish


def take_rows(column: Any, order: np.ndarray) -> Any:
    """A read-only copy of the rows in `order`. Many rows of a mapped column go to a file again."""
    if isinstance(column, Text):
        text = TextSpool(column.is_bytes, memory_budget())
        for start in range(0, len(order), _TEXT_ROWS):
            text.append(column.take(order[start : start + _TEXT_ROWS]))
        return text.finish()
    if mapping_of(column) is not None and len(order) * row_bytes(column) > memory_budget() // 8:
        spool = Spool(column.shape[1:], column.dtype, 0)
        for block in blocks(column, order):
            spool.append(block)
        return spool.finish()
    rows = aligned((len(order), *column.shape[1:]), column.dtype)
    # In its default mode `take` goes through a temporary as large as the result.
    return frozen(np.take(column, order, axis=0, out=rows, mode="wrap"))


def threaded_map(function: Callable[[Any], T], items: Iterable[Any], rows: int) -> list[T]:
    """`rows` says how large the work is. The threads do not see a `jax.enable_x64` block."""
    if rows < _LEAST_ROWS:
        return list(map(function, items))
    with ThreadPoolExecutor(min(usable_cores(), _MAX_THREADS)) as threads:
        return list(threads.map(function, items))
