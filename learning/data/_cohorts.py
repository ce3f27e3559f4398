"""Making cohorts: as views of columns on the device, or packed from columns on the host."""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

import fedjax_core as fc
from fedjax_core._util._checks import check_integer

from ._columns import Columns, checked_width, to_device
from ._contents import Contents, rows_of
from ._storage import aligned, mapping_of, row_bytes

_SMALLEST_DEFAULT_CAPACITY = 8
_MAX_ROWS = 2**31 - 1
_PIECE_BYTES, _PIECE_CLIENTS = 128 << 20, 1 << 16
_ROUNDS_AHEAD = 2


def capacity_for(count: int, capacity: int | None) -> int:
    if capacity is None:
        return max(_SMALLEST_DEFAULT_CAPACITY, 1 << (count - 1).bit_length())
    if check_integer("capacity", capacity, 1) < count:
        raise ValueError(f"A cohort of {count} clients does not fit in `capacity` {capacity}.")
    return int(capacity)


def pack(columns: Columns, starts: np.ndarray, sizes: np.ndarray, num_rows: int) -> Columns:
    """These clients' rows, one client after another, then zeros. No other row is read."""
    order = rows_of(starts, sizes)
    packed = {}
    for name, column in columns.items():
        packed[name] = aligned((num_rows, *column.shape[1:]), column.dtype, zeros=True)
        np.take(column, order, axis=0, out=packed[name][: len(order)], mode="clip")
    return packed


class Cohorts:
    """Makes the cohorts of one data set, from the positions of their clients."""

    def __init__(self, contents: Contents, place: str) -> None:
        self._columns = {n: c for n, c in contents.columns.items() if isinstance(c, np.ndarray)}
        self.place, self.sizes = place, contents.sizes
        self.starts = np.cumsum(self.sizes) - self.sizes
        self._largest, self._total = int(self.sizes.max()), int(self.sizes.sum())
        self._deviation = float(self.sizes.std())

    @functools.cached_property
    def on_device(self) -> bool:
        if self.place != "auto":
            return self.place == "device"
        arrays = list(self._columns.values())
        if jax.default_backend() == "cpu":  # There, what is in memory already takes no more.
            arrays = [array for array in arrays if mapping_of(array)]
        fits = sum(array.nbytes for array in arrays) <= fc.device_memory() // 2
        return fits and self._total <= _MAX_ROWS

    @functools.cached_property
    def _is_whole(self) -> bool:
        return self.on_device or jax.process_count() > 1

    @functools.cached_property
    def _whole(self) -> Mapping[str, Any]:
        _check_rows(self._total)
        # Among several processes, the executor of each reads only the rows of its own clients.
        return checked_width(self._columns) if jax.process_count() > 1 else to_device(self._columns)

    def make(self, indices: np.ndarray, capacity: int) -> fc.ClientValues:
        if not self._columns:
            raise ValueError(
                "A cohort holds numeric columns, but this data set has only text. "
                "Encode it, with learning.data.encode_characters or the data set's `map`."
            )
        starts, sizes = self.starts[indices], self.sizes[indices]
        if self._is_whole:
            columns = self._whole
        else:
            rows = self.packed_rows(int(sizes.sum()), capacity)
            columns = to_device(pack(self._columns, starts, sizes, rows))
            starts = np.cumsum(sizes) - sizes
        slots, count = np.zeros((3, capacity), np.int32), len(indices)
        slots[0, :count], slots[1, :count], slots[2, :count] = starts, sizes, indices
        return fc.ClientValues.from_ragged(
            dict(columns),
            slots[0],
            slots[1] if self._deviation else self._largest,  # One number compiles to less.
            max_length=self._largest,
            ids=slots[2],
            mask=np.arange(capacity) < count,
        )

    def packed_rows(self, needed: int, slots: int) -> int:
        """A row count that suits nearly every uniform sample, doubled as often as needed."""
        _check_rows(needed)
        usual = slots * self._total / len(self.sizes) + 3 * self._deviation * math.sqrt(slots)
        rows = max(min(math.ceil(usual), slots * self._largest, self._total), 1)
        while rows < needed:
            rows *= 2
        return min(rows, _MAX_ROWS)

    def ahead(self, requests: Iterable[tuple[np.ndarray, int]]) -> Iterator[fc.ClientValues]:
        """A cohort for each pair of positions and capacity. A thread packs the next ones."""
        if self._is_whole:
            yield from itertools.starmap(self.make, requests)
            return
        make = _in_this_context(self.make)
        pending: collections.deque[Future[fc.ClientValues]] = collections.deque()
        with ThreadPoolExecutor(1, "fedjax-core-prefetch") as thread:
            for indices, capacity in requests:
                pending.append(thread.submit(make, indices, capacity))
                if len(pending) > _ROUNDS_AHEAD:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()

    def pieces(self) -> Iterator[fc.ClientValues]:
        """Every client once, in order, in cohorts of one capacity."""
        population, count = len(self.sizes), _PIECE_CLIENTS
        if not self.on_device:
            size = self._total * sum(map(row_bytes, self._columns.values()))
            count = min(count, max(_PIECE_BYTES * population // max(size, 1), 1))
        capacity = capacity_for(population, None if population <= count else population)
        return self.ahead(
            (np.arange(start, min(start + count, population)), min(capacity, count))
            for start in range(0, population, count)
        )


def _check_rows(count: int) -> None:
    if count > _MAX_ROWS:
        raise ValueError(f"A cohort can address 2**31 - 1 rows, not {count:,}.")


def _in_this_context(
    function: Callable[..., fc.ClientValues],
) -> Callable[..., fc.ClientValues]:
    """JAX's settings belong to a thread."""
    x64, device = jax.enable_x64.value, jax.default_device.value

    def call(*arguments: object) -> fc.ClientValues:
        with jax.enable_x64(x64), jax.default_device(device):
            return function(*arguments)

    return call
